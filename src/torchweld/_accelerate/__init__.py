"""Converts the blocks of an existing model to our ops, in place."""
