"""Layers composed from the ops."""
