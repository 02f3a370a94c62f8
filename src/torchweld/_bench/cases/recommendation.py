"""Embedding bags, the dot interaction, and the update of many tables."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional, nn, optim
from torchweld._bench.accuracy import check_error
from torchweld._bench.benchmark import OURS, Benchmark, Run, op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import autocast_dtype

TABLES, TABLE_ROWS, WIDTH, BATCH = 26, 400_000, 128, 65536


def skewed_ids(rows: int, *shape: int, device: torch.device) -> Tensor:
    return (torch.rand(shape, device=device) ** 8 * rows).long().clamp(max=rows - 1)


def _bag_inputs(make: Maker, bags: int, length: int, rows: int, width: int) -> Inputs:
    return {
        "weight": make(rows, width),
        "input": skewed_ids(rows, bags * length, device=make.device),
        "offsets": F.pad(make.integers(bags * length + 1, max(bags - 1, 0)).sort().values, (1, 0))[:bags],
        "per_sample_weights": make(bags * length),
    }


def _plain_bags(drop: Drop, weight: Tensor, input: Tensor, offsets: Tensor, per_sample_weights: Tensor) -> Tensor:
    if weight.is_cuda and weight.dtype == torch.bfloat16:  # Torch has no gradient for these weights there.
        return _plain_bags(drop, weight.float(), input, offsets, per_sample_weights.float()).bfloat16()
    return F.embedding_bag(input, weight, offsets, mode="sum", per_sample_weights=per_sample_weights)


def _interaction_inputs(make: Maker, batch: int, count: int, width: int) -> Inputs:
    return {"features": make(batch, count, width, std=width**-0.25)}


def _plain_interaction(drop: Drop, features: Tensor) -> Tensor:
    features = features.to(autocast_dtype(features) or features.dtype)
    rows, columns = torch.tril_indices(features.shape[1], features.shape[1], -1, device=features.device)
    padding = features.new_zeros(len(features), -(features.shape[2] + len(rows)) % 8)
    return torch.cat([features[:, 0], torch.bmm(features, features.mT)[:, rows, columns], padding], 1)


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


CASES = [
    Case(
        "embedding_bag",
        _bag_inputs,
        functools.partial(functional.embedding_bag, mode="sum"),
        _plain_bags,
        [(4, 2, 5, 64), (7, 4, 30, 301)],
    ),
    Case(
        "dot_interaction",
        _interaction_inputs,
        functional.dot_interaction,
        _plain_interaction,
        [(2, 5, 16), (2, 27, 139)],
        True,
    ),
]
BENCHMARKS = [
    op_benchmark(
        "interaction", "dot interaction, 65536 x 27 x 128, fp16", CASES[1], (BATCH, 27, WIDTH), {}, torch.float16,
        bytes=2 * BATCH * (3 * 27 * WIDTH + 2 * 480),
    ),
    op_benchmark(
        "embedding-bag", "65536 weighted bags of 20 skewed ids, 400000 x 128, dense gradient, fp16", CASES[0],
        (BATCH, 20, TABLE_ROWS, WIDTH), {}, torch.float16,
    ),
    Benchmark(
        "embedding-sgd", "26 fp32 tables of 400000 x 128, batch 65536, skewed ids, fp16 output, with the update",
        _check_tables, _table_contenders,
    ),
]  # fmt: skip
