"""Max pooling of channels-last images, which `accelerate` uses. Backward needs one byte for each output."""
