"""Taking rows in plain torch."""

from torch import Tensor


def take_rows(source: Tensor, index: Tensor) -> Tensor:
    if source.shape[0] == 0:
        return source.sum(0, keepdim=True).expand(index.shape[0], -1).clone()
    return source.index_select(0, index.clamp(min=0)).where(index[:, None] >= 0, 0.0)


def loses_values(source: Tensor, inverse: Tensor) -> Tensor:
    return ((source.abs() > 0).any(1) & (inverse < 0)).any()
