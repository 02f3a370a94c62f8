"""Sigmoid focal loss."""
