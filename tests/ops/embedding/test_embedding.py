"""What is particular to lookups, bags and tables. Torch's own modules are the oracle."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_same, randn, with_gradients

from torchweld import functional, nn

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
SIZES = [4, 1, 30]


def integers(values, dtype=torch.int64):
    return torch.tensor(values, device=DEVICE, dtype=dtype)


def densely(results):
    return [result.to_dense() for result in results]


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": -2},
        {"scale_grad_by_freq": True},
        {"sparse": True, "padding_idx": 0},
        {"sparse": True, "max_norm": 2.0},
    ],
)
def test_a_lookup_follows_torch(options, backend, poison):
    weight, ids = randn(6, 20), torch.randint(6, (2, 3, 5), device=DEVICE)
    modules = [library.Embedding.from_pretrained(weight.clone(), False, **options) for library in (nn, torch.nn)]
    ours, theirs = (with_gradients(module(ids), module.weight) for module in modules)
    assert ours[1].layout == theirs[1].layout
    torch.testing.assert_close(densely(ours), densely(theirs))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "mean", "padding_idx": 2},
        {"mode": "mean", "sparse": True, "include_last_offset": True},
        {"mode": "max", "padding_idx": 2},
        {"mode": "sum", "sparse": True, "padding_idx": 2},
    ],
)
def test_bags_follow_torch(options, ragged, backend, poison):
    weight, ids = randn(6, 20), integers([[2, 2, 2], [0, 5, 0], [1, 2, 3], [4, 4, 1]], torch.int32)
    arguments = [ids, None]
    if ragged:
        arguments = [
            ids.flatten(),
            integers([0, 0, 3, 4, 4, 11, 12][: 6 + ("include_last_offset" in options)], torch.int32),
        ]
    scales = [randn(*arguments[0].shape, grad=True)] if options["mode"] == "sum" else []
    modules = [library.EmbeddingBag.from_pretrained(weight, False, **options) for library in (nn, torch.nn)]
    ours, theirs = (with_gradients(module(*arguments, *scales), module.weight, *scales) for module in modules)
    assert ours[1].layout == theirs[1].layout
    torch.testing.assert_close(densely(ours), densely(theirs))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_longer_than_a_tile(mode, poison):
    weight, ids, offsets = randn(6, 128, grad=True), torch.randint(6, (70,), device=DEVICE), integers([0, 3, 3, 35])
    scales = [randn(70, grad=True)] if mode == "sum" else []
    options = {"mode": mode, "padding_idx": 2, "per_sample_weights": next(iter(scales), None)}
    bags = (library.embedding_bag(ids, weight, offsets, **options) for library in (functional, F))
    torch.testing.assert_close(*(with_gradients(out, weight, *scales) for out in bags))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_id_and_of_none(mode, backend, poison):
    weight, ids = randn(6, 9, grad=True), integers([[3], [0], [3]])
    results = (with_gradients(library.embedding_bag(ids, weight, mode=mode), weight) for library in (functional, F))
    torch.testing.assert_close(*results)
    assert not any(map(torch.any, with_gradients(functional.embedding_bag(ids[:, :0], weight, mode=mode), weight)))


def test_a_jagged_tensor_is_its_bags():
    weight, offsets, ids = randn(6, 9), integers([0, 1, 4]), integers([5, 0, 1, 1])
    jagged = torch.nested.nested_tensor_from_jagged(ids, offsets)
    torch.testing.assert_close(functional.embedding_bag(jagged, weight), F.embedding_bag(ids, weight, offsets[:-1]))


@pytest.mark.kernels
@pytest.mark.parametrize("counts", [[700], [16, 16, 1, 15, 33, 31, 64, 2, 300], [1] * 40 + [17] * 9])
def test_runs_of_any_length_are_summed_once_in_fp32(counts, poison):
    ids = torch.arange(len(counts), device=DEVICE).repeat_interleave(integers(counts))
    ids, weight = ids[torch.randperm(len(ids))], randn(len(counts) + 1, 8, dtype=HALF, grad=True)
    upstream = torch.randint(-5, 60, (len(ids), 8), device=DEVICE).to(HALF)
    functional.embedding(ids, weight).backward(upstream)
    assert_same(weight.grad, torch.zeros_like(weight).float().index_add(0, ids, upstream.float()).to(HALF))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("form", ["one", "even", "ragged"])
def test_tables_equal_one_bag_module_each(form, mode, backend, poison):
    tables = nn.EmbeddingTables(SIZES, 12, mode, device=DEVICE, hash_ids=True)
    lengths = torch.randint(4, (3, 5)) if form == "ragged" else torch.full((3, 5), 1 if form == "one" else 2)
    ids = [torch.randint(-(2**40), 2**40, (int(row.sum()),), device=DEVICE) for row in lengths]
    if form == "ragged":
        out = tables(torch.cat(ids), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(DEVICE))
    else:
        out = tables(torch.stack([part.view(5, -1) for part in ids], 1).squeeze(2))
    expected = [
        F.embedding_bag(part % len(table), table, (row.cumsum(0) - row).to(DEVICE), mode=mode)
        for part, table, row in zip(ids, tables.weight.split(SIZES), lengths, strict=True)
    ]
    torch.testing.assert_close(*(with_gradients(result, tables.weight) for result in (out, torch.stack(expected, 1))))


def test_tables_made_on_the_meta_device_work_once_they_have_weights():
    source, ids = nn.EmbeddingTables(SIZES, 8, device=DEVICE, out_dtype=HALF), integers([[3, 0, 29]])
    first, second = (nn.EmbeddingTables(SIZES, 8, device="meta", out_dtype=HALF) for _ in range(2))
    first.to_empty(device=DEVICE).weight.detach().copy_(source.weight)
    second.load_state_dict(source.state_dict(), assign=True)
    assert_same([first(ids), second(ids)], [source.weight[[3, 4, 34]].to(HALF)[None]] * 2)


@on_cpu
@pytest.mark.parametrize("ids", [[4, 0, 0], [0, -1, 0], [0, 0, 30]])
def test_an_id_outside_its_own_table_is_reported(ids, backend):
    with pytest.raises(IndexError, match="outside its table"):
        nn.EmbeddingTables(SIZES, 8)(integers([ids]))


@on_cpu
@pytest.mark.kernels
def test_until_the_assert_fires_a_bad_id_touches_no_row(monkeypatch):
    monkeypatch.setattr("torchweld._ops.embedding.lookup.kernels.place_ids", lambda *_: None)
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_assert", lambda *_: None)
    tables = nn.EmbeddingTables(SIZES, 8)
    out, grad = with_gradients(tables(integers([[4, -1, 2**33]])), tables.weight)
    assert not out.any()
    assert not grad.any()


@on_cpu
@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9]])
def test_bad_offsets_are_reported(offsets, backend):
    with pytest.raises(ValueError, match="offsets must rise"):
        functional.embedding_bag(integers([0, 1, 2, 3]), randn(4, 8), integers(offsets))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_a_table_past_two_to_the_31_weights():
    from torchweld.optim import SparseSGD

    tables = nn.EmbeddingTables([2**24, 9], 128, device=DEVICE, dtype=torch.bfloat16)
    before, ids = tables.weight[-9:].detach().clone(), integers([[2**24 - 1, 8]])
    SparseSGD(tables.parameters(), 1.0, in_backward=True)
    out = tables(ids)
    out.sum().backward()
    assert_same(out[0, 1], before[8])
    assert_same(tables.weight[-9:], torch.cat([before[:8], before[8:] - 1]))


@pytest.mark.parametrize(("count", "width", "itself"), [(1, 3, False), (4, 20, True), (70, 8, True)])
def test_the_interaction_lists_each_pair_once(count, width, itself, backend, poison):
    features, dense = randn(2, count, width, grad=True), randn(2, width, grad=True)
    vectors, layer = torch.cat([dense[:, None], features], 1).double(), nn.DotInteraction(self_interaction=itself)
    high, low = zip(*((i, j) for i, j in itertools.product(range(count + 1), repeat=2) if j < i + itself), strict=True)
    expected = torch.cat([dense, (vectors[:, list(high)] * vectors[:, list(low)]).sum(2).float()], 1)
    expected = F.pad(expected, (0, -expected.shape[1] % 8))
    results = (with_gradients(out, features, dense) for out in (layer(features, dense=dense), expected))
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)
    assert layer.out_features(count + 1, width) == expected.shape[1]
