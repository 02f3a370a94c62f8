"""What a captured step takes and gives, and what happens when its Python does more than launch kernels."""

import collections
import copy
import dataclasses
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from support import DEVICE, assert_same, randn
from torch.nn.utils import prune

from torchweld import CapturedStep, accelerate, nn, optim
from torchweld._accelerate.unit import unit_of
from torchweld._capture.memory import HeldMemory, MemoryUse
from torchweld._core.versions import under_dispatch_mode

pytestmark = pytest.mark.filterwarnings("error:the captured step")
SCALE = 1.0
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def both(make_step, calls=6):
    """The results of an eager and of a captured step must agree."""
    results = []
    for wrap in (lambda step: step, lambda step: CapturedStep(step, warmup=1)):
        torch.manual_seed(0)
        random.seed(0)
        step = wrap(make_step())
        results.append([step(ones(2, 4) * call).detach().clone() for call in range(calls)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["BatchEncoding", Batch, Pair])
def test_mappings_dataclasses_and_named_tuples_go_in_and_come_out(kind, replays):
    if kind == "BatchEncoding":
        encoding = pytest.importorskip("transformers.tokenization_utils_base").BatchEncoding

        def kind(x, y):
            return encoding({"x": x, "y": y})

    step = CapturedStep(lambda batch: kind(batch.x + batch.y, batch.x * 2), warmup=1)
    batches = [kind(randn(3), randn(3)) for _ in range(4)]
    for batch, result in zip(batches, list(map(step, batches)), strict=True):
        assert type(result) is type(batch)
        assert_same((result.x, result.y), (batch.x + batch.y, batch.x * 2))
    assert len(replays) == 3


def test_an_argument_that_the_step_writes_is_written(replays):
    step, totals = CapturedStep(lambda total: total.add_(1), warmup=1), [ones(), ones()]
    for index in range(6):
        step(totals[index % 2])
    assert [total.item() for total in totals] == [4, 4]


def test_a_global_and_grad_mode_are_followed(replays, monkeypatch):
    step = CapturedStep(lambda x: x * SCALE + torch.is_grad_enabled(), warmup=1)
    assert [step(ones()).item() for _ in range(3)] == [2, 2, 2]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert [step(ones()).item() for _ in range(3)] == [4, 4, 4]
    with torch.no_grad():
        assert step(ones()).item() == 3


def test_training_and_evaluating_in_turn_keep_their_graphs(replays):
    model = torch.nn.Dropout(1.0)
    step = CapturedStep(model, warmup=1)
    for turn in range(10):
        model.train(turn % 2 == 0)
        assert step(ones(2)).sum() == turn % 2 * 2
    assert len(replays) == 8


def test_calls_with_and_without_autocast_keep_their_graphs(replays):
    layer = torch.nn.Linear(4, 4, device=DEVICE)
    step = CapturedStep(layer, warmup=1)
    for turn in range(10):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=turn % 2 == 1):
            assert_same(step(ones(2, 4)), layer(ones(2, 4)).detach())
    assert len(replays) == 8


def test_a_module_that_no_name_leads_to_is_found_by_its_parameters(replays):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(1.0)).to(DEVICE)
    hidden = weakref.ref(model)
    step = CapturedStep(lambda x: hidden()(x), warmup=1)
    assert not any(step(ones(2, 4)).any() for _ in range(6))
    model.eval()
    assert_same(step(ones(2, 4)), model(ones(2, 4)).detach())


def test_a_tensor_that_the_step_leaves_on_a_module_is_this_steps(replays):
    layer = prune.l1_unstructured(torch.nn.Linear(4, 4, device=DEVICE), "weight", 0.5)
    optimizer = optim.SGD(layer.parameters(), 0.1)

    def step(x):
        layer.output = layer(x)
        layer.output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step, kept = CapturedStep(step, warmup=1), []
    for rows in (2, 2, 3, 3, 2, 3, 2):
        with torch.no_grad():
            expected = ones(rows, 4) @ (layer.weight_orig * layer.weight_mask).T + layer.bias
        step(ones(rows, 4))
        kept.append((layer.output.detach(), expected))
    torch.testing.assert_close(*zip(*kept, strict=True))
    assert len(replays) == 5


def counting():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * (count % 3)

    return step


def carrying():
    state = {"hidden": ones(2, 4)}

    def step(x):
        state["hidden"] = state["hidden"] * 0.5 + x
        return state["hidden"]

    return step


def delaying():
    window = collections.deque([ones(2, 4) for _ in range(3)], maxlen=3)

    def step(x):
        window.append(x + 1)
        return window[0]

    return step


def scheduling():
    layer = torch.nn.Linear(4, 1, device=DEVICE)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)

    def step(x):
        layer(x).sum().backward()
        optimizer.step()
        scheduler.step()
        return layer.weight

    return step


def iterating():
    numbers = itertools.count()
    return lambda x: x * next(numbers)


def drawing():
    return lambda x: x * random.random()


def drawing_with_numpy():
    generator = np.random.default_rng(0)
    return lambda x: x * generator.random()


def skipping_at_random():
    return lambda x: x if torch.rand(()) < 0.5 else -x


def counting_on_the_cpu():
    count = torch.zeros(())
    return lambda x: x * count.add_(1)


@pytest.mark.parametrize(
    ("make_step", "cause"),
    [
        (counting, "changes count"),
        (carrying, r"reads state\['hidden'\]"),
        (delaying, "reads window"),
        (scheduling, "changes scheduler"),
        (iterating, "items from numbers"),
        (drawing, "random numbers"),
        (drawing_with_numpy, "changes generator"),
        pytest.param(skipping_at_random, "random numbers", marks=pytest.mark.gpu),
        pytest.param(counting_on_the_cpu, "CPU tensor", marks=pytest.mark.gpu),
    ],
)
def test_a_step_that_no_graph_can_stand_for_runs_eagerly_and_says_why(make_step, cause, replays):
    with pytest.warns(RuntimeWarning, match=f"runs eagerly.*{cause}"):
        both(make_step, calls=8)
    assert len(replays) == 2


def test_tensors_that_the_step_collects_are_not_lost(replays):
    doubles = []
    step = CapturedStep(lambda x: doubles.append(x * 2), warmup=1)
    with pytest.warns(RuntimeWarning, match="runs eagerly.*collects tensors in doubles"):
        for value in range(6):
            step(ones() * value)
    assert [double.item() for double in doubles] == [0, 2, 4, 6, 8, 10]


def test_a_counter_that_nothing_reads_is_reported_and_does_not_prevent_replays(replays):
    calls = [0]

    def step(x):
        calls[0] += 1
        return x + 1

    step = CapturedStep(step, warmup=1)
    with pytest.warns(RuntimeWarning, match="changes calls"):
        assert [step(ones()).item() for _ in range(5)] == [2] * 5
    assert (calls, len(replays)) == ([2], 4)


def test_gradients_that_are_views_of_one_buffer_stay_in_it(replays):
    weight, flats = ones(3).requires_grad_(), [ones(4), ones(4)]
    step = CapturedStep(lambda x: (weight * x).sum().backward(), warmup=1)
    for flat in flats:
        weight.grad = flat[:3]
        for _ in range(3):
            step(ones(3))
    assert [flat.tolist() for flat in flats] == [[4, 4, 4, 1]] * 2


def test_a_replay_counts_as_a_write_to_the_weights(replays):
    weight = ones(3)
    step = CapturedStep(lambda: weight.mul_(2), warmup=1)
    for _ in range(4):
        version = weight._version
        step()
        assert weight._version > version


def test_a_failed_capture_leaves_no_gradients_behind(replays):
    layer, failures = torch.nn.Linear(4, 1, device=DEVICE), collections.deque([False, True, False, False])
    fails = weakref.ref(failures)

    def step(x):
        layer.zero_grad()
        layer(x).sum().backward()
        if fails().popleft():
            raise KeyError

    step = CapturedStep(step, warmup=1)
    step(ones(2, 4))
    with pytest.raises(KeyError):
        step(ones(2, 4) * 5)
    assert_same(layer.weight.grad, ones(1, 4) * 2)
    for _ in range(2):
        step(ones(2, 4) * 3)
    assert_same(layer.weight.grad, ones(1, 4) * 6)


def test_memory_is_held_and_known_to_be_abandoned():
    hidden = [torch.ones(3)]
    with MemoryUse("cpu") as use:
        (hidden[0] * 2).sum()
    (storage,) = use.storages(lambda address: False)
    held, storage = HeldMemory([storage], []), weakref.ref(storage)
    assert not held.is_abandoned()
    hidden.clear()
    assert held.is_abandoned() and storage().nbytes() == 12


def test_watching_memory_does_not_change_which_kernels_run():
    with MemoryUse("cpu"):
        assert not under_dispatch_mode()


def test_a_tensor_is_never_mistaken_for_one_of_equal_value(replays):
    factors = {"gain": ones()}
    step = CapturedStep(lambda x: x * factors["gain"].add_(1), warmup=1)
    assert [step(ones()).item() for _ in range(3)] == [2, 3, 4]
    _old, factors["gain"] = factors["gain"], factors["gain"].clone()
    assert (step(ones()).item(), factors["gain"].item()) == (5, 5)


@pytest.mark.gpu
def test_a_converted_transformer_stays_fused_in_the_graph(replays):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_hidden_layers": 1}
    model = accelerate(transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).to(DEVICE))
    step = CapturedStep(lambda ids: model(ids, torch.ones_like(ids)).pooler_output.sum().backward(), warmup=1)
    for _ in range(3):
        step(ones(2, 8).long())
    assert len(replays) == 2
    assert not isinstance(unit_of(model.encoder.layer[0]).outcome, str)


def test_transformers_warms_up_on_the_path_that_a_capture_takes(replays):
    is_tracing = pytest.importorskip("transformers.utils.import_utils").is_tracing
    assert CapturedStep(lambda: is_tracing())()
    assert not is_tracing()


def test_a_copy_starts_with_no_graphs(replays):
    step = CapturedStep(torch.nn.Tanh(), warmup=1)
    results = [step(ones(2)) for _ in range(2)]
    assert_same(copy.deepcopy(step)(ones(2)), results[0])


@pytest.mark.gpu
def test_a_hidden_tensor_or_a_cpu_scalar_that_is_replaced(replays):
    holder, scalar = collections.deque([ones(3)]), torch.ones(())
    hidden = weakref.ref(holder)
    step = CapturedStep(lambda x: x * hidden()[0] * scalar, warmup=1)
    for value in (2.0, 3.0):
        assert [step(ones(3))[0].item() for _ in range(3)] == [holder[0][0].item() * scalar.item()] * 3
        holder.append(holder.pop() * value)
        assert [step(ones(3))[0].item() for _ in range(3)] == [holder[0][0].item() * scalar.item()] * 3
        scalar.fill_(value)


@pytest.mark.gpu
def test_a_compiled_model_stays_compiled(replays):
    def make_step():
        layer = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1)).to(DEVICE)
        model, optimizer = torch.compile(layer, fullgraph=True), optim.AdamW(layer.parameters())

        def step(x):
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    both(make_step)
    assert len(replays) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_tables_follow_a_loaded_state_and_a_schedule(in_backward, replays):
    weights = []
    for wrap in (lambda step: step, lambda step: CapturedStep(step, warmup=1)):
        torch.manual_seed(0)
        tables = nn.EmbeddingTables([20, 30], 8, device=DEVICE, sparse=True)
        optimizer = optim.SparseAdam(tables.parameters(), 0.1, in_backward=in_backward)

        def step(ids, tables=tables, optimizer=optimizer):
            optimizer.zero_grad()
            tables(ids).square().sum().backward()
            optimizer.step()

        step = wrap(step)
        for index in range(8):
            step(torch.randint(20, (6, 2), device=DEVICE))
            optimizer.param_groups[0]["lr"] *= 0.8
            if index == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        weights.append(tables.weight)
    torch.testing.assert_close(*weights)
    assert len(replays) == 6
