"""Simulated small floats, statistics of what they would lose, and filters on values and gradients."""
