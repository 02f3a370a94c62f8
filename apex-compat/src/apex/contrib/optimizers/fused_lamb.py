"""The earlier LAMB is the later one without `use_nvlamb`."""

from apex.optimizers import FusedLAMB

__all__ = ["FusedLAMB"]
