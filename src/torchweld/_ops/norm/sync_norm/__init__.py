"""Batch norm whose statistics span the ranks of a process group."""
