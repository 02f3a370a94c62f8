"""Products with a block-sparse matrix: linear layers, convolutions and the separate parts of attention."""
