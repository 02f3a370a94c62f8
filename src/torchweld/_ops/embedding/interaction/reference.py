"""The dot interaction in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import upcast


def output_width(count: int, width: int, self_interaction: bool) -> int:
    pairs = count * (count + (1 if self_interaction else -1)) // 2
    return (width + pairs + 7) // 8 * 8


def dot_interaction(features: Tensor, dense: Tensor | None, self_interaction: bool) -> Tensor:
    vectors = upcast(features if dense is None else torch.cat([dense[:, None], features], 1))
    _, count, width = vectors.shape
    rows, columns = torch.tril_indices(count, count, 0 if self_interaction else -1, device=vectors.device)
    with torch.autocast(vectors.device.type, enabled=False):
        out = torch.cat([vectors[:, 0], torch.bmm(vectors, vectors.mT)[:, rows, columns]], 1)
    return F.pad(out, (0, output_width(count, width, self_interaction) - out.shape[1])).to(features.dtype)
