"""The dot interaction for tracers, TorchScript and exporters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import like


def dot_interaction(features: Tensor, dense: Tensor | None = None, self_interaction: bool = False) -> Tensor:
    if features.dim() != 3:
        raise ValueError("features must be [batch, count, width]")
    vectors = features if dense is None else torch.cat([dense.unsqueeze(1), features], 1)
    count, diagonal = vectors.size(1), 1 if self_interaction else -1
    # ONNX has no `tril_indices`. A row's pairs end where the next row's begin.
    row = torch.arange(count, device=features.device)
    starts = row * (row + diagonal) // 2
    pair = torch.arange(count * (count + diagonal) // 2, device=features.device)
    rows = (pair.unsqueeze(1) >= starts[1:]).long().sum(1)
    products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    out = torch.cat([like(vectors[:, 0], products), products.index_select(1, rows * count + pair - starts[rows])], 1)
    return F.pad(out, [0, (out.size(1) + 7) // 8 * 8 - out.size(1)])
