"""The transducer loss in plain torch.

A sample's lattice has a cell for each frame `t` and each count `u` of labels emitted. From a cell, a blank moves to the
next frame and a label to the next count. `cells` gives each packed row its place in the padded lattices, or -1.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import is_recording, warn_of_leaving_out
from torchweld._core.precision import upcast

# Stands for log 0, whose gradient would be NaN.
IMPOSSIBLE = -1e30


class Options(NamedTuple):
    blank: int
    normalize: bool
    clamp: float
    fastemit: float


def _losses(logits: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, options: Options) -> Tensor:
    batch, length, width, _ = logits.shape
    t, u = torch.arange(length, device=logits.device), torch.arange(width, device=logits.device)
    scores = logits.log_softmax(-1) if options.normalize else logits
    emitted = F.pad(labels, (0, 1)).where(u < counts[:, None], 0)[:, None, :, None].expand(-1, length, -1, 1)
    blank = scores[..., options.blank].double().clamp(min=IMPOSSIBLE)
    label = scores.gather(3, emitted)[..., 0].double().clamp(min=IMPOSSIBLE)
    label = label + options.fastemit * (label - label.detach())
    # Row `d` holds the cells with t + u = d, which depend on row `d - 1` alone.
    frame = torch.arange(length + width - 1, device=t.device)[:, None] - u
    real = (frame >= 0) & (frame < length)
    blank, label = (step[:, frame.clamp(0, length - 1), u].where(real, IMPOSSIBLE) for step in (blank, label))
    rows = [torch.where(u == 0, 0.0, IMPOSSIBLE).double().expand(batch, -1)]
    for stay, emit in zip(blank.unbind(1)[:-1], label.unbind(1)[:-1], strict=True):
        paths = [rows[-1] + stay, F.pad((rows[-1] + emit)[:, :-1], (1, 0), value=IMPOSSIBLE)]
        rows.append(torch.stack(paths).logsumexp(0) if is_recording() else torch.logaddexp(*paths))  # For ONNX.
    ends = torch.stack(rows, 1) + blank
    return -ends[torch.arange(batch, device=t.device), frames - 1 + counts, counts].to(logits.dtype)


def rnnt_loss(
    logits: Tensor, cells: Tensor | None, labels: Tensor, frames: Tensor, counts: Tensor, length: int, options: Options
) -> Tensor:
    shape, values = (labels.shape[0], length, labels.shape[1] + 1, logits.shape[-1]), upcast(logits)
    if cells is not None:  # Rows of no sample go to one spare row.
        spare = shape[0] * shape[1] * shape[2]
        values = values.new_zeros(spare + 1, shape[3]).index_put((cells,), values)[:spare].view(shape)
    t, u = (torch.arange(size, device=logits.device) for size in shape[1:3])
    values = values.where(((t[:, None] < frames[:, None, None]) & (u <= counts[:, None, None]))[..., None], 0.0)
    losses = _losses(values, labels, frames, counts, options)
    if options.clamp <= 0 or not losses.requires_grad:
        return losses
    if is_recording():
        warn_of_leaving_out("the clamp on the transducer loss's gradient")
        return losses
    grad = torch.autograd.grad(losses.sum(), values)[0].clamp(-options.clamp, options.clamp)
    return losses.detach() + ((values - values.detach()).nan_to_num(0.0) * grad).sum((1, 2, 3))
