"""The joint of a transducer."""
