"""The tensor that the model's code holds in place of a deferred value.

It is a tensor with a true place in the autograd graph, so code that gets past `__torch_function__`, as a custom
`autograd.Function` does, still gets the right values and gives the right gradients.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchweld._accelerate.loss.deferred import Deferred
from torchweld._accelerate.loss.rules import follow, needs_logits

# Asking for these computes nothing.
_METADATA = {
    "shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "get_device", "layout", "requires_grad",
    "is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "_base", "_version",
    "__hash__",
}  # fmt: skip
without_dynamo: Callable[[Any], Any] = torch._disable_dynamo


def saved_tensor_hooks() -> Any:
    """A checkpoint sets these, and needs its forward and its recomputation to save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


class StandIn(Tensor):
    deferred: Deferred
    maker: "StandIns"
    version: int

    @classmethod
    @without_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name == "register_hook" and _is_fsdp_hook(args[1]) and args[0].deferred.value is None:
            args[0].deferred.outcome.before_backward.append(args[1])
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(first := args[0], StandIn) and first.maker.saving == saved_tensor_hooks():
            result = follow(name, function, [_deferred(x) for x in args], {k: _deferred(x) for k, x in kwargs.items()})
            if result is not None:
                return first.maker(result, (*args, *kwargs.values())) if isinstance(result, Deferred) else result
        return _on_real_values(name, function, args, kwargs)

    @classmethod
    @without_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.overrides.enable_reentrant_dispatch():  # Later uses of the values need their history.
            reason = needs_logits(operator.__name__)
            args, kwargs = tree_map_only(StandIn, lambda each: each.computed(reason).detach(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def computed(self, reason: str) -> Tensor:
        with contextlib.ExitStack() as stack:
            if self.deferred.value is None:
                stack.enter_context(torch.inference_mode(False))
                if self.maker.saving != saved_tensor_hooks():
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            return self.deferred.real(reason)

    def current(self, reason: str) -> Tensor:
        """The real tensor, with the history that a custom Function left by changing the stand-in in place."""
        value = self.computed(reason)
        with torch._C.DisableTorchFunctionSubclass():
            if self._version != self.version and torch.is_grad_enabled():
                self.version = self._version
                value = self.deferred.value = self.clone()
        return value


class StandIns:
    """Makes the stand-ins of one call of a model."""

    def __init__(self) -> None:
        self.saving = saved_tensor_hooks()
        self._made: list[weakref.ref[StandIn]] = []

    def __call__(self, deferred: Deferred, operands: Sequence[Any]) -> StandIn:
        """`operands` are the deferred function's, as its caller holds them."""
        stand_in = _Link.apply(deferred, *operands)
        stand_in.deferred, stand_in.maker, stand_in.version = deferred, self, 0
        self._made.append(weakref.ref(stand_in))
        return stand_in

    @without_dynamo
    def protect_those_kept(self) -> None:
        """What outlives the call may be read after a step. It is not computed now, since only garbage may hold it."""
        for reference in self._made:
            if (stand_in := reference()) is not None:
                stand_in.deferred.copy_weights()


class _Link(torch.autograd.Function):
    """The deferred function's place in the graph. Gradients come this way only from code that got past the rules."""

    @staticmethod
    def forward(ctx: Any, deferred: Deferred, *operands: Any) -> Tensor:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        return Tensor._make_wrapper_subclass(StandIn, deferred.shape, dtype=deferred.dtype, device=deferred.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        deferred, needs = ctx.deferred, ctx.needs_input_grad[1:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if deferred.outcome.changed_in_place:
            raise RuntimeError(
                "fuse_loss=True cannot follow logits that are changed in place and also given to a custom "
                "autograd.Function. Give the Function `logits.view_as(logits)`, or turn fuse_loss off"
            )
        operands = [x.real(needs_logits("backward")) if isinstance(x, Deferred) else x for x in deferred.operands]
        operands = [x.detach().requires_grad_() if need else x for x, need in zip(operands, needs, strict=True)]
        with torch.enable_grad():
            result = deferred.run(operands)
        wanted = [x for x, need in zip(operands, needs, strict=True) if need]
        grads = iter(torch.autograd.grad(result, wanted, grad, allow_unused=True))
        return None, *(next(grads) if need else None for need in needs)


def _deferred(value: Any) -> Any:
    return value.deferred if isinstance(value, StandIn) else value


def _is_fsdp_hook(hook: Any) -> bool:
    """It does not read the gradient that it is given."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")


def _on_real_values(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stand_ins = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StandIn)]
    first = stand_ins[0].deferred
    if name in ("register_hook", "retain_grad") and first.logits is not None and first.outcome.fused:
        raise RuntimeError(
            f"`{name}` came after the loss, which fuse_loss=True took without the logits, so their gradient would "
            "lack it. Call it before the loss, as in a forward hook on the output layer, or turn fuse_loss off"
        )
    reason = needs_logits(name)
    values = [each.current(reason) for each in stand_ins]
    versions = [value._version for value in values]
    args, kwargs = tree_map_only(StandIn, lambda each: each.deferred.value, (args, kwargs))
    result = function(*args, **kwargs)
    for stand_in, value, version in zip(stand_ins, values, versions, strict=True):
        if value._version != version and torch.is_grad_enabled():
            stand_in.deferred.outcome.changed_in_place = True
        elif value._version != version and result is value:
            return stand_in  # A custom Function must return the very tensor that it marks as dirty.
    return result
