"""Benchmarks of lookups, the dot interaction and the update of many tables, and their peers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import nn, optim
from torchweld._bench.accuracy import check_error
from torchweld._bench.benchmark import OURS, Benchmark, Run, op_benchmark
from torchweld._bench.cases import CASES
from torchweld._ops.embedding.lookup.cases import skewed_ids

TABLES, TABLE_ROWS, WIDTH, BATCH = 26, 400_000, 128, 65536
MIXED_WIDTHS = 16, 32, 64, 128


def _table_stepper(
    device: torch.device, batch: int, ours: bool, dtype: torch.dtype = torch.float32
) -> tuple[Run, Tensor]:
    torch.manual_seed(0)
    tables = nn.EmbeddingTables([TABLE_ROWS * batch // BATCH] * TABLES, WIDTH, device=device, out_dtype=torch.float16)
    ids = skewed_ids(tables.num_embeddings[0], batch, TABLES, device=device)
    upstream, weight = torch.randn(batch, TABLES, WIDTH, device=device, dtype=torch.float16), tables.to(dtype).weight
    optimizer = optim.SparseSGD([weight], 1e-3, in_backward=True) if ours else torch.optim.SGD([weight], 1e-3)

    def step() -> None:
        out = tables(ids) if ours else F.embedding(ids + tables.starts[:-1], weight, sparse=True).half()
        out.backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step, weight


def _check_tables(device: torch.device) -> None:
    steppers = [_table_stepper(device, BATCH // 16, ours) for ours in (True, False)]
    steppers.append(_table_stepper(device, BATCH // 16, False, torch.float64))
    for step, _ in steppers:
        step()
    check_error("the tables after a step", *(weight.detach() for _, weight in steppers))


def _table_contenders(device: torch.device) -> dict[str, Run]:
    return {name: _table_stepper(device, BATCH, name == OURS)[0] for name in (OURS, "eager")}


def _mixed_stepper(
    device: torch.device, batch: int, ours: bool, dtype: torch.dtype = torch.float32
) -> tuple[Run, torch.nn.Module]:
    """The peer has an `EmbeddingBag` for each table, and is given each one's ids and offsets ready split."""
    torch.manual_seed(0)
    rows, widths = TABLE_ROWS * batch // BATCH, [MIXED_WIDTHS[table % len(MIXED_WIDTHS)] for table in range(TABLES)]
    tables = nn.EmbeddingTables([rows] * TABLES, widths, device=device, out_dtype=torch.float16).to(dtype)
    longest = torch.tensor([(1, 2, 6, 20, 4)[table % 5] for table in range(TABLES)], device=device)
    lengths = (torch.rand(TABLES, batch, device=device) * (longest[:, None] + 1)).long()
    offsets = F.pad(lengths.flatten().cumsum(0), (1, 0))
    ids, upstream = (
        skewed_ids(rows, int(offsets[-1]), device=device),
        torch.randn(batch, sum(widths), device=device).half(),
    )
    bags = [*zip(ids.split(lengths.sum(1).tolist()), lengths.cumsum(1) - lengths, strict=True)]
    peers = [torch.nn.EmbeddingBag.from_pretrained(table, False, mode="sum", sparse=True) for table in tables.tables]
    optimizer: torch.optim.Optimizer
    if ours:
        optimizer = optim.SparseSGD(tables.parameters(), 1e-3, in_backward=True)
    else:
        optimizer = torch.optim.SGD([peer.weight for peer in peers], 1e-3)

    def step() -> None:
        if ours:
            out = tables(ids, offsets)
        else:
            out = torch.cat([peer(*bag) for peer, bag in zip(peers, bags, strict=True)], 1).half()
        out.backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    return step, tables


def _check_mixed(device: torch.device) -> None:
    contenders = (True, torch.float32), (False, torch.float32), (False, torch.float64)
    steppers = [_mixed_stepper(device, BATCH // 16, ours, dtype) for ours, dtype in contenders]
    for step, _ in steppers:
        step()
    flat = (torch.nn.utils.parameters_to_vector(tables.parameters()).detach() for _, tables in steppers)
    check_error("the tables after a step", *flat)


def _mixed_contenders(device: torch.device) -> dict[str, Run]:
    return {name: _mixed_stepper(device, BATCH, name == OURS)[0] for name in (OURS, "eager")}


BENCHMARKS = [
    op_benchmark(
        "index-mul", "2000000 of 100000 rows of 64, times factors", CASES["index_mul_2d"], (2_000_000, 100_000, 64),
        {}, bytes=10 * 2_000_000 * 64,
    ),
    op_benchmark(
        "interaction", "dot interaction, 65536 x 27 x 128, fp16", CASES["dot_interaction"], (BATCH, 27, WIDTH), {},
        torch.float16, bytes=2 * BATCH * (3 * 27 * WIDTH + 2 * 480),
    ),
    op_benchmark(
        "embedding-bag", "65536 weighted bags of 20 skewed ids, 400000 x 128, dense gradient, fp16",
        CASES["embedding_bag"], (BATCH, 20, TABLE_ROWS, WIDTH), {}, torch.float16,
    ),
    Benchmark(
        "embedding-sgd", "26 fp32 tables of 400000 x 128, batch 65536, skewed ids, fp16 output, with the update",
        _check_tables, _table_contenders,
    ),
    Benchmark(
        "embedding-mixed",
        "26 fp32 tables of 400000 x 16 to 128, batch 65536, ragged bags of 0 to 20 skewed ids, with the update",
        _check_mixed, _mixed_contenders,
    ),
]  # fmt: skip
