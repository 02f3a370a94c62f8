"""`max_s` is not needed, and rows after the last sequence are always zeros."""

from typing import Any

import torch
from torch import Tensor

from torchweld._interop import refuse_scripting
from torchweld.functional import varlen_attention


class FMHAFun:
    @staticmethod
    def apply(
        qkv: Tensor, cu_seqlens: Tensor, p_dropout: float, max_s: int, is_training: bool, zero_tensors: bool = False
    ) -> Tensor:
        if qkv.dim() != 4 or qkv.shape[1] != 3:
            raise ValueError(f"qkv must be [tokens, 3, heads, size], got shape {tuple(qkv.shape)}")
        query, key, value = qkv.unbind(1)
        return varlen_attention(query, key, value, cu_seqlens, dropout_p=p_dropout if is_training else 0.0)


class FMHA(torch.nn.Module):
    __prepare_scriptable__ = refuse_scripting

    def __init__(self, config: Any) -> None:
        if config.hidden_size % config.num_attention_heads:
            raise ValueError(f"the {config.num_attention_heads} heads must divide hidden_size {config.hidden_size}")
        super().__init__()
        self.p_dropout, self.hidden_size = config.attention_probs_dropout_prob, config.hidden_size
        self.h, self.d = config.num_attention_heads, config.hidden_size // config.num_attention_heads

    def forward(
        self, qkv: Tensor, cu_seqlens: Tensor, max_s: int, is_training: bool = True, zero_tensors: bool = False
    ) -> Tensor:
        return FMHAFun.apply(
            qkv.reshape(-1, 3, self.h, self.d), cu_seqlens, self.p_dropout, max_s, is_training
        ).flatten(1)
