"""Batch norm, group norm and per-channel affine maps."""
