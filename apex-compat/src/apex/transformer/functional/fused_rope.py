"""Rotary embedding in Megatron's layouts. The tables get no gradient."""

from torch import Tensor

from torchweld.functional import rotary, rotary_2d


def _rotate(t: Tensor, batch_first_memory: bool, *tables: Tensor) -> Tensor:
    out = rotary(t, *(table[: len(t)].detach() for table in tables))  # type: ignore[arg-type]
    return out.transpose(0, 1).contiguous().transpose(0, 1) if batch_first_memory else out.contiguous()


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
    """`t` is `[length, batch, heads, size]`, and `freqs` holds angles as `[length, 1, 1, rotated size]`."""
    return _rotate(t, transpose_output_memory, freqs)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    return _rotate(t, transpose_output_memory, cos_, sin_)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """`t` is `[tokens, heads, size]`, and positions start again with each sequence."""
    return rotary(t, freqs.detach().flatten(1), cu_seqlens=cu_seqlens)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """`t` is `[batch, img_h * img_w, heads, size]`, and the tables are `[1, positions, 1, size / 2]`."""
    tables = [table.detach().flatten(0, -2) for table in (cos_h, sin_h, cos_w, sin_w)]
    return rotary_2d(t.unflatten(1, (img_h, img_w)), *tables).flatten(1, 2)
