"""The extension behind `apex.contrib.optimizers.FusedLAMB`."""

from amp_C import multi_tensor_lamb as lamb

__all__ = ["lamb"]
