"""Lays a whole state out as Apex's sharded optimizers saved it before format 2."""

import io

import torch
import torch.nn.functional as F
from support import DEVICE

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam

NAMES = ("param", "exp_avg", "exp_avg_sq")


def whole(shapes):
    state = {key: {name: torch.rand(shape) + 0.1 for name in NAMES} for key, shape in enumerate(shapes)}
    return {"step": 5, **state}


def _in_memory(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def model(state, dtype):
    return [torch.nn.Parameter(_in_memory(state[key]["param"].to(DEVICE, dtype))) for key in range(len(state) - 1)]


def flat(state, order, rank, ranks, chunks):
    """Every parameter but the first is padded to a multiple of 64."""
    saved = {"step": torch.tensor([state["step"]], dtype=torch.int32)}
    for name, key in zip(NAMES, ("fp32_p", "fp32_m", "fp32_v"), strict=True):
        values = torch.zeros(0)
        for index in order:
            tensor = state[index][name]
            values = torch.cat([values, (tensor.movedim(1, -1) if tensor.dim() == 4 else tensor).flatten()])
            values = F.pad(values, (0, 0 if index == order[0] else -len(values) % 64))
        values = F.pad(values, (0, -len(values) % (256 * chunks * ranks)))
        saved[key] = torch.cat([chunk.chunk(ranks)[rank] for chunk in values.chunk(chunks)])
    return saved


def _record(kind, **fields):
    record = kind()
    vars(record).update(fields)
    return record


def buckets(state, rank, ranks, remainders, shard=32):
    """One rank's state. The last parameter comes first, and each starts at a multiple of 32."""
    size, keys = shard * ranks, range(len(state) - 1)
    starts, values = {}, dict.fromkeys(NAMES, torch.zeros(0))
    for key in reversed(keys):
        starts[key], gap = len(values["param"]), -state[key]["param"].numel() % 32
        values = {name: torch.cat([values[name], F.pad(state[key][name].flatten(), (0, gap))]) for name in NAMES}
    made = []
    for first in range(0, len(values["param"]), size):
        low, fragments = first + rank * shard, []
        for key, start in starts.items():
            stop = start + state[key]["param"].numel()
            if start < first + size and stop > first:
                a, b = max(start, low), min(stop, low + shard)
                ranges = {"shard_range": (a - low, b - low), "shard_param_range": (a - start, b - start)}
                fields = {"param_group_id": 0, "param_id": key, "in_local_shard": a < b}
                fields |= ranges if a < b else dict.fromkeys(ranges)
                fragments.append(_record(DistributedFusedAdam.ParameterFragment, **fields))
        p, m, v = (F.pad(values[name], (0, size))[low : low + shard].clone() for name in NAMES)
        shards = {"params_shard": p, "param_remainders_shard": None, "exp_avg_shard": m, "exp_avg_sq_shard": v}
        if remainders:
            shards |= {"params_shard": None, "param_remainders_shard": p.view(torch.int32).short()}
        made.append(_record(DistributedFusedAdam.StateBucket, fragments=fragments, dtype=torch.float32, **shards))
    return {"state": {"buckets": made, "step": state["step"]}, "param_groups": [{"params": list(keys)}], "format": 1}


def gathered(states):
    files = [io.BytesIO() for _ in states]
    for state, file in zip(states, files, strict=True):
        torch.save(state, file)
    return {"gathered_states": [torch.frombuffer(file.getbuffer(), dtype=torch.uint8) for file in files], "format": 1}
