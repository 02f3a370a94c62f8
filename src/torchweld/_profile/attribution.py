"""Charges the time of a recording to modules, ops and phases."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchweld._core.versions import matmul_takes_tf32
from torchweld._profile.costs import Cost, torch_cost
from torchweld._profile.events import Call, kernel_name
from torchweld._profile.limits import TF32, Precision
from torchweld._profile.marks import MODULE, OUTPUTS, TRAFFIC, Marks, Place
from torchweld._profile.our_costs import our_cost

_NODE = "autograd::engine::evaluate_function: "
_OPTIMIZER = ("Optimizer.step#", "Optimizer.zero_grad#")


class Key(NamedTuple):
    place: Place
    op: str
    phase: str


@dataclasses.dataclass
class Tally:
    """Times are in nanoseconds. `known` has the time, bytes and FLOPs of each call whose cost is known."""

    calls: int = 0
    time: int = 0
    wait: int = 0
    known: list[tuple[int, int, dict[Precision, int]]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Totals:
    tallies: dict[Key, Tally]
    device: int | None  # The busiest GPU; None if none did any work, and the times are then the CPU's.
    span: int
    busy: int


@dataclasses.dataclass(eq=False)
class _Use:
    """One call of a row's op, with all that it called."""

    key: Key
    cost: Cost | None = None
    time: int = 0
    wait: int = 0
    flops: collections.Counter[Precision] = dataclasses.field(default_factory=collections.Counter)


class _Scope(NamedTuple):
    place: Place = Place()
    phase: str = "other"
    use: _Use | None = None


class _Scopes:
    """Follows the calls in order of time. A backward node takes the module of the call that made it."""

    def __init__(self, marks: Marks, our_optimizers: set[str]) -> None:
        self._marks, self._our_optimizers = marks, our_optimizers
        self._scopes: dict[Call | None, _Scope] = {None: _Scope()}
        self._makers: dict[tuple[int, int], Place] = {}
        self._last_node: dict[int, Place] = {}
        self._convolutions_take_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]

    def enter(self, call: Call) -> _Scope:
        place, phase, use = self._scopes.get(call.parent, _Scope())
        if MODULE in call.keywords:
            inner, use = self._marks.places[call.keywords[MODULE]], None
            place = place if inner.loose and place.path and phase != "optimizer" else inner
            # A module that runs in backward is being recomputed.
            phase = "backward" if phase == "backward" else "forward"
        elif call.name.startswith(_NODE):
            # Accumulating a gradient has no number, and follows the node that computed it.
            place = self._makers.get(call.node, Place()) if call.node else self._last_node.get(call.thread, Place())
            self._last_node[call.thread], phase, use = place, "backward", None
        elif call.name.startswith(_OPTIMIZER):
            kind = call.name.partition("#")[2].rpartition(".")[0]
            place, phase, use = Place(kind, kind, kind in self._our_optimizers), "optimizer", None
        elif not call.is_annotation:
            phase = "forward" if phase == "other" and call.node else phase
            use = self._use(call, Key(place, call.name, phase), use)
        if call.node and not call.runs_node:
            # Calls note the next number whether or not they take it, so the last to note it is the maker.
            self._makers[call.node] = place
        scope = self._scopes[call] = _Scope(place, phase, use)
        return scope

    def _cost(self, call: Call) -> Cost | None:
        if TRAFFIC in call.keywords:
            return Cost(self._marks.traffic[call.keywords[TRAFFIC]]())
        if not call.arguments:
            return None
        return our_cost(call) if OUTPUTS in call.keywords else torch_cost(call)

    def _use(self, call: Call, key: Key, outer: _Use | None) -> _Use:
        """The outermost op with a cost takes all that it calls. Failing that, the outermost operator does."""
        cost = self._cost(call)
        if outer is None or (outer.cost is None and (cost or not _is_operator(outer.key.op))):
            use = outer if outer and outer.key == key else _Use(key)
            use.cost = cost
        else:
            use = outer
            # Our ops hand products to torch. Torch's own have already counted those that they call.
            cost = cost if use.key.op.startswith("torchweld::") and not self._inside_product(call) else None
        if cost and cost.flops and cost.dtype:
            tf32 = self._convolutions_take_tf32 if "convolution" in call.name else matmul_takes_tf32()
            use.flops[TF32 if tf32 and cost.dtype == torch.float32 else cost.dtype] += cost.flops
        return use

    @staticmethod
    def _inside_product(call: Call) -> bool:
        cost = call.parent and torch_cost(call.parent)
        return bool(cost and cost.flops)


def _is_operator(name: str) -> bool:
    return name.count("::") == 1


def attribute(calls: Sequence[Call], marks: Marks, our_optimizers: set[str], since: int = 0) -> Totals:
    """Leaves out the calls that began before `since`."""
    scopes = _Scopes(marks, our_optimizers)
    counted = [(call, scope) for call in calls if (scope := scopes.enter(call)) and call.start >= since]
    on_gpu = any(call.work for call, _ in counted)
    uses, device, span, busy = _charge_gpu(counted) if on_gpu else _charge_cpu(counted)
    tallies: dict[Key, Tally] = collections.defaultdict(Tally)
    for use in uses:
        tally = tallies[use.key]
        tally.calls, tally.time, tally.wait = tally.calls + 1, tally.time + use.time, tally.wait + use.wait
        if use.cost and use.cost.bytes is not None:
            tally.known.append((use.time, use.cost.bytes, use.flops))
    return Totals(dict(tallies), device, span, busy)


def _charge_gpu(counted: Sequence[tuple[Call, _Scope]]) -> tuple[set[_Use], int | None, int, int]:
    """The GPU waited on the host if it ran dry before the host had launched what it ran next."""
    charged = [
        (work, scope.use or _Use(Key(scope.place, kernel_name(work.name), scope.phase)))
        for call, scope in counted
        for work in call.work
    ]
    charged.sort(key=lambda pair: pair[0].start)
    first, free, busy = dict[int, int](), dict[int, int](), collections.Counter[int]()
    for work, use in charged:
        first.setdefault(work.device, work.start)
        since = free.get(work.device, work.start)
        use.time += work.end - work.start
        use.wait += max(work.start - since, 0) if work.launched > since else 0
        busy[work.device] += max(work.end - max(work.start, since), 0)
        free[work.device] = max(work.end, since)
    device = max(busy, key=busy.__getitem__)
    return {use for _, use in charged}, device, free[device] - first[device], busy[device]


def _charge_cpu(counted: Sequence[tuple[Call, _Scope]]) -> tuple[set[_Use], int | None, int, int]:
    uses = {call: scope.use for call, scope in counted if scope.use}
    for call, _ in counted:
        if call in uses:
            uses[call].time += call.end - call.start
        if call.parent in uses and call.parent.thread == call.thread:
            uses[call.parent].time -= call.end - call.start
    span = max((call.end for call in uses), default=0) - min((call.start for call in uses), default=0)
    distinct = set(uses.values())
    return distinct, None, span, sum(use.time for use in distinct)
