"""`DistributedFusedAdamV3`."""

import math

from apex.contrib.optimizers.distributed_fused_adam_v2 import DistributedFusedAdamV2


class DistributedFusedAdamV3(DistributedFusedAdamV2):
    @property
    def has_overflow(self) -> bool:
        """Known from `complete_reductions` on, and not cleared by reading."""
        return self.L2_grad_norm is not None and not math.isfinite(self.L2_grad_norm)
