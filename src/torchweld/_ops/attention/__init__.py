"""Attention, and the passes around it."""
