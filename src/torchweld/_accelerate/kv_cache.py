"""Keeps the cache that transformers passes by default from giving each layer a graph of its own.

A layer calls `cache.update(key, value, self.layer_idx)`, and Dynamo would guard on the index. An empty cache only
stores the two and gives them back, so the layer gets a stand-in that notes the call, and the real cache is updated when
the graph has run.
"""

import functools
import sys
from typing import Any

from torch.nn import Module

from torchweld._accelerate.program import Unreadable

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _Flags:
    """Stands for `EncoderDecoderCache.is_updated`, in which this layer's flag is still off."""

    def __init__(self) -> None:
        self.changes: list[tuple[Any, Any]] = []

    def get(self, index: Any) -> bool:
        return False

    def __setitem__(self, index: Any, value: Any) -> None:
        self.changes.append((index, value))


def _length_of(key: Any) -> Any:
    return 0 if key is None else key.shape[-2]


@functools.cache
def _stand_in_class(kind: type) -> type:
    """Each note starts with the stand-in. Dynamo guards on a tuple's items up to the first that is no constant."""

    def update(self: Any, key: Any, value: Any, layer_idx: Any, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((self, (key, value, args, kwargs), layer_idx))
        self.key = key  # Keeping its length would make the graph return a size, which rules out packing and replay.
        return key, value

    def get_seq_length(self: Any, layer_idx: Any) -> int:
        self.calls.append((self, self.key, layer_idx))
        return _length_of(self.key)

    # It has no `layers`, so a layer that wants more of its cache is not read.
    members = {} if kind is _library().EncoderDecoderCache else {"update": update, "get_seq_length": get_seq_length}
    return type(kind.__name__, (kind,), members | {"__bool__": lambda self: self.is_truthy})


def _library() -> Any:
    return sys.modules.get("transformers.cache_utils")


def is_cache(value: Any) -> bool:
    return (library := _library()) is not None and isinstance(value, library.Cache)


def layer_indices(module: Module) -> set[int]:
    found = (vars(part).get(name) for part in module.modules() for name in ("layer_idx", "layer_id"))
    return {index for index in found if type(index) is int}


def _is_empty(cache: Any, index: int) -> bool:
    layers = getattr(cache, "layers", None)
    if layers is None or type(cache) is not _library().DynamicCache or getattr(cache, "offloading", False):
        return False
    if index >= len(layers):
        return getattr(cache.layer_class_to_replicate, "__name__", None) in _PLAIN_LAYERS
    return type(layers[index]).__name__ in _PLAIN_LAYERS and not layers[index].is_initialized


def stand_in_for(cache: Any, indices: set[int]) -> Any:
    kind: Any = type(cache)
    stand_in: Any = object.__new__(_stand_in_class(kind))
    if kind is _library().EncoderDecoderCache and not any(map(cache.is_updated.get, indices)):
        stand_in.self_attention_cache = stand_in_for(cache.self_attention_cache, indices)
        stand_in.cross_attention_cache = stand_in_for(cache.cross_attention_cache, indices)
        stand_in.is_updated = _Flags()
    elif indices and all(_is_empty(cache, index) for index in indices):
        stand_in.calls, stand_in.key = [], None
    else:
        raise Unreadable("it was given a cache that is not empty, or not a plain one (to train, set use_cache=False)")
    stand_in.is_truthy = bool(cache)
    return stand_in


def _repeat(cache: Any, index: int, noted: Any) -> None:
    """`noted` holds the arguments of an update, or the key whose length the layer was told."""
    if not (_is_empty(cache, index) if isinstance(noted, tuple) else cache.get_seq_length(index) == _length_of(noted)):
        raise RuntimeError(
            f"a layer used entry {index} of its cache, which was not empty. torchweld expects it to update only the "
            "entry at its own `layer_idx`, once. Pass use_cache=False, or call torchweld.decelerate on that layer."
        )
    if isinstance(noted, tuple):
        key, value, args, kwargs = noted
        cache.update(key, value, index, *args, **kwargs)


def commit(stand_in: Any, cache: Any) -> None:
    """Makes the noted calls on the real cache. The stand-in then becomes that cache, in case the layer kept it."""
    if "is_updated" in vars(stand_in):
        commit(stand_in.self_attention_cache, cache.self_attention_cache)
        commit(stand_in.cross_attention_cache, cache.cross_attention_cache)
        cache.is_updated.update(stand_in.is_updated.changes)
    else:
        for _, noted, index in stand_in.calls:
            _repeat(cache, index, noted)
    stand_in.__class__, stand_in.__dict__ = type(cache), vars(cache)
