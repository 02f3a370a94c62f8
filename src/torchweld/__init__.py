"""Fused GPU kernels for training in PyTorch."""

from torchweld import blocksparse, distributed, functional, nn, optim, sparsity
from torchweld._accelerate.api import accelerate, acceleration_report, decelerate
from torchweld._accelerate.report import AccelerationReport
from torchweld._capture import CapturedStep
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
