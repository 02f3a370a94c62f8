"""Bias, activation, dropout and residual in one pass."""
