"""What only a GPU can show of the optimizers: graphs, syncs, streams and huge tensors."""

import functools
import math

import pytest
import torch
from optimizer_support import assert_follows, every_optimizer, give_gradients, parameters, snapshot, train
from support import DEVICE, assert_same, capture, no_sync

from torchweld import CapturedStep, optim
from torchweld.optim import multi_tensor

pytestmark = pytest.mark.gpu


def backward(optimizer, scaler=None):
    optimizer.zero_grad()
    loss = sum(param.sin().sum() for group in optimizer.param_groups for param in group["params"])
    (scaler.scale(loss) if scaler else loss).backward()


@every_optimizer
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_each_replay_reads_the_current_rate(make, tensor_lr):
    runs = []
    for graphed in (True, False):
        optimizer = make(parameters(), lr=torch.tensor(0.05, device=DEVICE) if tensor_lr else 0.05, max_grad_norm=9.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(optimizer=optimizer):
            backward(optimizer)
            optimizer.step()

        step()
        scheduler.step()
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
        for index in range(4):
            graph.replay() if graphed and index != 2 else step()
            scheduler.step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_muon_replays_as_it_runs_and_never_syncs(state_dtype):
    runs = []
    for wrap in (CapturedStep, functools.partial):
        *matrices, vector = parameters([(1024, 2048), (50, 100), (2, 3, 5), (5000,)])
        groups = [{"params": matrices}, {"params": [vector], "use_muon": False}]
        optimizer = optim.Muon(groups, lr=0.05, max_grad_norm=9.0, state_dtype=state_dtype)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(optimizer=optimizer):
            backward(optimizer)
            optimizer.step()

        run = wrap(step)
        for _ in range(5):
            run()
            scheduler.step()
        with no_sync():
            step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)


def test_a_captured_step_with_loss_scaling_and_an_average():
    runs = []
    for graphed in (True, False):
        optimizer, scaler = optim.AdamW(parameters()), optim.GradScaler(init_scale=2.0**127, hysteresis=2)
        ema = optim.EMA(optimizer.param_groups[0]["params"], 0.5)

        def step(optimizer=optimizer, scaler=scaler, ema=ema):
            backward(optimizer, scaler)
            optimizer.param_groups[0]["params"][0].grad.mul_(8)
            scaler.step(optimizer)
            scaler.update()
            ema.update()

        run = capture(step)[0].replay if graphed else (step(), step)[1]
        for index in range(6):
            ema.decay = 0.1 * index
            run()
        runs.append([snapshot(optimizer), ema.averages, scaler.get_scale()])
    assert_same(*runs)
    assert 0 < runs[0][0][0][1]["step"] < 7


@pytest.mark.parametrize("streams", [30, 31, 32])
def test_the_rate_is_not_frozen_when_a_new_stream_is_the_capturing_one(streams):
    (weight,) = parameters([(3,)])
    optimizer, weight.grad = optim.SGD([weight], 0.0), torch.ones_like(weight)
    optimizer.step()
    start, graph, stream = weight.detach().clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for _ in range(streams):
        torch.cuda.Stream()
    optimizer.param_groups[0]["lr"] = 0.5
    with torch.cuda.graph(graph, stream=stream):
        optimizer.step()
    torch.cuda.synchronize()
    optimizer.param_groups[0]["lr"] = 2.0
    graph.replay()
    assert_same(weight, start - 2)


def test_capturing_a_first_step_is_refused():
    optimizer = optim.AdamW(parameters())
    backward(optimizer)
    with pytest.raises(RuntimeError, match="before capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@every_optimizer
@pytest.mark.parametrize("scaler_type", [torch.amp.GradScaler, optim.GradScaler], ids=["torch", "ours"])
def test_no_host_sync(make, scaler_type):
    optimizer, scaler = make(parameters(), max_grad_norm=1.0), scaler_type()
    params = optimizer.param_groups[0]["params"]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with no_sync():
        for _ in range(2):
            backward(optimizer, scaler)
            optim.clip_grad_norm_(params, 1e9)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
    assert optimizer.state[params[0]]["step"] == 2


@every_optimizer
def test_a_host_far_ahead_on_a_side_stream(make):
    runs = []
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            optimizer = make(parameters())
            for lr in (0.1, 0.2, 0.05):
                torch.cuda._sleep(20_000_000)
                optimizer.param_groups[0]["lr"] = lr
                backward(optimizer)
                optimizer.step()
            runs.append(snapshot(optimizer))
    torch.cuda.synchronize()
    assert_same(*runs)


@every_optimizer
def test_parameters_on_the_gpu_and_the_cpu_together(make, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")
    params = [*parameters()[:2], *parameters(device="cpu")[2:]]
    train(make(params, max_grad_norm=1.0), 2)
    assert_follows([param.to(DEVICE) for param in params], train(make(parameters(), max_grad_norm=1.0), 2))


@every_optimizer
def test_thousands_of_tensors(make, monkeypatch):
    shapes = [(1 + index % 7, 1 + index * 37 % 900) for index in range(1500)]
    ours = train(make(parameters(shapes), max_grad_norm=1.0), 1)
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    assert_follows(ours, train(make(parameters(shapes), max_grad_norm=1.0), 1))


@pytest.mark.xdist_group("huge")
@every_optimizer
def test_past_two_to_the_31_elements(make):
    # Every row is alike, so the tensor must move as a few of its rows would. NovoGrad's norm alone counts them all.
    rows, (small,) = 2**31 // 1000 + 5, parameters([(1, 1000)], torch.bfloat16)
    give_gradients([small], 0)
    huge = torch.nn.Parameter(small.detach().expand(rows, -1).contiguous())
    huge.grad = small.grad.expand(rows, -1).contiguous()
    torch.testing.assert_close(multi_tensor.norm([huge.grad]), small.grad.float().norm() * math.sqrt(rows))
    start = small.detach().clone()
    for param in (small, huge):
        optimizer = make([param], lr=0.5)
        if isinstance(optimizer, optim.NovoGrad):
            optimizer.param_groups[0].update(lr=500 * math.sqrt(len(param)), weight_decay=0.0)
        optimizer.step()
    assert not torch.equal(small, start)
    assert torch.equal(huge[-1], huge[0])
    torch.testing.assert_close(huge[-1:], small, rtol=2**-7, atol=2**-7)
