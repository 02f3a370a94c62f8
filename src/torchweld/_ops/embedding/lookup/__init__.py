"""Embedding lookups and bags, over one table or many."""
