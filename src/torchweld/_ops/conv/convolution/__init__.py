"""Convolutions with a fused epilogue. cuDNN convolves, and the kernels are those of `channel_norm`."""
