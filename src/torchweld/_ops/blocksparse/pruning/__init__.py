"""2:4 masks, and the magnitude that they keep."""
