"""The earlier SGD."""

from typing import Any

import torch

from apex import optimizers
from apex.optimizers._base import Closure, evaluate
from torchweld._interop import handed


class FusedSGD(optimizers.FusedSGD):
    @torch._disable_dynamo
    def step(
        self, closure: Closure = None, grads: Any = None, output_params: Any = None, scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:  # fmt: skip
        """As this package's `FusedAdam.step`, with no clipping."""
        loss, groups = evaluate(closure), handed(self.param_groups, grads, output_params, None)
        for group, items in zip(self.param_groups, groups, strict=True):
            for copies in (False, True):
                if chosen := [item for item in items if (item.output is not None) == copies]:
                    params, chosen_grads, outputs, _ = zip(*chosen, strict=True)
                    self._update(group, params, scale, grad=chosen_grads, **({"copy": outputs} if copies else {}))
        return loss
