"""Self-attention."""

from collections.abc import Sequence

from torch import Tensor

from apex.contrib.multihead_attn._base import Attention


class SelfMultiheadAttn(Attention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        projections = {"q_{}": 1, "k_{}": 1, "v_{}": 1} if separate_qkv_params else {"in_proj_{}": 3}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, projections)
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        return self._heads(query, *list(self._projections)[:-1])
