"""Tables dealt out to ranks, against the same tables on one."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import Traffic, kernels_in_full_run, on_ranks, place, uneven
from support import DEVICE, assert_same, randn
from torch.testing import assert_close

from torchweld import nn, optim
from torchweld.distributed import ShardedEmbeddingTables, place_tables

ROWS = [5, 9, 2]  # Four ranks leave one with no table.


def twins(group, placement=None, **options):
    plain = nn.EmbeddingTables(ROWS, 3, device=DEVICE, hash_ids=True, **options)
    ours = ShardedEmbeddingTables(
        ROWS, 3, process_group=group, placement=placement, device=DEVICE, hash_ids=True, **options
    )
    ours.load_state_dict(plain.state_dict())
    torch.manual_seed(1)  # Each rank has drawn another count of weights.
    return ours, plain


def ragged(ids, scales, lengths):
    """The first `lengths` of each bag, table by table."""
    kept = (torch.arange(ids.shape[2], device=DEVICE) < lengths[..., None]).transpose(0, 1)
    offsets = torch.nn.functional.pad(lengths.T.flatten().cumsum(0), (1, 0))
    return ids.transpose(0, 1)[kept], offsets, scales.transpose(0, 1)[kept]


FORMS = {
    "one id": lambda ids, scales, lengths: (ids[..., 0],),
    "bags": lambda ids, scales, lengths: (ids.int(), None, scales),
    "ragged": ragged,
}


@pytest.mark.parametrize("form", FORMS)
@on_ranks()
def test_equals_one_process(group, form):
    ranks, (sizes, own) = place(group)[1], uneven(group, 6)
    ours, plain = twins(group, [ranks - 1, 0, ranks - 1] if form == "ragged" else None)
    ids, lengths = torch.randint(20, (6, 3, 2), device=DEVICE), torch.randint(3, (6, 3), device=DEVICE)
    scales, upstream = randn(6, 3, 2, grad=True), randn(6, 3, 3)
    own_scales = scales.detach()[own].requires_grad_()
    out = ours(*FORMS[form](ids[own], own_scales, lengths[own]), batch_sizes=sizes if form == "bags" else None)
    expected = plain(*FORMS[form](ids, scales, lengths))
    out.backward(upstream[own] * ranks), expected.backward(upstream)
    assert_close(out, expected[own])
    if form != "one id":
        assert_close(own_scales.grad, scales.grad[own] * ranks)
    for tables in (ours, plain):
        torch.optim.SGD(tables.parameters(), lr=1.0).step()
    assert_close(ours.whole_weight(), plain.weight.cpu())


@on_ranks(2, 4)
def test_widths_shared_tables_padding_and_unpooled_bags(group):
    ranks, (_, own) = place(group)[1], uneven(group, 6)
    ids, lengths = torch.randint(2, (6, 4, 2), device=DEVICE), torch.randint(3, (6, 4), device=DEVICE)
    options = {"feature_tables": [1, 0, 2, 1], "padding_idx": [0, None, 1], "device": DEVICE}
    forms = [(mode, form) for mode in ("mean", "none") for form in ("bags", "ragged")]
    for widths, (mode, form) in itertools.product([3, [4, 3, 5]], forms):
        if isinstance(widths, list) and (mode, form) == ("none", "ragged"):
            continue
        torch.manual_seed(0)
        plain = nn.EmbeddingTables(ROWS, widths, mode, **options)
        ours = ShardedEmbeddingTables(ROWS, widths, mode, process_group=group, placement=[1, 0, 1], **options)
        ours.load_state_dict(plain.state_dict())
        ours.load_state_dict(ours.state_dict())
        mine, whole = (FORMS[form](ids[rows], ids[rows], lengths[rows])[:2] for rows in (own, slice(None)))
        assert_close(out := ours(*mine), plain(*mine))
        (out.square().sum() * ranks).backward(), plain(*whole).square().sum().backward()
        for tables in (ours, plain):
            torch.optim.SGD(tables.parameters(), lr=1.0).step()
        assert_close(ours.whole_state_dict(), dict(plain.cpu().state_dict()))
        state = ours.optimizer_state(optim.RowwiseAdagrad(ours.parameters()))
        assert {key.removeprefix("tables.") + ".sum" for key in ours.state_dict()} == {k for k in state if "sum" in k}


@kernels_in_full_run
@on_ranks(4)
def test_a_fused_update_resumes_at_another_world_size(group, tmp_path):
    def step(tables, rows, factor):
        (tables(ids[rows]).square().sum() * factor).backward()

    ids, (ours, plain) = torch.randint(20, (6, 3), device=DEVICE), twins(group)
    optimizer, _ = (optim.SparseAdam(tables.parameters(), lr=0.1, in_backward=True) for tables in (ours, plain))
    step(ours, uneven(group, 6)[1], 4), step(plain, slice(None), 1)
    dcp.save({"model": ours.state_dict(), "optimizer": ours.optimizer_state(optimizer)}, checkpoint_id=tmp_path)
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        ours, _ = twins(group)
        optimizer = optim.SparseAdam(ours.parameters(), lr=0.1, in_backward=True)
        state = {"model": ours.state_dict(), "optimizer": ours.optimizer_state(optimizer)}
        dcp.load(state, checkpoint_id=tmp_path, process_group=group)
        ours.load_state_dict(state["model"])
        step(ours, uneven(group, 6)[1], 2), step(plain, slice(None), 1)
        assert_close(ours.whole_weight(), plain.weight.cpu())


@on_ranks(3)
def test_an_overflow_in_one_table_lowers_every_ranks_scale(group):
    (ours, plain), scaler = twins(group), optim.GradScaler(DEVICE.type, 64.0, process_group=group)
    optimizer = optim.SparseSGD(ours.parameters(), in_backward=True, grad_scaler=scaler)
    scaler.scale(ours(torch.zeros(1, 3, dtype=torch.int64, device=DEVICE))[:, 1].sum() * torch.inf).backward()
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 32
    assert_same(ours.whole_weight(), plain.weight.cpu())


@on_ranks()
def test_bytes_sent_and_held(group):
    ranks, tables, batch, width = place(group)[1], 12, 5, 4
    ours = ShardedEmbeddingTables([7] * tables, width, process_group=group, device=DEVICE)
    with Traffic(group) as traffic:
        ours(torch.zeros(batch, tables, dtype=torch.int64, device=DEVICE), batch_sizes=[batch] * ranks).sum().backward()
    assert traffic.names == ["all_to_all"] * 3
    assert traffic.bytes == batch * tables * (8 + 2 * 4 * width) * (ranks - 1) / ranks
    assert ours.local.weight.numel() == 7 * tables * width / ranks


def test_placement_balances_rows_within_equal_counts():
    assert place_tables([100, 1, 2, 60, 50, 3], 2) == [0, 1, 0, 1, 1, 0]
    assert place_tables([1000, 1, 1, 1], 2).count(0) == 2


@on_ranks(2)
def test_bad_input(group):
    with pytest.raises(ValueError, match="placement"):
        ShardedEmbeddingTables(ROWS, 3, process_group=group, placement=[0, 1, 2])
    ours, ids = twins(group)[0], torch.zeros(2, 3, dtype=torch.int64, device=DEVICE)
    with pytest.raises(ValueError, match=r"\[batch, 3\]"):
        ours(ids[:, :2])
    with pytest.raises(ValueError, match="batch_sizes"):
        ours(ids, batch_sizes=[1, 1])
    with pytest.raises(RuntimeError, match=r"Missing.*tables"):
        ours.load_state_dict({})
    with pytest.raises(RuntimeError, match="must have shape"):
        ours.load_state_dict({key: rows[1:] for key, rows in ours.state_dict().items()})


@on_ranks(2, both_backends=False)
def test_whole_tables_of_other_sizes_are_refused(group):
    ours, other = ShardedEmbeddingTables([20, 10], 4, process_group=group), nn.EmbeddingTables([10, 20], 4)
    for module, state in [(ours, other.state_dict()), (other, {"weight": ours.whole_weight()})]:
        with pytest.raises(RuntimeError, match="holds tables of"):
            module.load_state_dict(state)
