"""A captured step equals the eager function, whatever is changed between its calls."""

import copy
import random
import types

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE

import torchweld
from torchweld import optim, sparsity

ON_GPU = DEVICE.type == "cuda"
SETTINGS = {"smoothing": 0.0}
OPTIMIZERS = {
    "SGD": lambda params: optim.SGD(params, 0.05, max_grad_norm=5.0),
    "AdamW": lambda params: optim.AdamW(params, 0.01, max_grad_norm=5.0),
    "LAMB": lambda params: optim.LAMB(params, 0.01),
    "Adafactor": lambda params: optim.Adafactor(params, 0.01),
    "LARC": lambda params: optim.LARC(optim.SGD(params, 0.05, 0.5, weight_decay=0.1), max_grad_norm=5.0),
    "torch": lambda params: torch.optim.AdamW(params, 0.01, fused=True, capturable=ON_GPU),
}


class Run:
    """A training run as a user would write it, with a method for each thing that they may do to it."""

    def __init__(self, captured, optimizer="SGD", scaled=False, zero_grad="after"):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.0), torch.nn.Tanh()
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 8)).to(DEVICE)
        self.model[0].bias = None  # Its gradient would be rounding noise, which Adam magnifies.
        self.gain = torch.nn.Parameter(torch.ones(8, device=DEVICE))
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.first_group = self.optimizer.param_groups[0]
        self.scaler = optim.GradScaler(DEVICE.type, 4.0, growth_interval=5, enabled=scaled)
        self.ema, self.pruner = optim.EMA([self.gain, self.model[0].weight], 0.5), None
        self.config = types.SimpleNamespace(weight=1.0, unread=0)
        self.offset, self.total = torch.zeros(8, device=DEVICE), torch.zeros((), device=DEVICE)
        self.zero_grad, self.autocast, self.rows, self.period, self.steps = zero_grad, False, 6, 1, 0
        self.smoothing, self.seen = 0.0, []
        temperature = 1.0

        def step(inputs, targets, update):
            if self.zero_grad == "before":
                self.optimizer.zero_grad()
            logits = self.model(inputs).float() * self.gain / temperature + self.offset
            loss = F.cross_entropy(logits, targets, label_smoothing=SETTINGS["smoothing"]) * self.config.weight
            self.scaler.scale(loss).backward()
            self.total += loss.detach()
            if update:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.ema.update()
                if self.zero_grad == "after":
                    self.optimizer.zero_grad()
            return loss

        def change_closure():
            nonlocal temperature
            temperature += 0.25

        self.eager_step, self._change_closure = step, change_closure
        self.step = torchweld.CapturedStep(step, warmup=1) if captured else step

    def train(self, steps, step=None):
        for _ in range(steps):
            self.steps += 1
            self.config.unread += 1
            generator, SETTINGS["smoothing"] = torch.Generator().manual_seed(self.steps), self.smoothing
            inputs = torch.randn(self.rows, 16, generator=generator).to(DEVICE)
            targets = torch.randint(8, (self.rows,), generator=generator).to(DEVICE)
            update = self.steps % self.period == 0
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.autocast):
                loss = (step or self.step)(inputs, targets, update=update)
            grads = [None if param.grad is None else param.grad.clone() for param in self.model.parameters()]
            self.seen.append((loss.detach(), getattr(self.optimizer, "grad_norm", None), grads))
            if update and self.zero_grad == "outside":
                self.optimizer.zero_grad()

    def outcome(self):
        state = self.optimizer.state_dict()["state"]
        return self.seen, self.model.state_dict(), self.gain, state, self.ema.averages, self.total

    def change_state_dict(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        self.first_group = self.optimizer.param_groups[0]

    def change_state_to_none(self):
        self.optimizer.state.clear()

    def change_rate(self):
        self.first_group["lr"] *= 0.7

    def change_decay(self):
        self.first_group["weight_decay"] += 0.05

    def change_clipping(self):
        for group in self.optimizer.param_groups:
            if group.get("max_grad_norm"):
                group["max_grad_norm"] *= 0.1

    def change_momentum(self):
        self.first_group.update({"momentum": 0.8} if "momentum" in self.first_group else {"betas": (0.8, 0.9)})

    def change_groups(self):
        if len(self.optimizer.param_groups) == 1:
            limit = {"max_grad_norm": self.first_group.get("max_grad_norm")}
            self.gain.grad = None
            self.optimizer.add_param_group({"params": [self.gain], **limit})

    def change_masks(self):
        if self.pruner is None:
            self.pruner = sparsity.Pruner(self.model, select=lambda name, weight: name == "0.weight")
            self.pruner.attach(self.optimizer)
        self.pruner.restore() if self.pruner.masks else self.pruner.prune()

    def change_average_decay(self):
        self.ema.decay = 0.9 * self.ema.decay

    def change_scaler(self):
        self.scaler.set_growth_factor(1.5)

    def change_storage(self):
        self.model[0].weight.data = self.model[0].weight.data * 0.9

    def change_dtype_and_back(self):
        self.model.double().float()

    def change_buffer(self):
        self.model[1].running_mean = torch.ones(16, device=DEVICE)

    def change_by_assigning(self):
        self.model[4].load_state_dict({key: 0.5 * v for key, v in self.model[4].state_dict().items()}, assign=True)

    def change_module(self):
        self.model[3] = torch.nn.Softsign() if isinstance(self.model[3], torch.nn.Tanh) else torch.nn.Tanh()

    def change_requires_grad(self):
        self.model[1].weight.requires_grad_(not self.model[1].weight.requires_grad)

    def change_mode(self):
        self.model.train(not self.model.training)

    def change_dropout(self):
        self.model[2].p = 0.25 - self.model[2].p

    def change_seed(self):
        self.model[2].p = 0.25
        torch.manual_seed(self.steps)

    def change_module_hook(self):
        self.model[3].register_forward_hook(lambda module, inputs, output: output * 0.9)

    def change_tensor_hook(self):
        self.model[0].weight.register_hook(lambda grad: grad * 0.5)

    def change_optimizer_hook(self):
        self.optimizer.register_step_post_hook(lambda *_: self.model[1].bias.detach().mul_(0.5))

    def change_closure(self):
        self._change_closure()

    def change_global(self):
        self.smoothing = 0.2 - self.smoothing

    def change_attribute(self):
        self.config.weight *= 0.8

    def change_tensor(self):
        self.offset = self.offset + torch.arange(8, device=DEVICE) / 8

    def change_accumulator(self):
        self.total = torch.zeros((), device=DEVICE)

    def change_autocast(self):
        self.autocast = not self.autocast

    def change_batch(self):
        self.rows = 10 - self.rows

    def change_accumulation(self):
        self.period = 4 - self.period

    def change_gradients(self):
        for param in self.model.parameters():
            param.grad = torch.full_like(param, 0.01)

    def change_by_an_eager_step(self):
        self.train(1, self.eager_step)


CHANGES = [name.removeprefix("change_") for name in vars(Run) if name.startswith("change_")]
NEED_NO_CAPTURE = {"rate", "decay", "average_decay"}


def compare(script, **options):
    outcomes = []
    for captured in (False, True):
        run = Run(captured, **options)
        script(run)
        outcomes.append(run.outcome())
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("error:the captured step")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("optimizer", ["SGD", pytest.param("torch", marks=pytest.mark.full)])
def test_a_change_after_the_capture_takes_effect(change, optimizer, replays):
    def script(run):
        run.train(3)
        getattr(run, f"change_{change}")()
        replays.clear()
        run.train(4)
        if run.step is not run.eager_step and change in NEED_NO_CAPTURE and optimizer == "SGD":
            assert len(replays) == 4
        run.train(2 if change == "accumulation" else 0)
        replays.clear()
        run.train(2)

    compare(script, optimizer=optimizer, scaled=change == "scaler")
    assert len(replays) == 2  # It has settled on a graph again.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_in_which_nothing_changes_is_captured_once(optimizer, replays):
    compare(lambda run: run.train(5), optimizer=optimizer, scaled=True, zero_grad="before")
    assert len(replays) == 4


@pytest.mark.filterwarnings("error:the captured step")
@pytest.mark.parametrize("zero_grad", ["before", "after", "outside"])
def test_accumulating_over_two_shapes_of_batch(zero_grad, replays):
    def script(run):
        run.period = 3
        for index in range(20):
            run.rows = 4 if index % 5 < 2 else 6
            run.train(1)

    compare(script, optimizer="AdamW", zero_grad=zero_grad)
    assert len(replays) == (16 if zero_grad == "before" else 14)


@pytest.mark.filterwarnings("ignore:the captured step")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 15))])
def test_random_changes_in_the_middle_of_a_run(seed, replays):
    def script(run):
        chooser = random.Random(seed)
        for _ in range(10):
            run.train(chooser.randint(1, 9))
            for change in chooser.sample(CHANGES, chooser.randint(1, 2)):
                getattr(run, f"change_{change}")()
            # Memory that a change has freed is handed out again, full of NaN.
            run.litter = [torch.full((size,), torch.nan, device=DEVICE) for size in (1, 16, 256) * 10]

    optimizer, zero_grad = list(OPTIMIZERS)[(seed + 1) % len(OPTIMIZERS)], ("after", "before", "outside")[seed % 3]
    compare(script, optimizer=optimizer, scaled=seed % 2 == 0, zero_grad=zero_grad)
    assert len(replays) >= 10


def test_a_float_rate_of_torchs_under_a_scheduler_is_followed_with_a_warning(replays):
    def script(run):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.8)
        for _ in range(9):
            run.train(1)
            scheduler.step()

    with pytest.warns(RuntimeWarning, match=r"param_groups\[0\]\['lr'\] keeps changing"):
        compare(script, optimizer="torch")
    assert not replays


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [30, 31, 32])
def test_the_rate_is_followed_however_many_streams_were_made(streams):
    def script(run):
        run.train(1)
        for _ in range(streams):
            torch.cuda.Stream()
        for _ in range(4):
            run.change_rate()
            run.train(1)

    compare(script)
