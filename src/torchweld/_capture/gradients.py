"""Gives each replay the gradients that the step starts with, and leaves `.grad` as the step would.

Graphs share a memory pool, so a tensor that one graph leaves behind may be another's scratch space. A gradient that
outlives a step therefore lies in its parameter's buffer, which all graphs share. A buffer is either ordinary memory or
a result of the pool's first graph, which the later ones cannot overlap.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_GRAD = operator.attrgetter("grad")
Buffers = dict[Tensor, Tensor]


def which_exist(params: Sequence[Tensor]) -> list[bool]:
    return list(map(operator.is_not, map(_GRAD, params), itertools.repeat(None)))


def _fits(buffer: Tensor | None, grad: Tensor) -> bool:
    if buffer is None or grad.layout != torch.strided or buffer.layout != torch.strided:
        return False
    return (buffer.shape, buffer.dtype, buffer.device) == (grad.shape, grad.dtype, grad.device)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        with torch.no_grad():
            torch._foreach_copy_([buffer for buffer, _ in pairs], [grad for _, grad in pairs])


class Gradients:
    """Make it just before a capture, and call `finish_capture` as the capture's last act."""

    def __init__(self, params: list[Tensor], buffers: Buffers, held_by_user: Iterable[Tensor]) -> None:
        self._params, self._exist = params, which_exist(params)
        self._named = set(map(id, held_by_user))
        moves = [(param, buffers[param]) for param in params if self._can_move(param.grad, buffers.get(param))]
        self._move(moves)
        self._incoming: list[tuple[Tensor, Tensor]] = [(p, p.grad) for p in params if p.grad is not None]
        self._outgoing: list[tuple[Tensor, Tensor | None]] = []
        self._unbuffered: list[tuple[Tensor, Tensor]] = []

    def _is_free(self, grad: Tensor) -> bool:
        """A view, or a tensor that the step knows by another name, must stay where the user put it."""
        return grad._base is None and id(grad) not in self._named

    def _can_move(self, grad: Tensor | None, buffer: Tensor | None) -> bool:
        return grad is not None and grad is not buffer and self._is_free(grad) and _fits(buffer, grad)

    @staticmethod
    def _move(moves: list[tuple[Tensor, Tensor]]) -> None:
        _copy([(buffer, _GRAD(param)) for param, buffer in moves])
        for param, buffer in moves:
            param.grad = buffer

    def finish_capture(self, buffers: Buffers, is_first: bool, is_used: Callable[[Tensor], bool]) -> None:
        incoming, copies = dict(self._incoming), []
        self._incoming = [(param, grad) for param, grad in self._incoming if is_used(grad)]
        # The first graph makes the buffers that it lacks in the pool, so it need not keep the old gradients.
        kept = self._incoming if is_first else incoming.items()
        buffers.update((param, grad) for param, grad in kept if self._is_free(grad))
        for param in self._params:
            if (grad := param.grad) is incoming.get(param):
                continue
            if grad is None or is_used(grad):  # The step chose memory that was there before it.
                self._outgoing.append((param, grad))
            elif self._can_move(grad, buffers.get(param)):
                copies.append((buffers[param], grad))
                self._outgoing.append((param, buffers[param]))
            elif is_first:
                buffers[param] = grad
                self._outgoing.append((param, grad))
            else:
                self._unbuffered.append((param, grad))
        _copy(copies)

    def tensors(self) -> list[Tensor]:
        return [grad for _, grad in (*self._incoming, *self._outgoing) if grad is not None]

    def fit(self) -> bool:
        """Whether the same gradients exist as at the capture, in a form that `before_replay` can use."""
        if which_exist(self._params) != self._exist:
            return False
        return all(self._is_free(grad) and self._can_move(param.grad, grad) for param, grad in self._displaced())

    def _displaced(self) -> list[tuple[Tensor, Tensor]]:
        return [(param, grad) for param, grad in self._incoming if param.grad is not grad]

    def before_replay(self) -> None:
        self._move(self._displaced())

    def after_replay(self) -> None:
        for param, grad in self._outgoing:
            param.grad = grad
        for param, grad in self._unbuffered:
            param.grad = grad.clone()
