"""Logits as a formula, and their cross entropy. Dynamo can trace all of this file."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._accelerate.loss.deferred import Deferred, Outcome
from torchweld._ops.loss.linear_cross_entropy.api import counted_rows, linear_cross_entropy

_ALIGNMENT = 16  # Of a product's inner size. cuBLAS is several times slower off it.


class Logits(NamedTuple):
    """The sum of each `scale * hidden @ weight.T` and each `scale * bias`; with a cap, `cap * tanh` of that sum.

    Attributes:
        products: `(hidden, weight, scale)`. An adapter on the output layer adds one.
        biases: `(bias, scale)`.
        dtype, autocast: Those of the first product.
        places: For each row, flattened, which row of `hidden` it is. None if they are all there, in order.
    """

    products: tuple[tuple[Deferred, Tensor, float], ...]
    biases: tuple[tuple[Tensor, float], ...]
    dtype: torch.dtype
    autocast: tuple[torch.dtype, bool]
    cap: float | None
    places: Tensor | None


def changed(logits: Logits, **changes: Any) -> Logits:
    """`_replace`, in a form that Dynamo traces."""
    fields: list[Any] = [changes.get(name, logits[index]) for index, name in enumerate(Logits._fields)]
    return Logits(*fields)


def scaled(logits: Logits, factor: float) -> Logits:
    if logits.cap is not None:
        return changed(logits, cap=logits.cap * factor)
    products = tuple([(hidden, weight, scale * factor) for hidden, weight, scale in logits.products])
    return changed(logits, products=products, biases=tuple([(bias, scale * factor) for bias, scale in logits.biases]))


def cross_entropy(
    outcome: Outcome, logits: Logits, target: Tensor, out_dtype: torch.dtype, options: dict[str, Any]
) -> Tensor:
    count = None if torch.compiler.is_compiling() else outcome.count
    bound = None if count is None else count.bound(target, options["ignore_index"])
    rows = logits.places
    # The op skips ignored rows too, but here the layers before the output layer can skip them as well.
    if bound is not None and options["reduction"] != "none":
        counted, bound = counted_rows(target != options["ignore_index"], bound), None
        if counted is not None:
            rows, target = counted if rows is None else rows[counted], target[counted]

    # The op's cap divides before its tanh.
    factor = logits.cap or 1.0
    done: dict[int, Tensor] = {}
    hiddens = [_times(hidden.at(rows, done), scale * factor) for hidden, _, scale in logits.products]
    weights = [weight for _, weight, _ in logits.products]
    hidden, weight = _side_by_side(hiddens, logits.dtype), _side_by_side(weights, logits.dtype)
    bias = None
    for vector, scale in logits.biases:
        bias = _times(vector, scale * factor) if bias is None else bias + _times(vector, scale * factor)
    with torch.autocast(target.device.type, *logits.autocast):
        loss = linear_cross_entropy(
            hidden, weight, target, linear_bias=None if bias is None else bias.to(weight.dtype), softcap=logits.cap,
            max_targets=bound, out_dtype=out_dtype, **options,
        )  # fmt: skip
    outcome.fused = True
    return outcome.with_hooks(loss)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if abs(factor - 1.0) < 1e-12 else tensor * factor


def _side_by_side(matrices: list[Tensor], dtype: torch.dtype) -> Tensor:
    """A sum of products is one product, of its factors joined along the inner size."""
    if len(matrices) == 1:
        return matrices[0]
    padding = -sum([matrix.shape[1] for matrix in matrices]) % _ALIGNMENT
    return torch.cat([matrix.to(dtype) for matrix in (*matrices[:-1], F.pad(matrices[-1], (0, padding)))], 1)
