"""Depthwise convolution of channels-last images, which `accelerate` uses."""
