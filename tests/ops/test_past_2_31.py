"""Every op on tensors of more than 2^31 elements.

The large batch is a small one repeated, so a run on the small one says what every element of every result must be.
The small batch's size has a factor of 5, so an offset that wraps around never lands on equal values.
"""

import collections
import functools
import math

import pytest
import torch
from support import DEVICE, maker

from torchweld._bench.accuracy import evaluate
from torchweld._bench.cases import CASES
from torchweld._core import random
from torchweld._core.case import as_tuple, map_tensors
from torchweld.blocksparse import BlockLayout

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("huge")]
# So far past the limit that a sum which stops there is off by twice the tolerance.
ELEMENTS, TOLERANCE = 2**31 + 2**27, 0.03
WITH_DROPOUT = [
    "add_layer_norm",
    "bias_gelu-dropout",
    "dropout",
    "dropout_add",
    "masked_softmax-causal-dropout",
    "scaled_residual",
    "transducer_joint",
]
LEFT_OUT = [
    # Layers made of the ops that are here. They would hold dozens of such tensors.
    *(name for name in CASES if name.startswith(("layer-", "multihead-"))),
    "lstm",
    "grouped_linear",  # Repeated rows are not sorted by group, so it has a test of its own.
    # The oracle cannot draw only the last of their random numbers. Their forms with none are here.
    "concrete_gate",
    "lora-siblings-dropout",
    "ranged_attention-dropout",
    "varlen_attention-causal-dropout",
]


class Repeater:
    """Repeats tensors along the batch. Like ones become shifted views of one buffer, which halves a test's memory."""

    def __init__(self, repeats):
        self.repeats, self.buffers, self.views = repeats, {}, collections.Counter()

    def __call__(self, tensor):
        if not tensor.is_floating_point():
            return repeated(tensor, self.repeats)
        kind = tensor.shape, tensor.stride(), tensor.dtype
        if kind not in self.buffers:
            self.buffers[kind] = repeated(tensor.detach(), self.repeats + 1)
        start = 8 * self.views[kind] % len(tensor)
        self.views[kind] += 1
        return self.buffers[kind][start : start + self.repeats * len(tensor)].requires_grad_(tensor.requires_grad)


def repeated(tensor, repeats):
    """In the tensor's own layout."""
    out = torch.empty_strided((repeats * len(tensor), *tensor.shape[1:]), tensor.stride(), **like(tensor))
    out.unflatten(0, (repeats, -1)).copy_(tensor)
    return out


def like(tensor):
    return {"dtype": tensor.dtype, "device": tensor.device}


def repeated_starts(starts, total, repeats):
    return (starts + total * torch.arange(repeats, **like(starts))[:, None]).flatten()


class Problem:
    """A case's inputs and upstream gradients for any number of repeats, up to the number that passes the limit."""

    def __init__(self, case):
        shape = case.huge or (40, *case.shapes[min(1, len(case.shapes) - 1)][1:])
        self.inputs, other = (case.inputs(maker(torch.bfloat16), size, *shape[1:]) for size in (shape[0], 2 * shape[0]))
        outputs, other_outputs = (as_tuple(case.ours(**inputs)) for inputs in (self.inputs, other))
        self.new_layout = isinstance(other.get("layout"), BlockLayout) and other["layout"] is not self.inputs["layout"]
        self.upstream = dict(enumerate(torch.randn_like(out) for out in outputs))
        small, larger = self.inputs | self.upstream, other | dict(enumerate(other_outputs))
        batched = {
            name: value
            for name, value in small.items()
            if isinstance(value, torch.Tensor) and value.shape != larger[name].shape and name != "ranges"
        }
        self.repeats = ELEMENTS // max(value.numel() for value in batched.values()) + 1
        self.large = dict(zip(batched, map(Repeater(self.repeats), batched.values()), strict=True))

    def operands(self, repeats):
        part = map_tensors(lambda value: value[: len(value) // self.repeats * repeats], self.large)
        inputs = {name: part.get(name, value) for name, value in self.inputs.items()}
        if "offsets" in inputs:
            inputs["offsets"] = repeated_starts(self.inputs["offsets"], len(self.inputs["input"]), repeats)
        if "cu_seqlens" in inputs:
            bounds = self.inputs["cu_seqlens"]
            inputs["cu_seqlens"] = torch.cat([repeated_starts(bounds[:-1], bounds[-1], repeats), bounds[-1:] * repeats])
        if "ranges" in inputs:
            ranges = self.inputs["ranges"]
            inputs["ranges"] = torch.stack([repeated_starts(row, len(row), repeats) for row in ranges])
        if self.new_layout:
            inputs["layout"] = BlockLayout(self.inputs["layout"].mask.repeat(repeats, 1))
        return inputs, [part.get(index, grad) for index, grad in self.upstream.items()]


def assert_each_repeat_is(name, result, expected):
    repeats, expected = result.reshape(1, *result.shape), expected.float()
    if result.shape != expected.shape:
        repeats = result.unflatten(0, (-1, len(expected)))
    pieces = repeats.split(max(2**26 // expected.numel(), 1))
    errors = torch.cat([(piece - expected).reshape(len(piece), -1).norm(dim=1) for piece in pieces])
    worst, size = errors.max().item(), expected.norm().item()
    assert worst <= TOLERANCE * size, f"{name} is off by {worst:.3g} of {size:.3g} in repeat {errors.argmax()}"


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_DROPOUT + LEFT_OUT])
def test_every_element_of_every_result(name):
    case, problem = CASES[name], Problem(CASES[name])
    once, twice, results = (evaluate(case.ours, *problem.operands(repeats))[0] for repeats in (1, 2, problem.repeats))
    for name, expected in once.items():
        # A sum over the batch grows with the repeats, and the gradient of a mean shrinks.
        doubled = twice[name][: len(expected)] if expected.dim() else twice[name]
        power = round(math.log2(doubled.float().norm() / expected.float().norm())) if expected.any() else 0
        assert_each_repeat_is(name, results[name], expected.float() * problem.repeats**power)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_the_last_repeat_with_dropout(name):
    """Each repeat has its own mask, so only the last gets an upstream gradient, and only it is compared."""
    case, problem = CASES[name], Problem(CASES[name])
    inputs, (grad,) = problem.operands(1)
    upstream = grad.new_zeros(problem.repeats * len(grad), *grad.shape[1:])
    upstream[-len(grad) :] = grad
    results, _ = evaluate(case.ours, problem.operands(problem.repeats)[0], [upstream])

    def drop_as_in_the_last_repeat(values, p, width):
        rows, (threshold, factor) = values.numel() // width, random.dropout_levels(p)
        bits = random.random_bits(random.draw_seed(DEVICE), rows, width, first_row=(problem.repeats - 1) * rows)
        return values * (bits >= threshold).view(values.shape) * factor

    wide = map_tensors(lambda value: value.float() if value.is_floating_point() else value, inputs)
    exact, _ = evaluate(functools.partial(case.plain, drop_as_in_the_last_repeat), wide, [grad])
    for name, expected in exact.items():
        assert_each_repeat_is(name, results[name][-len(expected) :], expected)


@pytest.mark.parametrize(
    ("name", "table", "ids"),
    [("embedding", "weight", "input"), ("embedding_bag", "weight", "input"), ("index_mul_2d", "table", "index")],
)
def test_the_last_rows_of_a_table(name, table, ids):
    case = CASES[name]
    inputs = case.inputs(maker(torch.bfloat16), *case.shapes[1])
    rows, width = inputs[table].shape
    inputs[ids] = inputs[ids].clamp(min=2)  # Row 1 is the embedding's padding.
    expected, upstream = evaluate(case.ours, inputs)
    large = inputs[table].new_zeros(ELEMENTS // width, width)
    large[-rows:] = inputs[table].detach()
    moved = {table: large.requires_grad_(), ids: inputs[ids] + len(large) - rows}
    results, _ = evaluate(case.ours, inputs | moved, upstream)
    assert not results[f"gradient of {table}"][:-rows].any()
    torch.testing.assert_close({name: results[name][-len(value) :] for name, value in expected.items()}, expected)
