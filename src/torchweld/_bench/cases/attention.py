"""Packed attention and multi-head attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._bench.cases.layer import parameter_inputs
from torchweld._core.random import draw_seed
from torchweld._ops.attention.varlen.reference import drop_scores, query_noise

# Tokens, sequences, heads, key heads and head size. The last head is cut into slabs.
_SHAPES = [(40, 3, 2, 2, 16), (150, 2, 4, 2, 24), (20, 2, 1, 1, 272)]


def _packed_inputs(make: Maker, tokens: int, sequences: int, heads: int, key_heads: int, size: int) -> Inputs:
    cuts = make.integers(tokens + 1, sequences - 1).sort().values
    bounds = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=tokens).int()
    key, value = make(tokens, key_heads, size), make(tokens, key_heads, size)
    return {"query": make(tokens, heads, size), "key": key, "value": value, "cu_seqlens": bounds}


def _packed(name: str, is_causal: bool, p: float) -> Case:
    def ours(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        return functional.varlen_attention(query, key, value, cu_seqlens, dropout_p=p, is_causal=is_causal)

    def plain(drop: Drop, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Every query against every key, with those of other sequences masked."""
        tokens, heads, size = query.shape
        token = torch.arange(tokens, device=query.device)
        sequence = torch.bucketize(token, cu_seqlens.long(), right=True) - 1
        hidden = sequence[:, None] != sequence
        if is_causal:
            hidden |= token[:, None] < token
        key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
        scores = torch.einsum("qhd,khd->qhk", query, key) * size**-0.5
        weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        if p:
            seed = draw_seed(query.device)
            by_query = query_noise(seed, heads, tokens).t()[..., None]
            weights = drop_scores(weights, seed, by_query, token - cu_seqlens[sequence], p)
        return torch.einsum("qhk,khd->qhd", weights, value)

    return Case(name, _packed_inputs, ours, plain, _SHAPES, many_rows=3000)


def _encoder_decoder_inputs(make: Maker, batch: int, queries: int, keys: int, width: int, heads: int) -> Inputs:
    module = nn.MultiheadAttention(width, heads, batch_first=True, device="meta", norm_residual=True)
    padding = torch.arange(keys, device=make.device) > make.integers(keys, batch, 1)
    tensors = {"query": make(batch, queries, width), "memory": make(batch, keys, width), "padding": padding}
    return {
        **tensors,
        "module": module,
        **{f".{name}": value for name, value in parameter_inputs(make, module).items()},
    }


def _encoder_decoder(query: Tensor, memory: Tensor, padding: Tensor, module: torch.nn.Module, **params: Tensor) -> Any:
    named = {name[1:]: value for name, value in params.items()}
    return torch.func.functional_call(module, named, (query, memory, memory, padding))


def _plain_encoder_decoder(
    drop: Drop, query: Tensor, memory: Tensor, padding: Tensor, module: nn.MultiheadAttention, **params: Tensor
) -> tuple[Tensor, Tensor]:
    width, heads = module.embed_dim, module.num_heads
    inputs = F.layer_norm(query, (width,), params[".norm.weight"], params[".norm.bias"]), memory, memory
    projections = map(F.linear, inputs, params[".in_proj_weight"].chunk(3), params[".in_proj_bias"].chunk(3))
    q, k, v = (part.unflatten(2, (heads, width // heads)).transpose(1, 2) for part in projections)
    weights = (q * module.head_dim**-0.5 @ k.mT).masked_fill(padding[:, None, None], -torch.inf).softmax(-1).to(v.dtype)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), params[".out_proj.weight"], params[".out_proj.bias"])
    return query + out, weights.mean(1)


CASES = [
    _packed("varlen_attention", is_causal=False, p=0.0),
    _packed("varlen_attention-causal-dropout", is_causal=True, p=0.2),
    Case(
        "multihead-encoder-decoder",
        _encoder_decoder_inputs,
        _encoder_decoder,
        _plain_encoder_decoder,
        [(3, 6, 9, 32, 2), (2, 5, 3, 15, 3)],
    ),
]


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.ops.aten._flash_attention_forward(
        query, key, value, cu_seqlens, cu_seqlens, 512, 512, 0.1, False, False
    )[0]


def _packed_contenders(device: torch.device) -> dict[str, Run]:
    make, lengths = Maker(device, torch.bfloat16), torch.arange(8, 513, 8, device=device)
    inputs = _packed_inputs(make, int(lengths.sum()), 1, 16, 16, 64) | {
        "cu_seqlens": F.pad(lengths.cumsum(0), (1, 0)).int()
    }
    padded = {name: make(len(lengths), 16, 512, 64) for name in ("query", "key", "value")}
    visible = (torch.arange(512, device=device) < lengths[:, None])[:, None, None]
    return {
        OURS: forward_and_backward(_BERT_ATTENTION.ours, inputs),
        "torch-flash": forward_and_backward(_torch_flash, inputs),
        "padded": forward_and_backward(
            F.scaled_dot_product_attention, padded | {"attn_mask": visible, "dropout_p": 0.1}
        ),
    }


_BERT_ATTENTION = _packed("varlen_attention", is_causal=False, p=0.1)
BENCHMARKS = [
    Benchmark(
        "varlen-attention",
        "64 packed sequences of 8 to 512 tokens, 16 heads of 64, dropout 0.1",
        lambda device: check_case(_BERT_ATTENTION, _packed_inputs(Maker(device, torch.bfloat16), 1024, 4, 16, 16, 64)),
        _packed_contenders,
    )
]
