"""A residual sum whose branch is scaled by channel and by sample: layer scale and drop path, for `accelerate`."""
