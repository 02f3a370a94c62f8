"""`DistributedFusedAdamV2`, under the name that programs import."""

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdamV2

__all__ = ["DistributedFusedAdamV2"]
