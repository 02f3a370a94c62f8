"""Sparse networks, and the small ops that go with them."""
