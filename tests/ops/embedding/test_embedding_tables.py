"""Tables of several widths, shared tables, padding and unpooled bags, against torch's lookup for each feature."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from recorders import jit
from support import DEVICE, HALF, assert_same, randn
from torch.testing import assert_close

from torchweld import nn, optim

SIZES, FEATURES, PADDING, MIXED = [4, 3, 30], [2, 0, 1, 2, 0], [1, None, -1], [12, 5, 12]
BATCH = 3


def tables_of(widths=MIXED, mode="sum", **options):
    options = {"feature_tables": FEATURES, "padding_idx": PADDING} | options
    tables = nn.EmbeddingTables(SIZES, widths, mode, device=DEVICE, **options)
    for table in tables.tables:
        table.normal_()  # The padding rows too, as a loaded model may have them.
    return tables


def batch_of(form, batch=BATCH):
    """The arguments of a lookup, and each feature's ids and lengths. A ragged one has an id after its last bag."""
    length = {"one": 1, "even": 2, "long": 260}.get(form)
    lengths = torch.randint(4, (5, batch)) if length is None else torch.full((5, batch), length)
    counts = zip(FEATURES, lengths.sum(1).tolist(), strict=True)
    ids = [torch.randint(-2, 2, (count,), device=DEVICE) % SIZES[table] for table, count in counts]
    if length is None:
        arguments = F.pad(torch.cat(ids), (0, 1), value=99), F.pad(lengths.flatten().cumsum(0), (1, 0)).to(DEVICE)
    else:
        arguments = torch.stack([part.view(batch, length) for part in ids], 1).squeeze(2), None
    return arguments, ids, lengths.to(DEVICE)


def plain_tables(tables):
    """Each table, inside autograd."""
    if hasattr(tables, "weight"):
        return tables.weight.split(SIZES)
    return tables.weight_12[:4], tables.weight_5, tables.weight_12[4:]


def plain_lookup(tables, form, ids, lengths, scales=None):
    plain, side_by_side = plain_tables(tables), not isinstance(tables.embedding_dim, int)
    if tables.mode == "none":
        parts = [F.embedding(part, plain[table], PADDING[table]) for part, table in zip(ids, FEATURES, strict=True)]
        if form == "ragged":
            return F.pad(torch.cat(parts), (0, 0, 0, 1))
        parts = [part.unflatten(0, (lengths.shape[1], -1)).squeeze(1) for part in parts]
    else:
        factors = [None] * 5 if scales is None else scales[:-1].split(list(map(len, ids)))
        parts = [
            F.embedding_bag(
                part, plain[table], row.cumsum(0) - row, mode=tables.mode, padding_idx=PADDING[table],
                per_sample_weights=factor,
            )
            for part, table, row, factor in zip(ids, FEATURES, lengths, factors, strict=True)
        ]  # fmt: skip
    return torch.cat(parts, -1) if side_by_side else torch.stack(parts, 1)


def results(out, tables, *others):
    upstream = torch.linspace(-1, 2, out.numel(), device=DEVICE).view_as(out)
    return [out, *(grad.to_dense() for grad in torch.autograd.grad(out, [*tables.parameters(), *others], upstream))]


@pytest.mark.parametrize("mode", ["sum", "mean", "none"])
@pytest.mark.parametrize("form", ["one", "even", "ragged"])
@pytest.mark.parametrize("widths", [12, [12, 12, 12], MIXED], ids=["one width", "listed", "mixed"])
@pytest.mark.sampled(one_in=3)
def test_every_form_equals_torchs_modules_and_can_be_traced(widths, form, mode, backend, poison):
    tables, (arguments, ids, lengths) = tables_of(widths, mode), batch_of(form)
    if (widths, form, mode) == (MIXED, "ragged", "none"):
        with pytest.raises(ValueError, match="need tables of one width"):
            tables(*arguments)
        return
    expected = results(plain_lookup(tables, form, ids, lengths), tables)
    assert_close(results(tables(*arguments), tables), expected)
    given = tuple(argument for argument in arguments if argument is not None)
    if hasattr(torch.jit, "trace"):
        assert_close(results(torch.jit.trace(tables, given, check_trace=False)(*given), tables), expected)


@pytest.mark.parametrize(("widths", "mode"), [(MIXED, "mean"), (12, "none")])
def test_bags_longer_than_a_tile(widths, mode, poison):
    tables, (arguments, ids, lengths) = tables_of(widths, mode), batch_of("long", 1)
    expected = results(plain_lookup(tables, "long", ids, lengths), tables)
    assert_close(results(tables(*arguments), tables), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_weighted_ragged_bags_of_several_widths(sparse, backend, poison):
    tables, (arguments, ids, lengths) = tables_of(sparse=sparse), batch_of("ragged")
    scales = randn(len(arguments[0]), grad=True)
    expected = results(plain_lookup(tables, "ragged", ids, lengths, scales), tables, scales)
    assert_close(results(tables(*arguments, scales), tables, scales), expected)


@pytest.mark.parametrize("widths", [12, MIXED])
def test_a_sparse_gradient_lists_only_rows_that_learn(widths):
    tables = tables_of(widths, sparse=True)
    tables(torch.tensor([[29, 1, 2, 7, 1]], device=DEVICE)).sum().backward()
    rows = [weight.grad.coalesce().indices()[0].tolist() for weight in tables.parameters()]
    assert rows == ([[6, 14]] if widths == 12 else [[2], [11]])


def test_padding_rows_start_as_zeros_and_an_empty_batch_works(backend):
    tables = nn.EmbeddingTables(SIZES, MIXED, "mean", padding_idx=0, device=DEVICE, out_dtype=HALF)
    assert [table.any(1).tolist() for table in tables.tables] == [[False] + [True] * (rows - 1) for rows in SIZES]
    out = tables(torch.zeros(0, 3, dtype=torch.int32, device=DEVICE))
    out.sum().backward()
    assert (out.shape, out.dtype) == ((0, 29), HALF)
    assert not any(weight.grad.any() for weight in tables.parameters())


@pytest.mark.parametrize("decoupled", [False, True])
def test_rowwise_adagrad_decays_each_used_row_once(decoupled, backend, poison):
    tables, (arguments, ids, lengths) = tables_of(), batch_of("ragged", 9)
    plain, options = copy.deepcopy(tables), {"weight_decay": 0.3, "decoupled_weight_decay": decoupled}
    optimizer = optim.RowwiseAdagrad(tables.parameters(), 0.1, 0.01, 0.5, in_backward=True, **options)
    _, *grads = results(plain_lookup(plain, "ragged", ids, lengths), plain)
    out = tables(*arguments)
    out.backward(torch.linspace(-1, 2, out.numel(), device=DEVICE).view_as(out))
    for weight, before, grad in zip(tables.parameters(), plain.parameters(), grads, strict=True):
        used = grad.any(1, keepdim=True)
        grad = grad if decoupled else grad + 0.3 * before * used
        total = 0.5 + grad.square().mean(1)
        after = before * (1 - 0.03 * decoupled) - 0.1 * grad / (total.sqrt() + 0.01)[:, None]
        assert_close([weight, optimizer.state[weight]["sum"]], [after.where(used, before), total])
        assert weight.grad is None


@pytest.mark.parametrize("in_backward", [False, True])
def test_several_widths_compile(in_backward, backend):
    torch.compiler.reset()
    tables, (arguments, _, _) = tables_of(mode="mean"), batch_of("ragged")
    twin = copy.deepcopy(tables)
    for module, run in (
        (tables, torch.compile(tables, backend="aot_eager", fullgraph=backend == "triton")),
        (twin, twin),
    ):
        optimizer = optim.SparseSGD(module.parameters(), 1.0, in_backward=True) if in_backward else None
        run(*arguments).square().sum().backward()
        (optimizer or torch.optim.SGD(module.parameters(), 1.0)).step()
    assert_close(tables.state_dict(), twin.state_dict())


def test_several_widths_save_load_and_export():
    tables, (arguments, _, _), file = tables_of(), batch_of("even"), io.BytesIO()
    torch.save(tables, file)
    loaded = nn.EmbeddingTables(SIZES, MIXED, device="meta", feature_tables=FEATURES, padding_idx=PADDING)
    loaded.load_state_dict(tables.state_dict(), assign=True)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same([loaded(arguments[0]), pickled(arguments[0])], [tables(arguments[0])] * 2)
    assert_close(torch.export.export(tables, arguments[:1]).module()(arguments[0]), tables(arguments[0]))
    with pytest.raises(RuntimeError, match=r"weight_12 holds tables of \[4, 30\] rows"):
        nn.EmbeddingTables([30, 3, 4], MIXED).load_state_dict(tables.state_dict())


def test_several_widths_cannot_be_scripted_and_say_so():
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        jit().script(tables_of(MIXED, "sum"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": [8, 8]}, "embedding_dim must be one number, or one for each of the 3 tables"),
        ({"widths": [8, 0, 8]}, "rows and a width"),
        ({"feature_tables": [0, 1, 3]}, "feature_tables must name each"),
        ({"padding_idx": 3}, "3 rows of table 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tables_of(**options)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
def test_a_bad_id_names_its_table(backend):
    with pytest.raises(IndexError, match="id 3 is outside its table: table 1 has 3 rows"):
        tables_of()(torch.tensor([[3, 3, 3, 3, 3]]))


@pytest.mark.gpu
def test_a_bad_id_names_its_table_on_a_gpu():
    lookup = "nn.EmbeddingTables([9, 9, 3], [8, 4, 8], device='cuda')(torch.full((1, 3), 3, device='cuda')).cpu()"
    script = f"import torch; from torchweld import nn; {lookup}"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "an id is outside table: 2" in ended.stdout
    assert "an id is outside its table" in ended.stderr
