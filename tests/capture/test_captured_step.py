"""Capturing a whole training step."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, randn

import torchweld


def trainer(captured, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 3)).to(DEVICE)
    torchweld.accelerate(model)
    optimizer, calls = torchweld.optim.AdamW(model.parameters(), lr=0.1), []

    def step(batch, smoothing):
        calls.append(None)
        optimizer.zero_grad()
        loss = torchweld.functional.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=smoothing)
        loss.backward()
        norm = torchweld.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss, norm

    return torchweld.CapturedStep(step, **options) if captured else step, optimizer, calls


def batch(rows):
    return {"x": randn(rows, 4), "y": torch.randint(3, (rows,), device=DEVICE)}


@pytest.mark.filterwarnings("ignore:.*changes calls")
def test_every_call_is_one_step_under_a_schedule_and_two_shapes():
    batches, runs = [batch(rows) for rows in (6, 6, 2, 6, 2, 6, 2, 2, 6)], []
    for captured in (False, True):
        step, optimizer, calls = trainer(captured, warmup=1)
        scheduler, results = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), []
        for inputs in batches:
            results.append([value.detach() for value in step(inputs, smoothing=0.1)])
            scheduler.step()
        runs.append([results, optimizer.param_groups[0]["params"]])
    torch.testing.assert_close(*runs)
    assert len(calls) == (4 if DEVICE.type == "cuda" else len(batches))


def test_one_shape_too_many_is_refused_before_the_step():
    step, _, calls = trainer(True, max_graphs=1)
    step(batch(2), 0.0)
    for arguments in ((batch(3), 0.0), (batch(2), 0.5)):
        with pytest.raises(RuntimeError, match="raise max_graphs"):
            step(*arguments)
    with pytest.raises(TypeError, match="hashable constants"):
        step(batch(2), {0.0})
    assert len(calls) == 1


@pytest.mark.gpu
def test_the_process_can_go_on_after_a_capture_that_cuda_rejects():
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return x + torch.rand_like(x)

    captured, input = torchweld.CapturedStep(step, warmup=1), torch.ones(8, device=DEVICE)
    captured(input)
    with pytest.raises(RuntimeError, match="captur"):
        captured(input)
    assert torch.randn(100, device=DEVICE).std() > 0.5
    doubled = torchweld.CapturedStep(lambda x: 2 * x, warmup=1)
    assert [doubled(input).sum().item() for _ in range(3)] == [16] * 3


@pytest.mark.gpu
def test_garbage_and_other_threads_do_not_spoil_a_capture():
    def step(x):
        gc.collect()
        loader.submit(torch.cuda.Stream().synchronize).result()
        return x + 1

    with ThreadPoolExecutor(1) as loader:
        for _ in range(2):
            captured = torchweld.CapturedStep(lambda x: step(x) if torch.cuda.is_current_stream_capturing() else x + 1)
            captured.itself = captured  # So that only the collector frees its graph.
            assert [captured(torch.ones((), device=DEVICE)).item() for _ in range(3)] == [2, 2, 2]
