"""The functions that a rewritten graph calls. Dynamo has checked their arguments, and has worked out every dtype."""
