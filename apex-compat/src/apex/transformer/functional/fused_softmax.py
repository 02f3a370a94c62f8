"""Megatron's scaled and masked softmax."""

from collections.abc import Callable

import torch
from torch import Tensor

from apex._autocast_utils import _cast_if_autocast_enabled
from apex._masks import hiding
from apex.transformer.enums import AttnMaskType
from torchweld.functional import masked_softmax


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: Tensor | None, scale: float) -> Tensor:
    if inputs.shape[-2] != inputs.shape[-1]:
        raise ValueError(f"a causal mask needs as many queries as keys, got shape {tuple(inputs.shape)}")
    return masked_softmax(_cast_if_autocast_enabled(inputs)[0], None, scale, is_causal=True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return masked_softmax(_cast_if_autocast_enabled(inputs)[0], hiding(mask), scale)


generic_scaled_masked_softmax = scaled_masked_softmax


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Softmax over `[batch, heads, queries, keys]`. Fused and causal, it ignores the mask."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 cannot both be set")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError("a scale needs softmax_in_fp32")
        if scaled_masked_softmax_fusion and getattr(attn_mask_type, "name", None) not in ("padding", "causal"):
            raise ValueError(f"attn_mask_type must be AttnMaskType.padding or causal, got {attn_mask_type!r}")
        super().__init__()
        self.input_in_fp16, self.input_in_bf16 = input_in_fp16, input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type, self.scaled_masked_softmax_fusion = attn_mask_type, scaled_masked_softmax_fusion
        self.mask_func, self.softmax_in_fp32, self.scale = mask_func, softmax_in_fp32, scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise ValueError(f"input must be [batch, heads, queries, keys], got shape {tuple(input.shape)}")
        fuses = self.is_kernel_available(mask, *input.shape)
        return self.forward_fused_softmax(input, mask) if fuses else self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Fewer queries than keys, as in decoding, leave the diagonal's place to the caller's mask."""
        fits = self.attn_mask_type.name != "causal" or sq == sk
        return self.scaled_masked_softmax_fusion and self.input_in_float16 and fits

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        run = scaled_upper_triang_masked_softmax if self.attn_mask_type.name == "causal" else scaled_masked_softmax
        return run(input, mask, 1.0 if self.scale is None else self.scale)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widened = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widened else input
        scores = scores if self.scale is None else scores * self.scale
        out = (scores if mask is None else self.mask_func(scores, mask)).softmax(-1)
        return out.to(torch.float16 if self.input_in_fp16 else torch.bfloat16) if widened else out


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor],
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        options = scaled_masked_softmax_fusion, mask_func, softmax_in_fp32, scale
        super().__init__(input_in_fp16, input_in_bf16, AttnMaskType.padding, *options)
