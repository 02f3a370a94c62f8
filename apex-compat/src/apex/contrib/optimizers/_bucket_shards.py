"""Reads `DistributedFusedAdam`'s format 1: each rank's buckets, whose fragments say where their values belong."""

import collections
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._interop import ParamGroup, join_weight

_SHARDS = {
    "param": "params_shard", "remainder": "param_remainders_shard", "exp_avg": "exp_avg_shard",
    "exp_avg_sq": "exp_avg_sq_shard",
}  # fmt: skip


class _Piece(NamedTuple):
    """A fragment that lies on another rank has no values."""

    place: tuple[int, int]  # The parameter's group, and its index there.
    start: int
    values: dict[str, Tensor]


def _unpickled(data: Any, owner: Any) -> dict[str, Any]:
    """Pickle reaches nested classes through `getattr`. It gets one that knows only these two, so no code can run."""
    classes = {kind.__name__: kind for kind in (owner.ParameterFragment, owner.StateBucket)}

    def nested(_: Any, name: str) -> type:
        return classes[name]

    file = io.BytesIO(data.cpu().numpy().data if isinstance(data, Tensor) else data)
    with torch.serialization.safe_globals([owner, *classes.values(), (nested, "builtins.getattr")]):
        return torch.load(file, "cpu", weights_only=True)


def _pieces(saved: dict[str, Any]) -> Iterator[_Piece]:
    for bucket in saved["state"]["buckets"]:
        if not hasattr(bucket, "fragments"):
            raise ValueError("this state's buckets are older than format 1, and do not load")
        shards = {name: shard for name, key in _SHARDS.items() if (shard := getattr(bucket, key, None)) is not None}
        for fragment in bucket.fragments:
            place = fragment.param_group_id, fragment.param_id
            if fragment.in_local_shard:
                values = {name: shard[slice(*fragment.shard_range)].cpu() for name, shard in shards.items()}
                yield _Piece(place, fragment.shard_param_range[0], values)
            else:
                yield _Piece(place, 0, {})


def _from_every_rank(saved: dict[str, Any], group: Any) -> Iterator[tuple[int, list[_Piece]]]:
    """One rank at a time, since NCCL sends objects through the GPU's memory."""
    # Pickle would send a slice's whole bucket.
    own = [
        piece._replace(values={name: part.clone() for name, part in piece.values.items()}) for piece in _pieces(saved)
    ]
    for rank in range(dist.get_world_size(group)):
        message = [(int(saved["state"]["step"]), own)]
        dist.broadcast_object_list(message, group=group, group_src=rank)
        yield message[0]


def _entry(key: Any, param: Tensor, pieces: list[_Piece]) -> dict[str, Tensor]:
    pieces = sorted((piece for piece in pieces if piece.values), key=lambda piece: piece.start)
    ends = list(itertools.accumulate(len(piece.values["exp_avg"]) for piece in pieces))
    if [*(piece.start for piece in pieces), param.numel()] != [0, *ends]:
        raise ValueError(
            f"the shards do not make up the {param.numel()} elements of parameter {key}: the model must be the same, "
            "and a state that was not gathered needs every rank's own"
        )
    if not param.is_contiguous():
        raise ValueError(f"parameter {key} is not contiguous, and format 1 does not say in which order it was saved")
    entry = {name: torch.cat([piece.values[name] for piece in pieces]).view(param.shape) for name in pieces[0].values}
    if "remainder" in entry:
        if param.dtype != torch.bfloat16:
            raise ValueError(f"the state holds remainders of bf16 weights, but parameter {key} is {param.dtype}")
        entry["param"] = join_weight(param.detach().cpu(), entry.pop("remainder"), "remainder")
    return entry


def whole_from_buckets(saved: dict[str, Any], groups: list[ParamGroup], shards: Any, owner: type) -> dict[str, Any]:
    """Format 2. A state that was not gathered is this rank's, and the others come from the process group `shards`."""
    if "gathered_states" in saved:
        states = [_unpickled(data, owner) for data in saved["gathered_states"]]
        saved, ranks = states[0], [(int(state["state"]["step"]), list(_pieces(state))) for state in states]
    else:
        ranks = list(_from_every_rank(saved, shards))
    if len(steps := {step for step, _ in ranks}) > 1:
        raise ValueError(f"the ranks' shards must be of one step, got {sorted(steps)}")
    if [len(group["params"]) for group in saved["param_groups"]] != [len(group["params"]) for group in groups]:
        raise ValueError("the state dict's parameter groups do not have the sizes of this optimizer's")
    by_place = collections.defaultdict(list)
    for piece in itertools.chain.from_iterable(pieces for _, pieces in ranks):
        by_place[piece.place].append(piece)
    state: dict[Any, Any] = {"step": steps.pop()}
    for (group, index), pieces in by_place.items():
        key, param = saved["param_groups"][group]["params"][index], groups[group]["params"][index]
        if param.numel():
            state[key] = _entry(key, param, pieces)
    return {"state": state, "param_groups": saved["param_groups"]}
