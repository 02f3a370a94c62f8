"""The part of every op's contract that only a GPU can show."""

import pytest
import torch
from support import assert_same, capture, maker, no_sync

from torchweld._bench.accuracy import check_case, evaluate
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker, as_tuple, leaves, map_tensors

pytestmark = pytest.mark.gpu
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
BATCHED = {name: case for name, case in CASES.items() if case.batched}


def inputs_of(case, batch=None, dtype=torch.bfloat16):
    first, *rest = case.shapes[0]
    return case.inputs(maker(dtype), batch or first, *rest)


def stepper(case, inputs):
    upstream = [torch.randn_like(out) for out in as_tuple(case.ours(**inputs))]

    def step():
        outputs = as_tuple(case.ours(**inputs))
        grads = torch.autograd.grad(outputs, list(leaves(inputs).values()), upstream) if case.gradient else []
        return [*(out.detach() for out in outputs), *grads]

    return step


@every_case
def test_more_rows_than_a_grid_axis_holds(case):
    check_case(case, inputs_of(case, case.many_rows))


@every_case
def test_repeatable_bit_for_bit(case):
    inputs = inputs_of(case, 41)
    torch.use_deterministic_algorithms(True)
    try:
        first, upstream = evaluate(case.ours, inputs)
        assert_same(evaluate(case.ours, inputs, upstream)[0], first)
    finally:
        torch.use_deterministic_algorithms(False)


@every_case
def test_no_host_sync(case):
    step = stepper(case, inputs_of(case))
    step()
    with no_sync():
        results = step()
    assert all(result.isfinite().all() for result in results)


@every_case
def test_graph_replay_equals_eager_under_the_same_seed(case):
    step = stepper(case, inputs_of(case))
    graph, captured = capture(step)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(captured, step())


@every_case
def test_runs_on_the_current_stream(case):
    inputs = inputs_of(case)
    expected, upstream = evaluate(case.ours, inputs)
    late = map_tensors(torch.zeros_like, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                late[name].detach().copy_(value.detach())
        results, _ = evaluate(case.ours, late, upstream)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


@every_case
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_its_tensors(case):
    check_case(case, case.inputs(Maker(torch.device("cuda", 1), torch.bfloat16), *case.shapes[0]))
    assert torch.cuda.current_device() == 0


@every_case
def test_inductor(case):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, fullgraph=True, options={"fallback_random": True})
    check_case(case, inputs_of(case), compiled)


@pytest.mark.parametrize("case", BATCHED.values(), ids=BATCHED)
def test_a_new_batch_size_compiles_no_kernel(case, monkeypatch):
    import triton

    evaluate(case.ours, inputs_of(case, 48))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for batch in (2, 17, 64, 1001):
        evaluate(case.ours, inputs_of(case, batch))
    assert not compiled
