"""Rows of a table times factors."""
