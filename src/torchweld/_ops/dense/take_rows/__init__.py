"""Moves rows between a padded batch and a packed one, for `accelerate`. Each direction is the other's gradient."""
