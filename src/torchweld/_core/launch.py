"""The one seam through which every kernel is launched, and the integer helpers of launchers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.backend import interpreting
from torchweld._core.cards import card_of
from torchweld._core.versions import build_launcher_meanwhile, direct_launch

# On AMD cards Triton also specializes on the size of each tensor's storage, which `_describe` does not track.
_REUSE_COMPILED = torch.version.hip is None

# Launch options under which `tl.device_assert` fires, without the integer overflow checks of Triton's debug mode.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}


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
        elif kind is Tensor or issubclass(kind, Tensor):
            address = values[position] = argument.data_ptr()
            key.append((argument.dtype,) if address & 15 else argument.dtype)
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

    def __call__(self, programs: int, *arguments: Any, **constants: Any) -> None:
        if programs == 0:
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
            build_launcher_meanwhile(self.jit, device)
            # The kernels count on fused multiply-adds, which Triton 3.10 stops making by default.
            compiled = self.jit[(programs,)](*arguments, **constants, enable_fp_fusion=True)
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


def disguise(*counts: int) -> tuple[int, ...]:
    """Counts as odd numbers above 1, for `reveal`. In a tuple, Triton compiles anew for 1 and multiples of 16."""
    return tuple([2 * count + 3 for count in counts])
