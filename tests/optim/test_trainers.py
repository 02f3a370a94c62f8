"""Our optimizers under Lightning and Hugging Face Accelerate, in mixed precision and with clipping."""

import functools
import inspect

import pytest
import torch
from support import DEVICE

from torchweld import optim

OURS = {"AdamW": optim.AdamW, "LARC": lambda params, lr: optim.LARC(optim.AdamW(params, lr))}
TWINS = {"AdamW": torch.optim.AdamW, "LARC": lambda params, lr: optim.LARC(torch.optim.AdamW(params, lr))}
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("name", OURS)]


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch, _fresh_state):
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")


def problem():
    """The third batch overflows in fp16, and each gradient's norm differs, so that Adam shows any lack of clipping."""
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2).to(DEVICE), [torch.randn(3, 4, device=DEVICE) * size for size in (1, 5, 1e4, 0.2, 2)]


def scaler():
    return torch.amp.GradScaler(DEVICE.type, init_scale=64.0)


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning_clips_and_trains_as_with_torchs_optimizer(name, precision):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self, layer, make):
            super().__init__()
            self.layer, self.make = layer, make

        def training_step(self, batch):
            return self.layer(batch).float().square().mean()

        def configure_optimizers(self):
            return self.make(self.parameters(), lr=0.1)

    def fit(make):
        layer, batches = problem()
        plugin = lightning.plugins.MixedPrecision(precision, DEVICE.type, scaler() if precision == "16-mixed" else None)
        trainer = lightning.Trainer(
            accelerator=DEVICE.type, devices=1, plugins=plugin, gradient_clip_val=0.5, max_epochs=1, barebones=True
        )
        trainer.fit(Model(layer, make), torch.utils.data.DataLoader(batches, batch_size=None))
        return layer.state_dict()

    assert_alike(fit(OURS[name]), fit(TWINS[name]))


def test_lightnings_protocol_finds_the_attributes_as_python_3_12_looks_for_them(name):
    optimizer = OURS[name](problem()[0].parameters(), lr=0.1)
    for attribute in ("param_groups", "defaults", "state"):
        assert inspect.getattr_static(optimizer, attribute, None) is not None


def test_fabric_clips_in_fp16(name):
    fabric_package = pytest.importorskip("lightning.fabric")

    def fit(make):
        plugin = fabric_package.plugins.MixedPrecision("16-mixed", DEVICE.type, scaler())
        fabric = fabric_package.Fabric(accelerator=DEVICE.type, devices=1, plugins=plugin)
        layer, batches = problem()
        model, optimizer = fabric.setup(layer, make(layer.parameters(), lr=0.1))
        for batch in batches:
            fabric.backward(model(batch).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
        return layer.state_dict()

    assert_alike(fit(OURS[name]), fit(TWINS[name]))


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


def give_fp16_scaler(accelerator):
    """On a CPU, Accelerate makes none by itself."""
    accelerator.scaler, accelerator.native_amp = scaler(), True
    return accelerator


@pytest.mark.parametrize("clips", [True, False])
def test_accelerate_reports_an_overflow_and_holds_the_schedule(name, clips, accelerate):
    def fit(make):
        accelerator, (layer, batches) = give_fp16_scaler(accelerate.Accelerator(mixed_precision="fp16")), problem()
        optimizer = make(layer.parameters(), lr=0.1)
        scheduler, skipped = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        model, optimizer, scheduler = accelerator.prepare(layer, optimizer, scheduler)
        for batch in batches:
            accelerator.backward(model(batch).square().mean())
            if clips:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            skipped.append(optimizer.step_was_skipped)
        assert skipped == [False, False, True, False, False]
        return layer.state_dict()

    assert_alike(fit(OURS[name]), fit(TWINS[name]))


@pytest.mark.full
def test_the_transformers_trainer_in_fp16(name, accelerate, tmp_path):
    transformers = pytest.importorskip("transformers")

    def loss(layer, x):
        return {"loss": torch.nn.functional.linear(x, layer.weight, layer.bias).float().square().mean()}

    def fit(make):
        layer, batches = problem()
        layer.forward = functools.partial(loss, layer)
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, num_train_epochs=2, max_grad_norm=0.5, fp16=True, report_to=[],
            save_strategy="no", remove_unused_columns=False, disable_tqdm=True,
        )  # fmt: skip
        data = [{"x": batch.cpu()} for batch in batches]
        optimizers = make(layer.parameters(), lr=0.1), None
        trainer = transformers.Trainer(layer, arguments, train_dataset=data, optimizers=optimizers)
        give_fp16_scaler(trainer.accelerator)
        trainer.train()
        assert trainer.lr_scheduler.last_epoch == 8
        return layer.state_dict()

    assert_alike(fit(OURS[name]), fit(TWINS[name]))
