"""The LSTM in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.matmul.reference import matmul, to_dense
from torchweld._ops.norm.layer_norm.reference import norm


class Form(NamedTuple):
    forget_bias: float
    eps: float
    for_backward: bool


def gates(sums: Tensor, cell: Tensor, bias: Tensor | None, forget_bias: float) -> tuple[Tensor, Tensor]:
    i, f, g, o = (upcast(sums) if bias is None else upcast(sums) + bias).chunk(4, -1)
    memory = (f + forget_bias).sigmoid() * cell + i.sigmoid() * g.tanh()
    return (o.sigmoid() * memory.tanh()).to(sums.dtype), memory.to(cell.dtype)


def recurrence(
    projected: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    layout: BlockLayout | None,
    form: Form,
) -> tuple[Tensor, Tensor]:
    matrix = upcast((weight if layout is None else to_dense(weight, layout)).to(projected.dtype)).t()
    gain, bias = (None if values is None else upcast(values) for values in (gain, bias))
    hiddens, cell = [hidden.to(projected.dtype)], upcast(cell)
    for projection in projected:
        sums = projection + matmul(hiddens[-1], matrix)
        if gain is not None:
            sums = norm(sums.unflatten(1, (4, -1)), None, None, 1, form.eps, True, sums.dtype).flatten(1) * gain
        hidden, cell = gates(sums, cell, bias, form.forget_bias)
        hiddens.append(hidden.to(projected.dtype))
    return torch.stack(hiddens[1:]), cell.to(projected.dtype)
