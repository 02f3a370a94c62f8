"""Reads what torch's profiler recorded into plain records. Times are in nanoseconds."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType, _TensorMetadata
from torch.autograd import DeviceType

_DRIVER_CALL = re.compile(r"(cu|cuda|hip)[A-Z]")


class Operand(NamedTuple):
    """A tensor that an op was given."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stored: int  # Its elements, less those that a stride of 0 repeats.
    identity: int | None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.stored * self.dtype.itemsize


class DeviceWork(NamedTuple):
    """A kernel, a copy or a fill."""

    name: str
    start: int
    end: int
    device: int
    launched: int  # When the host's call returned.


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """A range on the host."""

    name: str
    start: int
    end: int
    parent: "Call | None" = None
    arguments: list[Any] = dataclasses.field(default_factory=list)
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The thread and the number of the autograd node that this call runs, or would make.
    node: tuple[int, int] | None = None
    runs_node: bool = False
    is_annotation: bool = False
    thread: int = 0
    work: list[DeviceWork] = dataclasses.field(default_factory=list)


def _argument(value: Any, constant: Any = None) -> Any:
    if isinstance(value, list):
        return [_argument(item) for item in value]
    if not isinstance(value, _TensorMetadata):
        return constant
    if value.layout != torch.strided:
        return None
    shape = tuple(value.sizes)
    stored = math.prod(size if stride else min(size, 1) for size, stride in zip(shape, value.strides, strict=False))
    return Operand(shape, value.dtype, stored, value.impl_ptr)


def read_calls(results: Any) -> list[Call]:
    """Every call in order of time, with the device's work under the innermost call that launched it."""
    on_host, on_device, launches = {}, [], {}
    for event in results.events():
        name = event.name()
        if event.device_type() != DeviceType.CPU:
            on_device += [] if event.is_user_annotation() else [event]
            continue
        on_host[event.correlation_id(), name] = event
        if _DRIVER_CALL.match(name):
            launches[event.correlation_id()] = event.end_ns(), event.linked_correlation_id()

    # Only the tree has strides and lists of tensors, and only the flat events have the rest.
    calls: dict[int, Call] = {}
    pending: list[tuple[Any, Call | None]] = [(node, None) for node in results.experimental_event_tree()]
    while pending:
        node, parent = pending.pop()
        if node.tag == _EventType.TorchOp:
            event = on_host.get((node.correlation_id, node.name))
            if event is None:  # It was still open when the recording ended, as the last optimizer step is.
                parent = Call(node.name, node.start_time_ns, node.start_time_ns, parent, is_annotation=True)
            else:
                parent = _call(event, node.extra_fields.inputs, parent)
            calls[node.correlation_id] = parent
        pending += [(child, parent) for child in node.children]

    # After a graph launch on autograd's thread, torch leaves the rest of that thread out of the tree.
    lost = [event for event in on_host.values() if event.correlation_id() not in calls and _is_op(event)]
    calls |= _nested(lost)

    strays = []
    for event in on_device:
        start = event.start_ns()
        launched, launcher = launches.get(event.correlation_id(), (0, 0))
        work = DeviceWork(event.name(), start, event.end_ns(), event.device_index(), launched)
        # The driver's records come in no fixed order, and one that comes early is left with no link of its own.
        if call := calls.get(event.linked_correlation_id() or launcher):
            call.work.append(work)
        else:
            strays.append(Call(kernel_name(work.name), launched or start, launched or start, work=[work]))
    return sorted([*(calls[key] for key in sorted(calls)), *strays], key=lambda call: call.start)


def _is_op(event: Any) -> bool:
    """The driver's events, and the profiler's own, count in another series."""
    return event.correlation_id() > 0 and not event.linked_correlation_id() and not _DRIVER_CALL.match(event.name())


def _nested(events: list[Any]) -> dict[int, Call]:
    """Calls with no arguments, each inside the one that was open on its thread."""
    calls: dict[int, Call] = {}
    innermost: dict[int, Call | None] = {}
    for event in sorted(events, key=lambda event: (event.start_ns(), event.correlation_id())):
        parent = innermost.get(event.start_thread_id())
        while parent is not None and parent.end <= event.start_ns():
            parent = parent.parent
        innermost[event.start_thread_id()] = calls[event.correlation_id()] = _call(event, [], parent)
    return calls


def _call(event: Any, inputs: list[Any], parent: Call | None) -> Call:
    number, maker, constants = event.sequence_nr(), event.fwd_thread_id(), event.concrete_inputs()
    constants = constants if len(constants) == len(inputs) else [None] * len(inputs)
    return Call(
        event.name(), event.start_ns(), max(event.end_ns(), event.start_ns()), parent,
        [_argument(value, constant) for value, constant in zip(inputs, constants, strict=True)], event.kwinputs(),
        (maker or event.start_thread_id(), number) if number >= 0 else None, maker > 0,
        event.is_user_annotation(), event.start_thread_id(),
    )  # fmt: skip


def kernel_name(signature: str) -> str:
    name = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].strip() or signature
