"""Our kernels in the place of torch's SDPA, where they are faster: in 16 bits, on narrow heads."""

import torch
from torch import Tensor

from torchweld._core.backend import use_dot_kernels
from torchweld._core.cards import card_of
from torchweld._core.library import distinct
from torchweld._core.precision import autocast_dtype
from torchweld._core.random import draw_seed
from torchweld._core.versions import constant_under_compile
from torchweld._ops.attention.varlen.autograd import Attention

_WIDE_LOAD = 16  # Elements. Triton loads widely only from what it knows to be a multiple of this.
# The lengths at which we beat cuDNN with no dropout, by whether attention is causal.
_FASTER_LENGTHS = {False: range(32, 385), True: range(32, 578)}


@constant_under_compile
def _fused_sdpa_is_allowed() -> bool:
    """`sdpa_kernel(SDPBackend.MATH)` asks for attention that has a double backward."""
    flags = torch.backends.cuda
    return flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()


def _suit(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if query.is_nested or key.is_nested or query.dim() != 4 or key.dim() != 4 or key.shape != value.shape:
        return False
    (batch, heads, _, size), (key_batch, key_heads, _, key_size) = query.shape, key.shape
    if query.numel() == 0 or key.numel() == 0 or batch != key_batch or size != key_size:
        return False
    if size > 64 or size % _WIDE_LOAD or not (heads % key_heads == 0 if enable_gqa else heads == key_heads):
        return False
    dtype = autocast_dtype(query) or query.dtype
    alike = query.device == key.device == value.device and dtype == query.dtype == key.dtype == value.dtype
    return alike and dtype.itemsize == 2 and _fused_sdpa_is_allowed() and use_dot_kernels(query, "attention")


def _mask_suits(mask: Tensor, shape: tuple[int, ...], device: torch.device) -> bool:
    if mask.dtype != torch.bool or mask.device != device or not 2 <= mask.dim() <= 4 or shape[3] % _WIDE_LOAD:
        return False
    pairs = zip(mask.shape, shape[-mask.dim() :], strict=True)
    return mask.shape[-1] == shape[3] and all(size == 1 or size == full for size, full in pairs)


def wins_without_dropout(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """cuDNN's backward has passes before and after its products, which weigh much on short sequences."""
    if mask is not None or torch.compiler.is_compiling() or query.dim() != 4 or key.dim() != 4 or query.shape[3] != 64:
        return False
    is_self_attention = query.shape[2] == key.shape[2]
    return is_self_attention and key.shape[2] in _FASTER_LENGTHS[is_causal] and card_of(query.device).capability == 90


def attend_if_faster(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """`scaled_dot_product_attention`, or None where torch's should run. That also reports any bad argument."""
    if not (0 <= dropout_p < 1 and (scale is None or scale > 0) and _suit(query, key, value, enable_gqa)):
        return None
    if attn_mask is not None:
        shape = *query.shape[:3], key.shape[2]
        if is_causal or not _mask_suits(attn_mask, shape, query.device):
            return None
        attn_mask = (attn_mask if attn_mask.stride(-1) == 1 else attn_mask.contiguous()).expand(shape)
    # The result and the gradients get the query's order of batch and tokens, so that no caller has to copy them.
    tokens_first = not torch.compiler.is_compiling() and query.stride(2) > query.stride(0)
    scale = query.shape[3] ** -0.5 if scale is None else scale * 1.0
    seed = draw_seed(query.device) if dropout_p else None
    options = tokens_first, scale, bool(is_causal), dropout_p * 1.0
    return Attention.apply(*distinct(query, key, value), None, None, attn_mask, seed, *options)
