"""Linear layers and the elementwise passes between them."""
