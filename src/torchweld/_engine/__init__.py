"""The multi-tensor engine: it applies one elementwise rule to any number of tensors in one launch."""
