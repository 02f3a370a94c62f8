"""The optimizers from before amp, which are handed their gradients. The sharded ones are submodules."""

from apex._submodules import import_on_access
from apex.contrib.optimizers.fp16_optimizer import FP16_Optimizer
from apex.contrib.optimizers.fused_adam import FusedAdam
from apex.contrib.optimizers.fused_lamb import FusedLAMB

__getattr__ = import_on_access(__name__)
__all__ = ["FP16_Optimizer", "FusedAdam", "FusedLAMB"]
