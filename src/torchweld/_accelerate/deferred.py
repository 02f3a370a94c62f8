"""Logits that are not computed until the model's own loss code says what it wants of them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ops.loss.linear_cross_entropy.api import linear_cross_entropy


class Head:
    """One call of the output layer, and what became of it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, max_targets: Callable[[int, int], int | None]) -> None:
        self.weight, self.bias, self.max_targets = weight, bias, max_targets
        self.fused = False


class DeferredLogits:
    """`linear(hidden * scale)`, under `cap * tanh(·)` if there is a cap. It follows casts, reshapes and slices of rows.

    Cross entropy on it is fused. Anything else computes the real logits and goes on with them, so no result changes.
    It is not a tensor, so code that gets around this fails loudly instead of losing a gradient.
    """

    def __init__(
        self,
        head: Head,
        hidden: Tensor,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.head, self._hidden, self._scale, self._cap = head, hidden, scale, cap
        self.dtype, self.device, self.ndim = dtype, hidden.device, hidden.dim()
        self.shape = torch.Size([*hidden.shape[:-1], len(head.weight)])
        self.real = functools.cache(compute)

    def _then(self, step: Callable[[Tensor], Tensor], **changes: Any) -> "DeferredLogits":
        fields = {"hidden": self._hidden, "dtype": self.dtype, "scale": self._scale, "cap": self._cap, **changes}
        return DeferredLogits(self.head, compute=lambda: step(self.real()), **fields)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "DeferredLogits":
        return self._then(Tensor.contiguous)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        sample = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if sample.device != self.device or not sample.is_floating_point():
            return self.real().to(*args, **kwargs)
        return self._then(lambda logits: logits.to(sample.dtype), dtype=sample.dtype)

    def reshape(self, *shape: Any) -> Any:
        *rows, classes = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if classes != self.shape[-1]:
            return self.real().reshape(*shape)
        return self._then(
            lambda logits: logits.reshape(*shape), hidden=self._hidden.reshape(*rows, self._hidden.shape[-1])
        )

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        slices = isinstance(index, tuple) and all(part is ... or isinstance(part, slice) for part in index)
        if not slices or index[-1] != slice(None) or (... not in index and len(index) != self.ndim):
            return self.real()[index]
        return self._then(lambda logits: logits[index], hidden=self._hidden[index])

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, int | float) or not factor > 0:
            return self.real() * _real(factor)
        changes = {"scale": self._scale * factor} if self._cap is None else {"cap": self._cap * factor}
        return self._then(lambda logits: logits * factor, **changes)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, int | float) and divisor else self.real() / _real(divisor)

    def tanh(self) -> Any:
        return self._then(torch.tanh, cap=1.0) if self._cap is None else self.real().tanh()

    def _cross_entropy(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        scale = self._scale * (self._cap or 1.0)
        hidden, bias = self._hidden, self.head.bias
        if not math.isclose(scale, 1.0):
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        self.head.fused = True
        return linear_cross_entropy(
            hidden, self.head.weight, target, linear_bias=bias, softcap=self._cap, **options,
            max_targets=self.head.max_targets(options["ignore_index"], len(target)),
            out_dtype=torch.float32 if torch.is_autocast_enabled(self.device.type) else self.dtype,
        )  # fmt: skip

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and isinstance(logits := args[0], cls) and logits.ndim == 2:
            options = {name: value for name, value in kwargs.items() if name not in ("size_average", "reduce")}
            legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
            if not legacy and not args[1].is_floating_point():
                return logits._cross_entropy(args[1], options)
        args, kwargs = torch.utils._pytree.tree_map(_real, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "float":
            return functools.partial(self.to, torch.float32)
        if name.startswith("__") or (name.endswith("_") and not name.startswith("_")):
            raise AttributeError(f"deferred logits have no {name}")  # A change in place would not reach the loss.
        return getattr(self.real(), name)


def _real(value: Any) -> Any:
    return value.real() if isinstance(value, DeferredLogits) else value


for _name, _function in {
    "add": operator.add,
    "sub": operator.sub,
    "matmul": operator.matmul,
    "pow": operator.pow,
}.items():
    setattr(DeferredLogits, f"__{_name}__", lambda self, other, function=_function: function(self.real(), _real(other)))
