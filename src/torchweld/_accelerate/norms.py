"""The rule for norms. A library's own norm class is recognised by what it computes."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate import probe
from torchweld._accelerate.swap import Forward, Fusion, Unfit, acts_as, suit_kernels
from torchweld._core.modules import has_plain_parameters
from torchweld._core.precision import autocast_dtype, upcast
from torchweld._ops.norm.layer_norm.api import normalize

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")


@dataclasses.dataclass(frozen=True)
class NormFusion(Fusion):
    center: bool
    eps_name: str = "eps"
    offset: bool = False  # The gain is 1 + weight.
    native: bool = True

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "LayerNorm" if self.center else "RMSNorm"

    def _shape(self, module: Any) -> tuple[int, ...]:
        return tuple(module.normalized_shape if self.native else module.weight.shape)

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not suit_kernels(args) or not has_plain_parameters(module):
            return original(module, *args, **kwargs)
        (input,), weight = args, module.weight
        out_dtype = None if self.native else _result_dtype(module, original, input)
        if self.offset:
            weight = 1 + upcast(weight)
        bias, eps = getattr(module, "bias", None), getattr(module, self.eps_name)
        return normalize(input, None, self._shape(module), weight, bias, eps, self.center, out_dtype)

    def check(self, module: Module) -> None:
        shape, eps = self._shape(module), getattr(module, self.eps_name) or 1e-7
        # Values near the root of eps show where it enters, and 4-D input whether it means channels first.
        for training, leading, size in ((True, (3,), 1.0), (False, (2, 3), eps**0.5), (True, (2, 3, 5), 1.0)):
            probe.compare(module, self, (torch.randn(*leading, *shape) + 1) * size, training=training)


_RESULT_DTYPES: dict[Any, torch.dtype] = {}


def _result_dtype(module: Any, original: Forward, input: Tensor) -> torch.dtype:
    """Libraries differ on the dtype that a mix gives, so the module is asked, once for each mix."""
    key = original, input.dtype, module.weight.dtype, autocast_dtype(input), input.device.type
    if key not in _RESULT_DTYPES:
        with torch.no_grad():
            _RESULT_DTYPES[key] = original(module, input.new_ones(1, 1, *module.weight.shape)).dtype
    return _RESULT_DTYPES[key]


def match(module: Any) -> Fusion | None:
    if acts_as(module, torch.nn.LayerNorm) or acts_as(module, torch.nn.RMSNorm):
        return NormFusion(center=isinstance(module, torch.nn.LayerNorm))
    eps_name = next((name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)), None)
    params = {name: param for name, param in module._parameters.items() if param is not None}
    if eps_name is None or "weight" not in params or params.keys() - {"weight", "bias"} or params["weight"].dim() != 1:
        return None
    if module._modules or module._buffers:
        return None
    if not isinstance(getattr(module, "bias", None), Tensor | None):
        return None
    for center, offset in itertools.product((False, True), repeat=2):
        candidate = NormFusion(center, eps_name, offset, native=False)
        try:
            candidate.check(module)
        except Unfit:
            continue
        return candidate
    raise Unfit("it does not compute a LayerNorm or an RMSNorm over the last dimension")
