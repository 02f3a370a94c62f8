"""What the contract does not cover of ranged attention."""

import pytest
import torch
from support import DEVICE, HALF, maker

from torchweld._bench.accuracy import check_case, evaluate
from torchweld._bench.cases import CASES
from torchweld._ops.attention.ranged.api import ranged_attention
from torchweld._ops.attention.ranged.cases import document_ranges
from torchweld._ops.dense.linear.autograd import are_adjacent

DROPOUT, CAPPED = CASES["ranged_attention-dropout"], CASES["ranged_attention-causal-window-softcap"]


def inputs_with(ranges, dtype=HALF):
    return DROPOUT.inputs(maker(dtype), ranges.shape[1], 1, 2, 2, 16) | {"ranges": ranges.to(DEVICE, torch.int32)}


def documents(*ends, tokens, is_causal=False, window=None):
    return document_ranges(torch.tensor(ends), tokens, is_causal, window)


@pytest.mark.kernels
@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (False, 140)])
def test_documents_so_long_that_some_tiles_need_no_mask(is_causal, window):
    check_case(DROPOUT, inputs_with(documents(5, 300, tokens=310, is_causal=is_causal, window=window)))


@pytest.mark.kernels
def test_any_ranges_under_runs_that_hold_too_much():
    """Most queries see nearly all, so that those which do not break up the runs that need no mask."""
    start, end = torch.randint(-3, 3, (200,)), torch.randint(197, 204, (200,))
    start[[70, 150]], end[[100, 150]] = 90, 30
    runs = torch.tensor([[-(2**31)], [2**31 - 1]]).expand(2, 200)
    check_case(DROPOUT, inputs_with(torch.cat([torch.stack([start, end]), runs])))


def test_filler_rows_may_hold_anything_and_change_no_mask(backend):
    inputs = inputs_with(documents(20, 45, tokens=130))
    short = {name: value[:, :45] if name == "ranges" else value[:45] for name, value in inputs.items()}
    expected, (upstream,) = evaluate(DROPOUT.ours, short)
    for name in ("query", "key", "value"):
        inputs[name].detach()[45:] = torch.nan
    results, _ = evaluate(DROPOUT.ours, inputs, [torch.cat([upstream, inputs["query"].detach()[45:]])])
    for name, result in results.items():
        torch.testing.assert_close(result[:45], expected[name])
        assert not result[45:].any()


@pytest.mark.kernels
def test_gradients_of_a_joined_projection_lie_side_by_side():
    parts, ranges = maker(HALF)(20, 3, 2, 16).unbind(1), documents(20, tokens=20).to(DEVICE)
    out = ranged_attention(*parts, ranges, scale=0.25, dropout_p=0.2)
    assert out.is_contiguous()
    assert are_adjacent([grad.reshape(1, 20, 1, 32) for grad in torch.autograd.grad(out.sum(), parts)])


@pytest.mark.parametrize("size", [8, 24])
def test_values_of_another_size(size, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    inputs = inputs_with(documents(9, 20, tokens=22), torch.float32)
    check_case(CAPPED, inputs | {"value": maker(torch.float32)(22, 2, size)})


@pytest.mark.gpu
def test_a_graph_is_replayed_with_other_ranges():
    inputs, graph = inputs_with(documents(150, tokens=150)), torch.cuda.CUDAGraph()
    with torch.no_grad():
        CAPPED.ours(**inputs)
        with torch.cuda.graph(graph):
            out = CAPPED.ours(**inputs)
        inputs["ranges"].copy_(documents(30, 100, tokens=150, is_causal=True))
        graph.replay()
        assert torch.equal(out, CAPPED.ours(**inputs))
