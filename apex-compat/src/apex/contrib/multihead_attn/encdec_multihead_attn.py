"""Encoder-decoder attention."""

from collections.abc import Sequence

from torch import Tensor

from apex.contrib.multihead_attn._base import Attention

_QUERY, _MEMORY = "in_proj_{}_q", "in_proj_{}_kv"


class EncdecMultiheadAttn(Attention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, {_QUERY: 1, _MEMORY: 2})

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        return *self._heads(query, _QUERY), *self._heads(key, _MEMORY)
