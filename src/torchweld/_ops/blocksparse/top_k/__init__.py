"""Activations that keep the largest values of each row."""
