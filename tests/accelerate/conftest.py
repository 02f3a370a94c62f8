from layer_support import quickly  # noqa: F401
