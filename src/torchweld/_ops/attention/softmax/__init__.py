"""Scaled, masked softmax with dropout."""
