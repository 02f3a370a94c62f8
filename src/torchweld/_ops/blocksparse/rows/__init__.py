"""Passes along the rows of a block-sparse matrix: softmax and weight normalisation; and freezing blocks."""
