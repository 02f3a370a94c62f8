from layer_support import captures, quickly, quietly  # noqa: F401
