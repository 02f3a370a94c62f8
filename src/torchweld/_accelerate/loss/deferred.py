"""The result of a torch function that has not been called yet. Dynamo can trace all of this file."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchweld._accelerate.loss.labels import LabelCount

if TYPE_CHECKING:
    from torchweld._accelerate.loss.logits import Logits


class Outcome:
    """What became of the logits in one call of a model.

    Attributes:
        reason: Why the logits were computed after all.
        is_over: The call has returned.
        before_backward: FSDP2's hooks on the logits. They gather weights, so they go on whatever takes their place.
    """

    def __init__(self, count: LabelCount | None) -> None:
        self.count = count
        self.fused = self.is_over = False
        self.reason: str | None = None
        self.changed_in_place = False
        self.before_backward: list[Callable[[Tensor], Any]] = []

    def give_up(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason

    def with_hooks(self, tensor: Tensor) -> Tensor:
        for hook in self.before_backward:
            if tensor.requires_grad:
                tensor.register_hook(hook)
        return tensor


class Deferred:
    """`function(*args, **kwargs)`, where some arguments are deferred too.

    Attributes:
        logits: The same values as a formula, if they are logits. If not, the function works on each row by itself.
        feeds: For a linear layer's input, whether that layer makes the "logits" or only "rows" on the way to them.
        copies_weights: Whether it holds copies of its weights. For such an input, whether the product must take some.
        value: The result, once it is computed.
    """

    def __init__(
        self,
        outcome: Outcome,
        function: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        logits: "Logits | None" = None,
    ) -> None:
        self.outcome, self.logits = outcome, logits
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.operands = (*args, *kwargs.values())
        self.value: Tensor | None = None
        self.feeds: str | None = None
        self.copies_weights = False
        self.autocast = autocast_state(device)
        self._function, self._keywords = function, tuple(kwargs)
        self._uses: list[Any] = []
        self._versions: list[tuple[Tensor, int]] = []
        traced = torch.compiler.is_compiling()
        for operand in self.operands:
            if isinstance(operand, Deferred):
                operand._uses.append(self if traced else weakref.ref(self))
            elif isinstance(operand, Tensor) and not traced and not operand.is_inference():
                self._versions.append((operand, operand._version))

    def run(self, operands: Sequence[Any]) -> Tensor:
        """Calls the function on other operands, under the autocast in which it was deferred."""
        positional = len(operands) - len(self._keywords)
        kwargs = {name: operands[positional + index] for index, name in enumerate(self._keywords)}
        with torch.autocast(self.device.type, *self.autocast):
            return self._function(*operands[:positional], **kwargs)

    def real(self, reason: str) -> Tensor:
        """Computes it, and with it all that was made from it: the caller may go on to change it in place."""
        if self.value is not None:
            return self.value
        self.check_unchanged()
        operands = [each.real(reason) if isinstance(each, Deferred) else each for each in self.operands]
        if self.value is None:  # An operand computes its uses.
            with torch.enable_grad():
                self.value = self.run(operands)
            if self.logits is not None:
                self.outcome.give_up(reason)
                self.outcome.with_hooks(self.value)
            for use in self._uses:
                made = use if isinstance(use, Deferred) else use()
                if made is not None:
                    made.real(reason)
        return self.value

    def check_unchanged(self) -> None:
        if self.value is not None or torch.compiler.is_compiling():
            return
        for tensor, version in self._versions:
            if tensor._version != version or (tensor.numel() and not tensor.untyped_storage().nbytes()):
                raise RuntimeError(
                    "fuse_loss=True put off computing these logits, and a weight behind them has since been changed "
                    "or freed. Use the logits before that, or turn fuse_loss off"
                )
        for operand in self.operands:
            if isinstance(operand, Deferred):
                operand.check_unchanged()

    def copy_weights(self) -> None:
        """Makes it safe to compute at any later time."""
        if self.value is not None:
            return
        if not self.copies_weights:
            self.check_unchanged()
            self.operands = tuple(each.clone() if isinstance(each, Tensor) else each for each in self.operands)
            self.copies_weights, self._versions = True, []
        for operand in self.operands:
            if isinstance(operand, Deferred):
                operand.copy_weights()

    def at(self, rows: Tensor | None, done: dict[int, Tensor]) -> Tensor:
        """Computes these rows alone, or all of them, as a matrix. Not for logits."""
        if self.value is not None:
            matrix = self.value.reshape(-1, self.shape[-1])
            return matrix if rows is None else matrix.index_select(0, rows)
        if id(self) not in done:
            done[id(self)] = self.run([x.at(rows, done) if isinstance(x, Deferred) else x for x in self.operands])
        return done[id(self)]


def autocast_state(device: torch.device) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def alias(outcome: Outcome, source: Tensor | Deferred) -> Deferred:
    deferred = Deferred(outcome, _itself, (source,), {}, source.shape, source.dtype, source.device)
    deferred.value = source.value if isinstance(source, Deferred) else source
    return deferred
