"""Attention between some blocks of queries and keys, with no scores stored."""
