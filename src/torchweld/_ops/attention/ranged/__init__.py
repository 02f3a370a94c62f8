"""Attention over packed rows, where each query sees a range of keys."""
