"""Linear layers whose products run in FP8, with the norm before them and the activation between them."""
