"""The masked softmax at any length, which `scaled_masked_softmax_cuda` is too."""

from scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
