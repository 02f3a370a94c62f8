"""O1: torch's autocast, left on from `initialize` so that it covers the loss too."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch


class AmpHandle:
    """With no device types it does nothing. Autocast's state is the calling thread's."""

    def __init__(self, devices: Collection[str] = ()) -> None:
        self._before = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in devices}
        self._cached_before = torch.is_autocast_cache_enabled()
        self._patched: list[tuple[Any, str, Any]] = []
        for kind in devices:
            torch.set_autocast_dtype(kind, torch.float16)
            torch.set_autocast_enabled(kind, True)
            # Torch empties its cache of cast weights on leaving autocast, so here they would outlive the next step.
            torch.set_autocast_cache_enabled(False)

    def is_active(self) -> bool:
        """It follows autocast's state, which activation checkpointing restores when it runs forward again."""
        return any(torch.is_autocast_enabled(kind) for kind in self._before)

    @contextlib.contextmanager
    def _disable_casts(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in self._before:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def _patch(self, module: Any, name: str, function: Any) -> None:
        self._patched.append((module, name, getattr(module, name)))
        setattr(module, name, function)

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    def _deactivate(self) -> None:
        while self._patched:
            setattr(*self._patched.pop())
        for kind, (enabled, dtype) in self._before.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_cache_enabled(self._cached_before)
        self._before = {}
