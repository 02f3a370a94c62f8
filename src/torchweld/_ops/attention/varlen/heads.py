"""What packed and block-sparse attention share on the host: their checks, and the layout of their results."""

from torch import Tensor

from torchweld._core.checks import check_float, check_placed
from torchweld._core.precision import for_matmul


def checked_heads(query: Tensor, key: Tensor, value: Tensor, batched: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The three, ready to multiply."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_float(name, tensor)
        if tensor.dim() != 3 + batched or tensor.shape[1] == 0 or tensor.shape[-1] == 0:
            wanted = "[batch, heads, tokens, size]" if batched else "[tokens, heads, size]"
            raise ValueError(f"{name} must be {wanted}, got shape {tuple(tensor.shape)}")
    query, key, value = for_matmul(query), for_matmul(key), for_matmul(value)
    shape, key_shape, device = query.shape, key.shape, query.device
    check_placed("key", key, ((shape if batched else key_shape)[0], *key_shape[1:-1], shape[-1]), device)
    check_placed("value", value, key_shape, device)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must have one dtype, got {query.dtype}, {key.dtype} and {value.dtype}")
    if shape[1] % key_shape[1]:
        raise ValueError(f"the key's {key_shape[1]} heads must divide the query's {shape[1]}")
    return query, key, value


def positive_scale(query: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The same scores with a scale above zero, since the kernels find a row's largest score before they scale it."""
    if scale is None:
        return query, query.shape[-1] ** -0.5
    if scale > 0:
        return query, scale * 1.0
    return (-query, scale * -1.0) if scale else (query * 0, 1.0)


def allocate_heads(like: Tensor, tokens_first: bool, *copies: int) -> Tensor:
    """With heads inside tokens, as a projection takes them, and with `tokens_first` the batch inside the tokens too."""
    if like.dim() == 3:
        return like.new_empty(size=like.shape)
    batch, heads, tokens, size = like.shape
    row = heads * size * (copies[0] if copies else 1)
    strides = (row, size, batch * row, 1) if tokens_first else (tokens * row, size, row, 1)
    return like.new_empty_strided((*copies, *like.shape), (heads * size, *strides) if copies else strides)
