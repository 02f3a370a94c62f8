"""What self-attention and encoder-decoder attention share: all but their input projections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._masks import hiding
from apex.normalization import FusedLayerNorm
from torchweld._interop import (
    autocast_dtype,
    check_choice,
    check_input,
    check_masks,
    check_probability,
    context_of,
    merge_masks,
    normalize,
    project_heads,
    refuse_scripting,
)
from torchweld.functional import dropout_add, linear


class Attention(torch.nn.Module):
    """Dropout follows `is_training`, not the module's mode. `impl` chooses only the names of the norm's parameters."""

    mask_additive = False
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        projections: dict[str, int],
    ) -> None:
        """`projections` names each input projection, with `{}` for "weight" or "bias", and counts its packed parts."""
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(f"embed_dim must be a positive multiple of num_heads, got {embed_dim} and {num_heads}")
        check_probability("dropout", dropout)
        check_choice("impl", impl, ("fast", "default"))
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.bias, self.include_norm_add, self.impl = dropout, bias, include_norm_add, impl
        self.scaling, self._projections = self.head_dim**-0.5, {**projections, "out_proj_{}": 1}
        for kind, shape in (("weight", (embed_dim,)), ("bias", ())):  # Optimizer states depend on this order.
            for name, parts in self._projections.items():
                value = torch.nn.Parameter(torch.empty(parts * embed_dim, *shape)) if shape or bias else None
                self.register_parameter(name.format(kind), value)
        if include_norm_add and impl == "fast":
            self.lyr_nrm_gamma_weights = torch.nn.Parameter(torch.empty(embed_dim))
            self.lyr_nrm_beta_weights = torch.nn.Parameter(torch.empty(embed_dim))
        elif include_norm_add:
            self.lyr_nrm = FusedLayerNorm(embed_dim)
        self.reset_parameters()

    def _norm_parameters(self) -> tuple[Any, Any]:
        if self.impl == "fast":
            return self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
        return self.lyr_nrm.weight, self.lyr_nrm.bias

    def reset_parameters(self) -> None:
        for name, parts in self._projections.items():  # The gain gives packed parts the spread of square matrices.
            torch.nn.init.xavier_uniform_(getattr(self, name.format("weight")), math.sqrt((parts + 1) / 2))
            if self.bias:
                torch.nn.init.zeros_(getattr(self, name.format("bias")))
        for parameter, value in zip(self._norm_parameters(), (1.0, 0.0), strict=True) if self.include_norm_add else ():
            torch.nn.init.constant_(parameter, value)

    def _heads(self, input: Tensor, *names: str) -> Sequence[Tensor]:
        """Apex orders packed rows by head and then by part, and torchweld by part first."""
        check_input("the input", input, 3, self.embed_dim, self.out_proj_weight)

        def by_part(kind: str) -> Any:
            tensors = [getattr(self, name.format(kind)) for name in names]
            if tensors[0] is None or len(tensors) > 1:
                return tensors[0] if tensors[0] is None else torch.cat(tensors)
            return tensors[0].unflatten(0, (self.num_heads, -1, self.head_dim)).transpose(0, 1).flatten(0, 2)

        parts = sum(self._projections[name] for name in names)
        return project_heads(input, by_part("weight"), by_part("bias"), parts, self.num_heads)

    def _project(self, query: Tensor, key: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """As in Apex, `value` is never read, self-attention reads only `query`, and no weights are returned."""
        residual, p = query, self.dropout if is_training else 0.0
        if self.include_norm_add:
            dtype = autocast_dtype(query) or query.dtype
            query, residual = normalize(
                query, None, self.embed_dim, *self._norm_parameters(), 1e-5, True, dtype, return_sum=True
            )
        q, k, v = (part.permute(1, 2, 0, 3) for part in self._project(query, key))
        padding = key_padding_mask if self.mask_additive else hiding(key_padding_mask)
        attn_mask = hiding(attn_mask)
        check_masks(attn_mask, padding, len(q), self.num_heads, q.shape[2], k.shape[2], q.device)
        mask = merge_masks(attn_mask, padding, False, q, k.shape[2])
        context = context_of(q, k, v, mask, p, False).permute(2, 0, 1, 3).flatten(2)
        if self.include_norm_add:
            return dropout_add(linear(context, self.out_proj_weight), residual, p, bias=self.out_proj_bias), None
        return linear(context, self.out_proj_weight, self.out_proj_bias), None
