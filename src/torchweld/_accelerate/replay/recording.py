"""The forward and backward graphs of one layer at one shape."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchweld._accelerate.packing.tokens import Tokens
from torchweld._accelerate.replay import Uncapturable
from torchweld._accelerate.replay.cuda import Recorder
from torchweld._accelerate.replay.job import Job, copies_of, load_gradient


@dataclasses.dataclass
class Shared:
    """What the recordings of one tape have in common while it is being recorded.

    Attributes:
        kept: All that must outlast later layers' forwards. Holding it keeps the pool from giving it to them.
        arguments: The graph's copy of each tensor that the layers were given, such as a mask, by its id.
        gradients: Where the gradients of the results are put, by their layout.
        result: The last layer's first result, which the next layer's graph may read where it lies.
    """

    kept: list[Tensor] = dataclasses.field(default_factory=list)
    arguments: dict[int, tuple[Tensor, int, Tensor]] = dataclasses.field(default_factory=dict)
    gradients: dict[Any, Tensor] = dataclasses.field(default_factory=dict)
    result: Tensor | None = None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def _tracing(saved: list[Tensor]) -> Iterator[None]:
    """Collects what autograd keeps, out of sight of a checkpoint around the layer."""

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # A cached cast would be made by one graph and read by another.
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _leaves(job: Job, values: dict[int, Tensor]) -> list[Any]:
    """The body's inputs, cut off from the user's autograd graph, with some of them replaced."""
    return [
        values.get(place, input).detach().requires_grad_(input.requires_grad) if isinstance(input, Tensor) else input
        for place, input in enumerate(job.inputs)
    ]


def _differentiable(values: Sequence[Any]) -> list[int]:
    return [place for place, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]


def _gradients(results: Sequence[Tensor], leaves: list[Any], upstream: Sequence[Tensor]) -> Sequence[Any]:
    wanted = [leaves[place] for place in _differentiable(leaves)]
    # Autocast is off in a real backward. Keeping the graph stops ops from writing to what they saved.
    with torch.autocast(results[0].device.type, enabled=False):
        return torch.autograd.grad(list(results), wanted, list(upstream), retain_graph=True, allow_unused=True)


def warm_up(job: Job, recorder: Recorder) -> int:
    """Runs the body once each way, and leaves no trace. Returns the bytes that it keeps for backward."""
    body, generator, saved = job.body, recorder.generator(job.first.device), []  # type: ignore[var-annotated]
    with torch.no_grad():
        copies = {place: job.load(place, job.allocate(place)) for place in body.arguments}
        if body.has_effects:
            buffers = (place for place in body.weights if not isinstance(job.inputs[place], torch.nn.Parameter))
            copies |= {place: job.inputs[place].clone() for place in buffers}

    def run() -> None:
        leaves = _leaves(job, copies)
        with _tracing(saved):
            results = [result for result in body.run(*leaves) if result.requires_grad]
        if not results:
            raise Uncapturable("none of its results has a gradient")
        _gradients(results, leaves, [torch.zeros_like(result) for result in results])

    state = generator.get_state()
    try:
        recorder.warm_up(run)
    finally:
        generator.set_state(state)
    weights = {_address(job.inputs[place]) for place in body.weights}
    return sum(
        {_address(one): one.untyped_storage().nbytes() for one in saved if _address(one) not in weights}.values()
    )


def _nodes_behind(result: Tensor) -> set[Any]:
    seen, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [edge[0] for edge in node.next_functions]
    return seen


def _reach(result: Tensor, leaves: list[Any]) -> set[int]:
    """The places of the inputs on which a result depends."""
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    return {places[id(node.variable)] for node in _nodes_behind(result) if hasattr(node, "variable")}


def _kept_as_attributes(results: Sequence[Tensor]) -> list[Tensor]:
    """What a Function keeps on its `ctx` passes no hook, and backward reads it all the same."""
    attributes = [getattr(node, "__dict__", None) for result in results for node in _nodes_behind(result)]
    return [value.detach() for value in tree_leaves(attributes) if isinstance(value, Tensor)]


class Recording:
    """All of its tensors are borrowed from the lane's pools.

    Attributes:
        arguments: Where the graph reads each of the body's `arguments`.
        results: Where it writes.
        differentiable: The places of the inputs that require a gradient.
        saved_weights: The places of the weights that backward reads.
        follows: Its first argument lies where the recording before it writes its first result.
        keeps_result: Backward reads its first result.
    """

    def __init__(self, job: Job, recorder: Recorder, shared: Shared, follows: bool) -> None:
        body, saved = job.body, []  # type: ignore[var-annotated]
        self.body, self.shapes, self.addresses, self.follows = body, job.shapes, job.addresses(), follows
        self._recorder = recorder  # It owns the pools.
        arguments: dict[int, Tensor] = {}
        leaves: list[Any] = []
        results: list[Tensor] = []
        upstream: dict[int, Tensor] = {}

        def forward() -> None:
            arguments.update(self._place_arguments(job, shared))
            leaves.extend(_leaves(job, arguments))
            with _tracing(saved):
                results.extend(body.run(*leaves))
            saved.extend(_kept_as_attributes(results))
            for index in _differentiable(results):
                result = results[index]
                key = index, result.shape, result.stride(), result.dtype
                if key not in shared.gradients:
                    shared.gradients[key] = (
                        torch.empty_like(result) if job.tokens is None else result.new_empty(result.shape)
                    )
                upstream[index] = shared.gradients[key]

        grads: list[Tensor | None] = []

        def backward() -> None:
            grads.extend(_gradients([results[index] for index in upstream], leaves, list(upstream.values())))

        self.replay_forward = recorder.capture(forward, is_backward=False)
        self._replay_backward = recorder.capture(backward, is_backward=True)
        borrow, kept = recorder.borrow, set(map(_address, saved))
        self.arguments = [borrow(arguments[place]) for place in body.arguments]
        self.results = [borrow(result.detach()) for result in results]
        self.differentiable = _differentiable(leaves)
        self.saved_weights = [place for place in body.weights if _address(job.inputs[place]) in kept]
        self.keeps_result = _address(results[0]) in kept
        self.constant_results = [index for index in range(len(results)) if index not in upstream]
        self._upstream = {index: borrow(grad) for index, grad in upstream.items()}
        self._reach = {index: _reach(results[index], leaves) for index in upstream}
        self._grads = {
            place: borrow(grad) for place, grad in zip(self.differentiable, grads, strict=True) if grad is not None
        }
        weights = {_address(job.inputs[place]) for place in body.weights}
        shared.kept += [tensor for tensor in saved if _address(tensor) not in weights]
        shared.result = results[0].detach()
        for held in (arguments, leaves, results, upstream, grads, saved):  # The closures above may outlive this call.
            held.clear()

    def _place_arguments(self, job: Job, shared: Shared) -> Iterator[tuple[int, Tensor]]:
        first, *others = job.body.arguments
        yield first, shared.result if self.follows and shared.result is not None else job.allocate(first)
        for place in others:
            given = job.inputs[place]
            known = shared.arguments.get(id(given))
            if known is None or known[1] != given._version:
                known = given, given._version, job.allocate(place)
                shared.arguments[id(given)] = known
                shared.kept.append(known[2])
            yield place, known[2]

    def backward(
        self, grads: Sequence[Tensor | None], tokens: Tokens | None, lent: Tensor | None = None, lends: bool = False
    ) -> list[Tensor | None]:
        """A copy of the gradient of each `differentiable` input.

        Args:
            lent: More gradient for the first result: what the next layer lends.
            lends: The first argument's gradient is not copied, because the lane's next graph is all that reads it.
        """
        given = {index for index, grad in enumerate(grads) if grad is not None or (index == 0 and lent is not None)}
        for index, target in self._upstream.items():
            load_gradient(target, grads[index], tokens, None if index else lent)
        self._replay_backward()
        found = dict(self._grads)
        if not given.issuperset(self._upstream):
            reached = {place for index, places in self._reach.items() if index in given for place in places}
            found = {place: grad for place, grad in found.items() if place in reached}
        first, own = self.body.arguments[0], {}
        if first in found and lends:
            own[first] = found.pop(first)
        elif first in found and tokens is not None:
            own[first] = tokens.unpack(found.pop(first))
        for dtype in {grad.dtype for grad in found.values()}:
            alike = {place: grad for place, grad in found.items() if grad.dtype == dtype}
            own.update(zip(alike, copies_of(list(alike.values())), strict=True))
        return [own.get(place) for place in self.differentiable]
