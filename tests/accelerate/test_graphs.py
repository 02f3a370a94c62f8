"""`graphs=True` gives what the uncaptured model gives, whatever the loop does."""

import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from architectures import text
from layer_support import ran
from support import DEVICE, HALF, randn
from test_architectures import build
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld._accelerate.replay import replayer
from torchweld._accelerate.replay.cuda import Recorder

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:torchweld runs a layer")]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop, self.scale = nn.Dropout(0.2), 1.0

    def forward(self, x, mask):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        return x + self.drop(self.out(attended)) * self.scale


class Net(nn.Module):
    def __init__(self, width=16, depth=3):
        super().__init__()
        self.layers, self.checkpointing = nn.ModuleList(Block(width) for _ in range(depth)), None
        self.to(DEVICE)

    def forward(self, x, real):
        mask, self.hidden = real[:, None, None], []
        for layer in self.layers:
            if self.checkpointing is None or not torch.is_grad_enabled():
                x = layer(x, mask)
            else:
                x = checkpoint(layer, x, mask, use_reentrant=self.checkpointing)
            self.hidden.append(x)
        return (x.float().sin() * real[..., None]).sum() / real.sum()


def batch(length, rows=3, width=16):
    lengths = torch.tensor([length, *(1 + (length * row // rows) for row in range(1, rows))], device=DEVICE)
    return randn(rows, length, width, grad=True), torch.arange(length, device=DEVICE) < lengths[:, None]


def twins(model, **options):
    """Both are converted, so that they draw the same dropout masks."""
    return [torchweld.accelerate(copy.deepcopy(model), graphs=graphs, **options) for graphs in (True, False)]


class Loop:
    """A training loop in which anything may happen. It remembers every tensor that a user could keep."""

    def __init__(self, model):
        self.model, self.kept, self.hooks = model, [], []
        self.optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)

    def loss(self, draw):
        inputs = batch(draw.choice([8, 24, 40]))
        loss = self.model(*inputs)
        self.kept += [
            loss.detach(),
            *(hidden.detach()[inputs[1]] for hidden in self.model.hidden),
            self.model.hidden[0].detach(),
        ]
        return loss

    def step(self, draw):
        self.loss(draw).backward()
        self.kept += [param.grad for param in self.model.parameters()]
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=draw.random() < 0.8)

    def accumulate(self, draw):
        self.loss(draw).backward()

    def two_forwards(self, draw):
        first, second = self.loss(draw), self.loss(draw)
        for loss in draw.choice([[first * second], [first, second], [second, first]]):
            loss.backward()

    def backward_twice(self, draw):
        loss = self.loss(draw)
        self.model.hidden[0][:, 0].sum().backward(retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()

    def forward_alone(self, draw):
        self.loss(draw)

    def keep_inner_gradients(self, draw):
        loss = self.loss(draw)
        self.model.hidden[0].register_hook(self.kept.append)
        if self.model.checkpointing is not True:
            self.kept += torch.autograd.grad(loss, self.model.hidden, retain_graph=True)
        loss.backward()

    def use_inner_results(self, draw):
        loss, (first, second, _) = self.loss(draw), self.model.hidden
        second.retain_grad()
        (loss + first[:, 0].square().mean()).backward()
        self.kept.append(second.grad)

    def evaluate(self, draw):
        with torch.no_grad():
            self.model.eval()
            self.loss(draw)
            self.model.train()

    def freeze(self, draw):
        param = draw.choice(list(self.model.parameters()))
        param.requires_grad_(not param.requires_grad)

    def hook(self, draw):
        if self.hooks:
            self.hooks.pop().remove()
        else:
            layer = draw.choice(self.model.layers)
            self.hooks.append(draw.choice([layer, layer.out]).register_forward_hook(lambda _, __, out: out * 0.9))

    def move(self, draw):
        for param in draw.choice([self.model, self.model.layers[1]]).parameters():
            param.data = param.data.clone()

    def load(self, draw):
        self.model.load_state_dict({name: value * 0.9 for name, value in self.model.state_dict().items()})

    def attribute(self, draw):
        draw.choice(self.model.layers).scale = draw.choice([0.5, 1.0])

    def checkpointing(self, draw):
        self.model.checkpointing = draw.choice([None, None, False, True])


EVENTS = [name for name in vars(Loop) if not name.startswith("_") and name != "loss"]


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("pack", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))])
def test_a_random_loop_equals_the_uncaptured_twin(seed, pack, captures):
    events = random.Random(seed).sample(EVENTS, len(EVENTS))
    loops = [Loop(model) for model in twins(Net(), pack=pack)]
    for index, event in enumerate(name for one in events for name in ("step", one, "step")):
        for loop in loops:
            torch.manual_seed(index)
            getattr(loop, event)(random.Random(100 * seed + index))
        torch.testing.assert_close(
            *(loop.kept for loop in loops), rtol=1e-3, atol=1e-4, msg=lambda text, event=event: f"{event}: {text}"
        )
    torch.testing.assert_close(*(loop.model.state_dict() for loop in loops), rtol=1e-3, atol=1e-4)
    assert captures


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_a_steady_loop_is_captured_once_and_draws_fresh_masks(checkpointing, captures):
    models, inputs, losses = twins(Net()), batch(8), []
    for model in models:
        model.checkpointing = checkpointing
        torch.manual_seed(0)
        losses.append([(loss := model(*inputs), loss.backward())[0].item() for _ in range(4)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    torch.testing.assert_close(
        *([param.grad for param in model.parameters()] for model in models), rtol=1e-4, atol=1e-5
    )
    assert (len(set(losses[0])), len(captures), ran(models[0], "replayed")) == (4, 3, [True] * 3)


def test_several_layers_in_one_checkpoint():
    models, (input, real), grads = twins(Net()), batch(8), []
    for model in models:
        torch.manual_seed(0)
        checkpoint(model, input, real, use_reentrant=False).backward()
        grads.append([param.grad for param in model.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


def test_with_packing_lengths_share_graphs(captures):
    model = twins(Net(), pack=True)[0]
    for length in range(8, 20):
        model(*batch(length)).backward()
    assert len(captures) <= 6  # Those of the first length, which Dynamo takes to be fixed, and those of all others.
    assert all(ran(model, "replayed") + ran(model, "packed"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["Llama", "BERT"])
def test_the_trainer_with_everything_on(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    rows = [{key: value[0] for key, value in text(length).items()} for length in range(5, 21)]

    def collate(rows):
        return {
            key: nn.utils.rnn.pad_sequence([row[key] for row in rows], True, -100 * (key == "labels"))
            for key in rows[0]
        }

    plain, histories = build(name), []
    for model in (torchweld.accelerate(copy.deepcopy(plain), fuse_loss=True, pack=True, graphs=True), plain):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=6, learning_rate=0.01,
            logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, eval_strategy="steps", eval_steps=3,
            fp16=DEVICE.type == "cuda",
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, collate, rows, rows[:4])
        trainer.train()
        histories.append(
            [float(entry[key]) for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
        )
    assert histories[0] == pytest.approx(histories[1], rel=5e-3)


def test_a_weight_that_changes_before_backward_raises_as_in_torch():
    model = twins(Net())[0]
    loss = model(*batch(8))
    nn.init.zeros_(model.layers[1].qkv.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_that_is_not_used_gives_its_weights_no_gradient():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.a(x), self.b(x.sin())

    model = twins(Two().to(DEVICE))[0]
    model(randn(3, 8))[0].sum().backward()
    assert (ran(model, "replayed"), model.b.weight.grad) == ([True], None)


def assert_runs_uncaptured(model, reason, lengths=(8, 8)):
    models, grads = twins(model), []
    with pytest.warns(UserWarning, match=reason) as said:
        for model in models:
            torch.manual_seed(0)
            for length in lengths:
                model(*batch(length)).backward()
            grads.append([param.grad for param in model.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert len([warning for warning in said if "uncaptured" in str(warning.message)]) == 1
    assert not any(ran(models[0], "replayed"))


def test_many_shapes_run_uncaptured(monkeypatch):
    monkeypatch.setattr(replayer, "MOST_SHAPES", 2)
    assert_runs_uncaptured(Net(), "more than 2 shapes", (4, 5, 6, 7))


@pytest.mark.parametrize(("limit", "size"), [("MOST_FLOPS", 6 * 4 * 16 * 16 * 3 * 8), ("MOST_BYTES", 3 * 8 * 16 * 4)])
def test_a_layer_that_keeps_the_gpu_busy_runs_uncaptured(limit, size, monkeypatch):
    monkeypatch.setattr(replayer, limit, size - 1)
    assert_runs_uncaptured(Net(), "keeps the GPU busy")


@pytest.mark.filterwarnings("ignore:.*FP8")
@pytest.mark.parametrize("checkpointing", [None, False])
def test_in_fp8_only_the_first_half_of_such_layers_is_replayed(checkpointing, monkeypatch):
    monkeypatch.setattr(replayer, "MOST_FLOPS", 6 * 4 * 16 * 16 * 3 * 8 - 1)
    models, grads = twins(Net(depth=4), fp8=True), []
    with pytest.warns(UserWarning, match="keeps the host ahead"):
        for model in models:
            torch.manual_seed(0)
            model.checkpointing = checkpointing
            for _ in range(3):
                model(*batch(8)).backward()
            grads.append([param.grad for param in model.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert ran(models[0], "replayed") == [True, True, False, False]


def test_anomaly_detection_sees_each_step():
    with torch.autograd.set_detect_anomaly(True):
        assert_runs_uncaptured(Net(), "anomaly detection")


def test_little_memory_runs_uncaptured(monkeypatch):
    monkeypatch.setattr(Recorder, "room", lambda self: 1000)
    assert_runs_uncaptured(Net(), "too little memory")


def test_a_layer_that_waits_for_the_gpu_runs_uncaptured(monkeypatch):
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, mask: forward(self, x, mask) / mask.sum().item())
    assert_runs_uncaptured(Net(), "waits for the GPU|capturing it failed|several devices")


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_number_of_sizes():
    reserved, peaks = [], []
    for graphs in (False, True):
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        before, model = torch.cuda.memory_reserved(), Net(512, 12).to(HALF)
        torchweld.accelerate(model, pack=True, graphs=graphs)
        for length in (512, 512, 500, 200, 350, 420, 130, 280, 470, 512):
            input, real = batch(length, 32, 512)
            model(input.to(HALF), real).backward()
            model.hidden = []
            reserved.append(torch.cuda.memory_reserved() - before)
        pools = (part for part in torch.cuda.memory_snapshot() if tuple(part["segment_pool_id"]) != (0, 0))
        pooled = sum(part["total_size"] - part["allocated_size"] for part in pools)
        peaks.append(torch.cuda.max_memory_allocated() - before if not graphs else pooled)
        assert all(ran(model, "replayed")) == graphs
        del model
    assert peaks[1] <= 1.1 * peaks[0], (peaks, reserved)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: torch.ao.quantization.FusedMovingAvgObsFakeQuantize(),
    ],
    ids=["batch", "instance", "observer"],
)
@pytest.mark.usefixtures("quietly")
def test_a_capture_does_not_update_running_statistics_once_more(make):
    class Tracked(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.tracker, self.down = nn.Linear(8, 12), make(), nn.Linear(12, 8)

        def forward(self, x):
            return x + self.down(F.gelu(self.tracker(self.up(x))))

    models = twins(nn.Sequential(Tracked(), Tracked()).to(DEVICE))
    for size, rows in ((1, 2), (5, 3), (9, 3)):
        x = randn(rows, 4, 8) * size
        for model in models:
            model(x).sum().backward()
    torch.testing.assert_close(*(model.state_dict() for model in models))
