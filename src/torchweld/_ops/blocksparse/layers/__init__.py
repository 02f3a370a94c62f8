"""Modules on the block-sparse products."""
