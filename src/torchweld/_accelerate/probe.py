"""Runs copies of modules on small inputs. The model's tensors, hooks and random state are never touched."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.swap import Fusion, Unfit, own_class
from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import forcing_reference

_TOLERANCE = 1e-4
_BOOKKEEPING = vars(Module()).keys() - {"training"}


@contextlib.contextmanager
def probing() -> Iterator[None]:
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        forcing_reference(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _random_like(param: Tensor) -> Tensor:
    """Trained weights could hide a difference, as a bias of zeros would. A large matrix repeats one short vector."""
    if param.dim() < 2:
        return torch.rand(param.shape, dtype=torch.float32) + 0.5
    values = torch.randn(sum(param.shape), dtype=torch.float32) * param.shape[-1] ** -0.5
    return values.as_strided(param.shape, [1] * param.dim())


def shallow_copy(module: Module) -> Any:
    """A module of the class before any swap, with no hooks, and its own lists and dicts."""
    twin = object.__new__(own_class(module))
    for name, value in vars(module).items():
        if isinstance(value, dict) and name.startswith(("_forward_", "_backward_")):
            value = collections.OrderedDict()
        elif type(value) in (list, dict, collections.OrderedDict):
            value = value.copy()
        if name not in ("forward", "_torchweld_fusion", "_compiled_call_impl"):
            vars(twin)[name] = value
    return twin


def replica(module: Module, training: bool = True, own_weights: bool = False) -> Any:
    """A copy with no dropout, and unless `own_weights` with random fp32 weights on the CPU."""
    twin = shallow_copy(module)
    twin.training = training
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else replica(child, training, own_weights)
    if isinstance(twin, torch.nn.Dropout):
        twin.p = 0.0
    if isinstance(twin, torch.nn.MultiheadAttention):
        twin.dropout = 0.0
    if own_weights:
        return twin
    for name, param in module._parameters.items():
        if param is not None and param.is_floating_point():
            twin._parameters[name] = _random_like(param)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            twin._buffers[name] = (
                torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer.to("cpu", copy=True)
            )
    return twin


def fingerprint(module: Module) -> Any:
    """Equal for modules whose replicas are equal, so that a stack of like layers needs one check."""
    # Anything else, such as an activation function or a configuration, must be the very same object.
    settings = tuple(
        (name, value if isinstance(value, int | float | str | tuple) else id(value))
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING
    )
    shapes = tuple((name, None if param is None else param.shape) for name, param in module._parameters.items())
    children = tuple((name, fingerprint(child)) for name, child in module.named_children())
    return own_class(module), repr(settings), shapes, children


def agree(ours: Tensor, theirs: Tensor, tolerance: float = _TOLERANCE) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(torch.dist(ours.double(), theirs.double()) <= tolerance * theirs.double().norm())


def _with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [input.clone().requires_grad_() for input in inputs]
    result = function(*(leaf.clone() for leaf in leaves))
    outputs = [out for out in (result if isinstance(result, tuple) else [result]) if out is not None]
    upstream = [torch.arange(out.numel()).view(out.shape).sin().to(out.dtype) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def compare_functions(ours: Callable[..., Any], theirs: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
    """Raises `Unfit` unless the outputs and the inputs' gradients agree."""
    try:
        expected = _with_gradients(theirs, inputs)
    except Exception as error:  # The model's own code may raise anything on an input that it does not expect.
        raise Unfit(f"it could not be run on a small input ({type(error).__name__}: {error})") from None
    actual = _with_gradients(ours, inputs)
    if len(actual) != len(expected) or not all(map(agree, actual, expected)):
        raise Unfit("its results differ from the fused form's")


def compare(module: Module, fusion: Fusion, *inputs: Tensor, training: bool = True) -> None:
    twin = replica(module, training)
    forward = type(twin).forward
    compare_functions(lambda *args: fusion.run(twin, forward, args, {}), twin, inputs)


def activation_of(module: Module) -> str | None:
    """Which of our activations a module computes, going by its results."""
    if module._parameters or module._buffers or module._modules or isinstance(module, torch.nn.Dropout):
        return None
    points = torch.cat([torch.linspace(-8, 8, 116), torch.tensor([-1e4, -30, 30, 1e4])]).double().view(2, 3, 20)
    try:
        results = [replica(module, training)(points.clone()) for training in (True, False)]
        for name, function in ACTIVATIONS.items():
            if name != "identity" and all(torch.allclose(out, function(points), 1e-6, 1e-6) for out in results):
                return name
    except Exception:  # Whatever it is, it is not an activation.
        return None
    return None
