"""Reads the state of the `dwu_` optimizers: "step", and one rank's part of "fp32_p", "fp32_m" and "fp32_v".

Where each parameter lies is not saved, and follows from the first backward and from addresses in memory. But the
model's weights are "fp32_p" rounded to fp16, so each is found by its values. Anything but one match is refused.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_NAMES = {"param": "fp32_p", "exp_avg": "fp32_m", "exp_avg_sq": "fp32_v"}
_ALIGNMENT = 64


class FlatLayout(NamedTuple):
    """The whole buffer is `chunks` equal runs, each split over `ranks`. 0 ranks, or no order, is left to be found."""

    chunks: int = 16
    ranks: int = 0
    order: Sequence[Tensor] | None = None


def _ranks_in_a_run(saved: dict[str, Any], layout: FlatLayout) -> int:
    """Apex's default was the GPUs of a machine. The runs are replicas, so the shards repeat at that count."""
    own = saved["fp32_p"]
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (int(saved["step"]), len(own), own.view(torch.int32).sum().item()))
    if len({report[:2] for report in reports}) > 1:
        raise ValueError("the ranks' flat shards differ in step or in size: they must be of one checkpoint")
    if len(own) % layout.chunks:
        raise ValueError(f"dwu_num_blocks * dwu_num_chunks, {layout.chunks}, must divide the shard's {len(own)} values")
    if layout.ranks > 0:
        return layout.ranks
    return next(size for size in range(1, len(reports) + 1) if reports == reports[:size] * (len(reports) // size))


def _joined(own: Tensor, ranks: int, chunks: int, device: torch.device) -> Tensor:
    whole = torch.empty(chunks, ranks, len(own) // chunks, dtype=own.dtype, device="cpu")
    for rank in range(ranks):
        dist.broadcast(shard := own.to(device, copy=True), rank)
        whole[:, rank] = shard.view(chunks, -1)
    return whole.flatten()


def _like(param: Tensor, flat: Tensor, start: int) -> Tensor:
    """A channels-last parameter is saved in the order of its memory."""
    return flat.as_strided(param.shape, torch.empty_like(param, device="meta").stride(), start)


def _places(flat: Tensor, params: Sequence[Tensor], in_order: bool) -> Iterator[tuple[Tensor, int]]:
    """Each parameter starts where the last one ended, or at the next aligned place after zeros."""
    rounded, end = flat.half(), 0
    left = {param: param.detach().to("cpu", torch.float16) for param in params if param.requires_grad and param.numel()}
    firsts = {param: weight[(0,) * weight.dim()].item() for param, weight in left.items()}
    while left:
        aligned = end + -end % _ALIGNMENT
        starts = {end} if flat[end:aligned].any() else {end, aligned}
        values = {start: rounded[start].item() for start in starts if start < len(flat)}
        matches = [
            (param, start)
            for param in list(left)[: 1 if in_order else None]
            for start, value in values.items()
            if firsts[param] == value and start + param.numel() <= len(flat)
            if torch.equal(_like(param, rounded, start), left[param])
        ]
        if len(matches) > 1:
            shapes = [tuple(param.shape) for param, _ in matches]
            raise ValueError(f"the flat shards' layout is ambiguous: parameters of shapes {shapes} all fit at {end}")
        if not matches:
            break
        yield matches[0]
        param, start = matches[0]
        end = start + left.pop(param).numel()
    if left or flat[end:].any():
        raise ValueError(
            f"the flat shards do not match the model's weights from element {end} on. Load the model first, give each "
            "rank its own shard, and keep the dwu_ options that it was saved with"
        )


def whole_from_flat(saved: dict[str, Any], params: Sequence[Tensor], layout: FlatLayout) -> dict[Any, Any]:
    """The "state" of format 2."""
    if saved["fp32_p"] is None:  # Saved before the first step.
        return {}
    ranks = _ranks_in_a_run(saved, layout)
    flats = {name: _joined(saved[key], ranks, layout.chunks, params[0].device) for name, key in _NAMES.items()}
    starts = dict(_places(flats["param"], layout.order or params, layout.order is not None))
    state: dict[Any, Any] = {
        index: {name: _like(param, flat, starts[param]) for name, flat in flats.items()}
        for index, param in enumerate(params)
        if param in starts
    }
    return state | {"step": int(saved["step"])}
