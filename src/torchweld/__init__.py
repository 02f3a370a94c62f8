"""Fused GPU kernels for training in PyTorch."""

from torchweld import _old_paths  # noqa: F401 - First, so that it sees every import.

# isort: split
from torchweld import blocksparse, distributed, functional, nn, optim, sparsity
from torchweld._accelerate.api import accelerate, decelerate
from torchweld._accelerate.registration import register as _register_backend
from torchweld._accelerate.report import AccelerationReport, acceleration_report
from torchweld._capture import CapturedStep
from torchweld._core.public_names import publish as _publish
from torchweld._profile.api import profile

__version__ = "0.1.0"
__all__ = [
    "AccelerationReport",
    "CapturedStep",
    "accelerate",
    "acceleration_report",
    "blocksparse",
    "decelerate",
    "distributed",
    "functional",
    "nn",
    "optim",
    "profile",
    "sparsity",
]
_publish(__name__)
_register_backend()
