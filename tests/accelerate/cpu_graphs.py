"""A stand-in for CUDA graphs, with which the CPU runs all the bookkeeping of `graphs=True`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchweld._accelerate.replay.cuda import Recorder
from torchweld._ops.attention.ranged import portable


def _written(func, args):
    if func is torch.ops.aten.native_batch_norm.default:  # Its schema hides that it updates the running statistics.
        return list(filter(torch.is_tensor, args[3:5]))
    return [
        arg for arg, about in zip(args, func._schema.arguments, strict=False) if about.is_write and torch.is_tensor(arg)
    ]


class _RecordedOps(TorchDispatchMode):
    """Like a graph, it repeats the same ops on the same memory. Like a capture, recording leaves no trace."""

    _torchweld_passive = True

    def __init__(self, function):
        super().__init__()
        self.ops, self.overwritten, state = [], [], torch.get_rng_state()
        try:
            with self:
                function()
        finally:
            torch.set_rng_state(state)
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.overwritten += [(tensor.data, tensor.data.clone()) for tensor in _written(func, args)]
        result = func(*args, **kwargs or {})
        if "empty" in func._opname:
            result.zero_()
        elif not func.is_view and func.namespace != "profiler":
            self.ops.append((func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, recorded in self.ops:
                for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _ranged_attention(query, key, value, ranges, scale, dropout_p, softcap):
    """The reference's shapes depend on the ranges, so it cannot be replayed."""
    return portable.ranged_attention(query, key, value, ranges, scale, dropout_p, softcap)


def install(monkeypatch):
    monkeypatch.setattr("torchweld._accelerate.packing.attention.ranged_attention", _ranged_attention)
    members = {
        "__init__": lambda self, device: None,
        "obstacle": staticmethod(lambda tensor: None),
        "current_stream": staticmethod(lambda tensor: 0),
        "generator": staticmethod(lambda device: torch.default_generator),
        "room": lambda self: 2**40,
        "warm_up": lambda self, function: function(),
        "release_cache": lambda self: None,
        "capture": lambda self, function, is_backward: _RecordedOps(function).replay,
        "borrow": lambda self, tensor: tensor.data,
    }
    for name, member in members.items():
        monkeypatch.setattr(Recorder, name, member)
