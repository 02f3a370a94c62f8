"""Layers and optimizers that work across ranks."""
