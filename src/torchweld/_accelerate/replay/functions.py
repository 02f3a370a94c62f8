"""The autograd nodes of a replayed layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.replay.cuda import Recorder
from torchweld._accelerate.replay.job import Job, copied_result
from torchweld._accelerate.replay.lanes import Forward, Lane
from torchweld._accelerate.replay.recording import Recording
from torchweld._core.library import Function, refuse_double_backward
from torchweld._core.versions import backward_keeps_graph


def _results(ctx: Any, recording: Recording, job: Job) -> tuple[Tensor, ...]:
    results = tuple(copied_result(result, job.tokens) for result in recording.results)
    ctx.set_materialize_grads(False)
    if recording.constant_results:
        ctx.mark_non_differentiable(*(results[index] for index in recording.constant_results))
    return results


def _check_in_place(weights: Sequence[Tensor], addresses: list[int]) -> None:
    if addresses != [weight.data_ptr() for weight in weights]:
        raise RuntimeError("with graphs=True, a layer's weights must not move between its forward and its backward")


class Replay(Function):
    """What the layer keeps for backward stays in the lane. The inputs are those that require a gradient.

    After the user's copies of the results comes a link: the first result where it lies in the lane. If the next layer
    is given that result, it sends the gradient back through the link, neither copied nor padded.
    """

    @staticmethod
    def forward(ctx: Any, job: Job, forward: Forward, recording: Recording, link: Tensor | None, *inputs: Any) -> Any:
        recording.replay_forward()
        weights = [job.inputs[place] for place in recording.saved_weights]
        ctx.save_for_backward(*weights)
        ctx.addresses = [weight.data_ptr() for weight in weights]
        ctx.held = forward, recording, job.tokens
        ctx.linked = forward.result if link is not None else None
        return *_results(ctx, recording, job), recording.results[0].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("captured layer")
        _check_in_place(ctx.saved_tensors, ctx.addresses)
        forward, recording, tokens = ctx.held
        forward.is_over = True
        lends = ctx.linked is not None and not ctx.linked.has_watched_gradient()
        found = recording.backward(grads[:-1], tokens, grads[-1], lends)
        if not backward_keeps_graph():
            del ctx.held
        lent = None
        if lends:
            first = recording.differentiable.index(recording.body.arguments[0])
            lent, found[first] = found[first], None
        return None, None, None, lent, *found


class CheckpointedCall:
    """All that is needed to run a layer again, but for its arguments. With no recording, it runs uncaptured."""

    def __init__(self, job: Job, captured: tuple[Lane, Recording] | None) -> None:
        device = job.first.device
        self.body, self.tokens, self.captured = job.body, job.tokens, captured
        self.random_state = Recorder.generator(device).get_state()
        self._numbers = {place: job.inputs[place] for place in job.body.numbers}
        self._weights, self._addresses = [job.inputs[place] for place in job.body.weights], job.addresses()
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def job(self, tensors: Sequence[Tensor]) -> Job:
        given, count = iter(tensors), len(tensors) + len(self._numbers)
        inputs = [self._numbers[place] if place in self._numbers else next(given) for place in range(count)]
        return Job(self.body, inputs, self.tokens)

    def replay_forward(self, lane: Lane, recording: Recording, job: Job) -> None:
        for place, target in zip(job.body.arguments, recording.arguments, strict=True):
            job.load(place, target)
        recording.replay_forward()
        # The arguments are held, so that no other tensor can come to have their addresses.
        lane.holder = recording, self.random_state, [job.inputs[place].detach() for place in job.body.arguments]

    def gradients(self, job: Job, wanted: list[int], grads: Sequence[Any]) -> Sequence[Any]:
        if self.captured is None:
            return self._uncaptured_gradients(job, wanted, grads)
        _check_in_place(self._weights, self._addresses)
        lane, recording = self.captured
        if not self._is_held(lane, recording, job):
            self.replay_forward(lane, recording, job)
        lane.holder = None
        return recording.backward(grads, job.tokens)

    def _is_held(self, lane: Lane, recording: Recording, job: Job) -> bool:
        if lane.holder is None or lane.holder[0] is not recording or not torch.equal(lane.holder[1], self.random_state):
            return False
        return [held.data_ptr() for held in lane.holder[2]] == [job.inputs[at].data_ptr() for at in job.body.arguments]

    def _uncaptured_gradients(self, job: Job, wanted: list[int], grads: Sequence[Any]) -> Sequence[Any]:
        leaves = [
            input.detach().requires_grad_(place in wanted) if isinstance(input, Tensor) else input
            for place, input in enumerate(job.inputs)
        ]
        with torch.enable_grad(), torch.autocast(*self._autocast):
            results = Job(job.body, leaves, job.tokens).run()
        pairs = [
            (out, grad) for out, grad in zip(results, grads, strict=True) if grad is not None and out.requires_grad
        ]
        outputs, upstream = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, [leaves[place] for place in wanted], upstream, allow_unused=True)


class Recompute(Function):
    """For a checkpointed layer, which must keep nothing but its inputs. All such layers share one layer's memory.

    The checkpoint's own recomputation, just before backward, leaves that memory as backward needs it. If another layer
    has run since, the forward is replayed once more.
    """

    @staticmethod
    def forward(ctx: Any, job: Job, call: CheckpointedCall, *tensors: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        if call.captured is None:
            ctx.set_materialize_grads(False)
            return tuple(job.run())
        call.replay_forward(*call.captured, job)
        return _results(ctx, call.captured[1], job)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("captured layer")
        tensors = ctx.saved_tensors
        job = ctx.call.job(tensors)
        places = [place for place, input in enumerate(job.inputs) if isinstance(input, Tensor)]
        wanted = [place for place, needed in zip(places, ctx.needs_input_grad[2:], strict=True) if needed]
        generator = Recorder.generator(job.first.device)
        now = generator.get_state()
        generator.set_state(ctx.call.random_state)
        try:
            found = dict(zip(wanted, ctx.call.gradients(job, wanted, grads), strict=True))
        finally:
            generator.set_state(now)
        if not backward_keeps_graph():
            del ctx.call
        return None, None, *map(found.get, places)
