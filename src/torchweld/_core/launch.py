"""The one seam through which every kernel is launched, and the integer helpers of launchers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from torchweld._core import builds
from torchweld._core.backend import interpreting
from torchweld._core.cards import card_of
from torchweld._core.versions import direct_launch, watch_builds

# On AMD cards Triton also specializes on the size of each tensor's storage, which `_describe` does not track.
_REUSE_COMPILED = torch.version.hip is None

# The kernels count on fused multiply-adds, which Triton 3.10 stops making by default. They also let integers wrap, in
# hashes and in lanes that are masked off, which TRITON_DEBUG=1 would report as overflow.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_DEFAULT_STAGES = 3  # Triton's, for a loop with a matrix product.

# The launch option under which `tl.device_assert` fires.
WITH_ASSERTS = {"debug": True}


class _Pointer:
    """All that Triton reads of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self._address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self._address


def _as_pointers(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_as_pointers, argument))
    return _Pointer(argument) if isinstance(argument, Tensor) else argument


def _describe(arguments: Sequence[Any], positions: Sequence[int], key: list[Any]) -> list[Any]:
    """Appends to `key` all that Triton specializes on, and returns the arguments with tensors as addresses."""
    values = list(arguments)
    for position in positions:
        argument = values[position]
        if argument is None:
            key.append(None)
        elif (kind := type(argument)) is int:
            key.append(1 if argument == 1 else (argument & 15 == 0, argument.bit_length() < 32))
        elif kind is tuple:
            key.append(-len(argument))
            values[position] = tuple(_describe(argument, range(len(argument)), key))
        elif kind is Tensor or issubclass(kind, (Tensor, _Pointer)):
            address = values[position] = argument.data_ptr()
            key.append((argument.dtype,) if address & 15 else argument.dtype)
        elif kind is TensorDescriptor:
            key.append((argument.base.dtype, *argument.block_shape))
        else:
            key.append(kind)
    return values


class Kernel:
    """Decorates a Triton kernel; call it as `kernel(programs, *arguments, **constants)`.

    It runs on the device of its first argument and on that device's current stream. The grid has one axis, because
    the others end at 65,535. An argument annotated `tl.int64` is a count that changes between calls, so Triton is told
    not to specialize on it. Constants come last and are passed by keyword, like `num_warps`.

    A profile shows the function's name, which is `<op>_<direction>[_<stage>]_kernel`. A kernel that serves several ops
    or both directions is decorated with `Kernel.named`.
    """

    def __init__(self, function: Callable[..., None], name_variant: Callable[..., str] | None = None) -> None:
        parameters = inspect.signature(function).parameters
        counts = [name for name, parameter in parameters.items() if parameter.annotation is tl.int64]
        self.name = f"{function.__module__}.{function.__name__}"
        self._name_variant = name_variant or (lambda: function.__name__)
        self.jit = triton.jit(
            function, do_not_specialize=counts, repr=lambda build: self.profile_name(build.signature | build.constants)
        )
        self._constant_slots = [None for parameter in parameters.values() if parameter.annotation is tl.constexpr]
        self._specialized = [index for index, entry in enumerate(parameters.values()) if entry.annotation is tl.tensor]
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._started: dict[tuple[Any, ...], builds.Build] = {}

    @classmethod
    def named(cls, name_variant: Callable[..., str]) -> Callable[[Callable[..., None]], "Kernel"]:
        """Decorates a kernel whose variants have names of their own in a profile, at no cost to a launch.

        `name_variant` takes any of the kernel's parameters, by name, and returns the whole name. It may read constants,
        and whether another argument is None: `lambda CENTER, residual: ...`.
        """
        return lambda function: cls(function, name_variant)

    def profile_name(self, arguments: Mapping[str, Any]) -> str:
        """The name of the variant that these arguments select."""
        return self._name_variant(*(arguments[name] for name in inspect.signature(self._name_variant).parameters))

    def build(self, arguments: Sequence[Any], constants: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Compiles the variant so that it fits the card's shared memory. Returns it, and the constants that it took.

        Only the compiler knows what a variant needs, which depends on every dtype and on Triton's version. Most of it
        holds prefetched tiles, so a variant that needs too much is built again with fewer `STAGES` or `num_stages`.
        That changes neither the grid nor the result.
        """
        card, fitted = card_of(arguments[0].device), {**constants, **_OPTIONS}
        depth = "STAGES" if "STAGES" in constants else "num_stages"
        while True:
            compiled = self.jit.warmup(*arguments, grid=(1,), **fitted)
            if compiled.metadata.shared <= card.shared_memory:
                return compiled, fitted
            fitted[depth] = fitted.get(depth, _DEFAULT_STAGES) - 1
            if fitted[depth] == 0:
                raise RuntimeError(
                    f"torchweld's {compiled.name} needs {compiled.metadata.shared:,} bytes of shared memory for "
                    f"{dict(constants)}, and the {card.name} has {card.shared_memory:,}. "
                    "Set TORCHWELD_BACKEND=torch to run torch's ops instead."
                )

    def _start_build(self, device: int, arguments: Sequence[Any], constants: Mapping[str, Any]) -> builds.Build:
        """Leaves the variant in Triton's cache. Any error shows again in `build`."""
        description, arguments = [device, *constants, *constants.values()], _as_pointers(tuple(arguments))
        _describe(arguments, self._specialized, description)

        def build() -> None:
            with torch.cuda.device(device):
                watch_builds(self.jit, device, builds.note_parsed)
                self.jit.warmup(*arguments, grid=(1,), **{**constants, **_OPTIONS})

        if (key := tuple(description)) not in self._started:
            self._started[key] = builds.start(build)
        return self._started[key]

    def __call__(self, programs: int, *arguments: Any, **constants: Any) -> None:
        if programs == 0:
            return
        if builds.STATE.is_rehearsing:
            self._start_build(arguments[0].get_device(), arguments, constants)
            return
        if interpreting():
            self.jit[(programs,)](*arguments, **constants)
            return
        device = arguments[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, *arguments, **constants)
            return
        description = [device, *constants, *constants.values()]
        values = _describe(arguments, self._specialized, description)
        key = tuple(description)
        known = self._compiled.get(key)
        if known is None:
            if _REUSE_COMPILED:
                builds.wait_for(self._start_build(device, arguments, constants))
            compiled, fitted = self.build(arguments, constants)
            self.jit[(programs,)](*arguments, **fitted)
            if _REUSE_COMPILED:
                self._compiled[key] = direct_launch(compiled)
            return
        # Calling the compiled kernel directly halves the host time of a launch.
        launch, head = known
        launch(programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), *head, *values, *self._constant_slots)


def register_limit(registers: int) -> dict[str, int]:
    """The launch option that caps each thread's registers. Only NVIDIA's compiler has one."""
    return {"maxnreg": registers} if torch.version.hip is None else {}


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def multiprocessors(device: torch.device) -> int:
    return card_of(device).multiprocessors


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def as_rows(tensor: Tensor | None, width: int) -> tuple[Tensor | None, int | None]:
    """The tensor as rows of adjacent elements, copied only if it has none, and the row stride (None if `width`)."""
    if tensor is None or tensor.is_contiguous():
        return tensor, None
    rows = tensor.reshape(-1, width)
    if rows.stride(1) != 1 or rows.is_contiguous():
        return rows.contiguous(), None
    return rows, rows.stride(0)


def encode_counts(*counts: int) -> tuple[int, ...]:
    """Counts as odd numbers above 1, for `decode_counts`.

    Inside a tuple, Triton specializes on 1 and on multiples of 16, so plain counts would compile anew for some sizes.
    """
    return tuple([2 * count + 3 for count in counts])
