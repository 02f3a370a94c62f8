"""`apex.amp` and `apex.fp16_utils`."""

import copy
import inspect
import math
import pickle
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from oracles import assert_close, flag, saved_and_loaded
from support import DEVICE, assert_same, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp, fp16_utils
from apex.amp._amp_state import _amp_state
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam, FusedSGD
from apex.parallel.LARC import LARC

pytestmark = pytest.mark.usefixtures("reference")


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).to(DEVICE)


def loss_of(model, step, dtype=torch.float32):
    x = torch.arange(48.0, device=DEVICE).view(8, 6).mul(step + 1).sin()
    return F.mse_loss(model(x.to(dtype)).float(), x[:, :2])


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps, scaled=True, **options):
    """Each step adds up two batches."""
    losses = []
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            losses.append(loss_of(model, step % 2 + part))
            delayed = {"delay_unscale": part == 0} if options.get("delays") else {}
            backward(losses[-1], optimizer, **delayed) if scaled else losses[-1].backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_each_level_follows_plain_training(level, delays):
    model, plain = network(), network()
    expected = train(plain, torch.optim.SGD(plain.parameters(), 0.3, 0.5), range(4), scaled=False)
    model, optimizer = amp.initialize(
        model, FusedSGD(model.parameters(), 0.3, 0.5), opt_level=level, max_loss_scale=512
    )
    assert_close(train(model, optimizer, range(4), delays=delays), expected, 1e-6 if level == "O0" else 2e-3)
    half, full = torch.float16, torch.float32
    dtypes = {"O2": [half, full, full], "O3": [half, half, half]}.get(level, [full] * 3)
    assert [model[0].weight.dtype, model[1].weight.dtype, next(amp.master_params(optimizer)).dtype] == dtypes
    assert model(randn(2, 6)).dtype == (half if level == "O1" else full)
    assert {value.dtype for value in model.state_dict().values()} == {full, torch.int64}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_one_step_and_the_scale_recovers(level, backend):
    model = network()
    optimizer = FusedAdam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
    amp.initialize(model, optimizer, opt_level=level, verbosity=0, min_loss_scale=6.0, num_losses=2)
    scaler, seen = _amp_state.loss_scalers[1], []
    scaler._loss_scale, scaler._scale_seq_len = 16.0, 2
    for factor in (math.inf, math.nan, 1.0, 1.0):
        before = model[0].weight.clone()
        model.zero_grad()
        backward(loss_of(model, 0) * factor, [optimizer], loss_id=1)
        with warnings.catch_warnings(action="error", category=UserWarning):
            optimizer.step()
            scheduler.step()
        seen.append((scaler.loss_scale(), torch.equal(before, model[0].weight)))
    assert seen == [(8, True), (6, True), (6, False), (12, False)]
    assert optimizer.param_groups[0]["step"] == 2 and hasattr(optimizer.step, "_wrapped_by_lr_sched")
    assert amp.state_dict() == {
        "loss_scaler0": {"loss_scale": 2**16, "unskipped": 0},
        "loss_scaler1": {"loss_scale": 12, "unskipped": 0},
    }


@pytest.mark.parametrize("build", [torch.optim.Adam, FusedAdam, lambda params: LARC(FusedSGD(params, 0.1, 0.9))])
def test_o2_resumes_exactly_as_nvidias_bert_restores_it(build):
    def start():
        model = network()
        return amp.initialize(model, build(model.parameters()), opt_level="O2", max_loss_scale=256)

    model, optimizer = start()
    train(model, optimizer, range(2))
    state = model.state_dict(), optimizer.state_dict(), list(amp.master_params(optimizer)), amp.state_dict()
    weights, moments, masters, scales = saved_and_loaded(state)
    expected = train(model, optimizer, range(2, 5))
    model, optimizer = start()
    optimizer.load_state_dict(moments)
    model.load_state_dict(weights)
    amp.load_state_dict(scales)
    optimizer._lazy_init_maybe_master_weights()
    assert_close(list(amp.master_params(optimizer)), [master.to(DEVICE) for master in masters], 1e-3)
    for param, saved in zip(amp.master_params(optimizer), masters, strict=True):
        param.data.copy_(saved)
    assert_same(train(model, optimizer, range(2, 5)), expected)
    assert amp.state_dict()["loss_scaler0"]["unskipped"] == 10


def test_a_program_may_check_for_overflow_itself_and_add_groups_later():
    model = network()
    model, optimizer = amp.initialize(model, torch.optim.SGD(model[0].parameters(), 0.1), opt_level="O2")
    optimizer.add_param_group({"params": model[3].parameters()})
    backward(loss_of(model, 0) * math.inf, optimizer, delay_overflow_check=True)
    scaler, stash = _amp_state.loss_scalers[0], optimizer._amp_stash
    assert scaler.loss_scale() == 2**16 and len(stash.all_fp32_from_fp16_params) == 3 and stash.lazy_init_called
    for value, scale in ((0, 2**16), (1, 2**15)):
        scaler._overflow_buf = flag(value)
        assert scaler.update_scale() == value and scaler.loss_scale() == scale
    assert _amp_state.opt_properties.master_weights


def test_sparse_gradients_accumulate_and_survive_a_failed_backward():
    table, ids = nn.Embedding(4, 2, sparse=True).to(DEVICE), torch.tensor([1, 1, 3], device=DEVICE)
    table, optimizer = amp.initialize(table, torch.optim.SGD(table.parameters(), 0.1), loss_scale="8.0")
    for _ in range(2):
        backward(table(ids).sum(), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(table(ids).sum(), optimizer):
        raise MemoryError
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 4, 0, 2]


def test_o1_casts_outside_the_model_and_as_registered():
    x, library = (
        randn(4, 4),
        types.SimpleNamespace(half=lambda x: x.dtype, full=torch.mm, both=lambda *xs: [x.dtype for x in xs]),
    )
    amp.register_half_function(library, "half")
    amp.register_float_function(library, "full")
    amp.register_promote_function(library, "both")
    assert library.half(x) == torch.float32
    norm = amp.initialize(FusedLayerNorm(4).to(DEVICE))
    assert (x @ x).dtype == library.half(x) == torch.float16
    assert library.full(x.half(), x).dtype == norm(x).dtype == torch.float32
    assert library.both(x, x.half()) == [torch.float32] * 2 and library.both(x.half()) == [torch.float16]
    assert F.binary_cross_entropy(x.half().sigmoid(), x.sigmoid()).dtype == torch.float32
    with amp.disable_casts():
        assert (x @ x).dtype == library.half(x) == torch.float32
    amp.init(enabled=False)
    assert (x @ x).dtype == torch.float32 and library.full is torch.mm


@pytest.mark.parametrize("reentrant", [False, True])
def test_o1_recomputes_alike_and_leaves_fp32_regions_alone_in_backward(reentrant):
    model = nn.Sequential(FusedLayerNorm(4), nn.Linear(4, 4), FusedLayerNorm(4)).to(DEVICE)
    model, optimizer = amp.initialize(model, FusedSGD(model.parameters(), 0.1), loss_scale=2.0)
    x, large, grads = randn(3, 4, grad=True), torch.full((4, 4), 1e6, device=DEVICE), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        model.zero_grad()
        backward(amp.float_function(torch.mm)(run(x), large * torch.eye(4, device=DEVICE))[0, 0] / 1e6, optimizer)
        grads.append([param.grad for param in model.parameters()])
    assert_same(*grads)
    assert grads[0][-1].tolist() == pytest.approx([1, 0, 0, 0])


class Structured(nn.Linear):
    def forward(self, batch, *, note):
        return {"out": (super().forward(batch["x"]), batch["ids"]), "note": note}


def test_a_cast_model_keeps_its_signature_and_can_be_copied():
    model = amp.initialize(Structured(2, 2).to(DEVICE), opt_level="O2", keep_batchnorm_fp32="False")
    assert list(inspect.signature(model.forward).parameters) == ["batch", "note"]
    batch = {"x": randn(1, 2), "ids": torch.ones(1, dtype=torch.int64)}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.weight)
        result = twin(batch, note="text")
        assert_same(result["out"], (twin.bias.float()[None], batch["ids"]))
        assert result["note"] == "text" and batch["x"].dtype == torch.float32


def test_misuse_raises_before_anything_changes():
    model = network()
    optimizer = FusedAdam(model.parameters())
    with pytest.raises(RuntimeError, match=r"call amp\.initialize"):
        backward(loss_of(model, 0), optimizer)
    for arguments, options, message in [
        ((model, optimizer), {"opt_level": "02"}, "letter O"),
        ((model, optimizer), {"master_weights": True}, "master_weights does not go with O1"),
        (([model, network().half()], optimizer), {"opt_level": "O2"}, "0.weight is torch.float16"),
        ((nn.DataParallel(model), optimizer), {"opt_level": "O2"}, "before wrapping"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            amp.initialize(*arguments, **options)
    assert model[0].weight.dtype == torch.float32 and not hasattr(optimizer, "_amp_stash")
    assert amp.initialize([model], [optimizer], enabled=False) == ([model], [optimizer])
    backward(loss_of(model, 0), optimizer)
    amp.initialize(model, optimizer, opt_level="O2")
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(network(), optimizer)
    with pytest.raises(RuntimeError, match="closures"):
        optimizer.step(lambda: None)


def test_fp16_optimizer_accumulates_skips_and_resumes():
    def start():
        model = fp16_utils.network_to_half(network())
        inner, scaling = torch.optim.SGD(model.parameters(), 0.3, 0.5), {"init_scale": 8.0, "scale_window": 3}
        return model, fp16_utils.FP16_Optimizer(inner, 1.0, True, scaling, verbose=False)

    plain, (model, optimizer), losses = network(), start(), []
    expected = train(plain, torch.optim.SGD(plain.parameters(), 0.3, 0.5), range(4), scaled=False)
    optimizer.backward(loss_of(model, 0) * math.inf)
    assert optimizer.overflow and optimizer.clip_master_grads(1.0) == -1 and optimizer.step() is None
    for step in range(4):
        optimizer.zero_grad()
        for part in range(2):
            losses.append(loss_of(model, step % 2 + part))
            optimizer.backward(losses[-1], update_master_grads=step < 3 or part == 1)
        optimizer.clip_master_grads(1.0)
        optimizer.step()
        weights, state = saved_and_loaded((model.state_dict(), optimizer.state_dict()))
        model, optimizer = start()
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    assert_close(torch.stack(losses), expected, 2e-3)
    assert optimizer.loss_scale == 16 and "1.0.weight" in weights and weights["1.1.weight"].dtype == torch.float32
    assert b"apex.amp.scaler" in pickle.dumps(state["loss_scaler"])


def test_fp16_optimizer_runs_a_closure_until_the_scale_fits():
    weight = torch.ones(2, dtype=torch.float16, device=DEVICE, requires_grad=True)
    optimizer = fp16_utils.FP16_Optimizer(torch.optim.SGD([weight], 0.125), dynamic_loss_scale=True)
    optimizer.step(lambda: (optimizer.zero_grad(), optimizer.backward(4 * weight.float().sum())))
    assert weight.tolist() == [0.5, 0.5] and optimizer.loss_scale == 2**13
    with pytest.raises(FloatingPointError):
        optimizer.step(lambda: (optimizer.zero_grad(), optimizer.backward(math.nan * weight.sum())))


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(flat):
    model, scaler = fp16_utils.FP16Model(network()), fp16_utils.DynamicLossScaler(4, scale_window=1)
    params, masters = fp16_utils.prep_param_lists(model, flat)
    scaler.backward(loss_of(model, 0))
    expected = [(param.float() - 0.125 * param.grad.float()).to(param.dtype) for param in params]
    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    torch.optim.SGD(masters, 0.125).step()
    fp16_utils.master_params_to_model_params(params, masters, flat)
    assert_same(params, expected)
    scaler.update_scale(scaler.has_overflow(params))
    params[0].grad[0] = math.inf
    assert scaler.loss_scale == 8 and scaler.has_overflow(params)
