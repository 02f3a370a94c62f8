"""Every optimizer at every precision, and the other things that hold the state of a training run."""

import functools

import torch
from saved.archive import Case, ids, wave

from torchweld import blocksparse, distributed, nn, optim, sparsity
from torchweld.compat import deepspeed

PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "master": (torch.float16, "master"),
    "remainder": (torch.bfloat16, "remainder"),
    "stochastic": (torch.bfloat16, "stochastic"),
}


def train(model, optimizer, scaler=None, ema=None, pruner=None):
    """The gradients are given, so that 16-bit products, which differ between processors, play no part."""
    for step in range(2):
        loss = sum((param * wave(*param.shape, phase=step).to(param)).sum() for param in model.parameters())
        if scaler is None:
            loss.backward()
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        if ema is not None:
            ema.update()
    scales = [] if scaler is None else [torch.tensor(scaler.get_scale())]
    return list(model.parameters()), scales, ema.averages if ema else [], pruner.masks if pruner else []


def dense_case(make, dtype=torch.float32, **others):
    def build():
        model = torch.nn.Linear(4, 3, dtype=dtype)
        return {"model": model, "optimizer": make(model.parameters())} | {
            name: other(model) for name, other in others.items()
        }

    return Case(build, train)


def sparse_case(make, dtype):
    def build():
        model = nn.EmbeddingTables([3, 4], 4, sparse=True, dtype=dtype)
        return {"model": model, "optimizer": make(model.parameters())}

    def advance(model, optimizer):
        model(ids(3, 2, 2)).backward(wave(2, 2, 4).to(dtype))
        optimizer.step()
        optimizer.zero_grad()
        return model.weight

    return Case(build, advance)


def at_each_precision(case, kind, **options):
    return {
        f"{kind.__name__}-{name}": case(functools.partial(kind, lr=0.05, precision=precision, **options), dtype)
        for name, (dtype, precision) in PRECISIONS.items()
        if case is dense_case or precision in (None, "stochastic")
    }


def pruned():
    model = torch.nn.Linear(16, 8)
    optimizer, pruner = optim.SGD(model.parameters(), 0.1), sparsity.Pruner(model, keep_pruned=True)
    pruner.prune()
    return {"model": model, "optimizer": optimizer, "pruner": pruner}


def train_pruned(model, optimizer, pruner):
    pruner.attach(optimizer)
    sparse = [tensor.clone() for tensor in train(model, optimizer)[0]]
    pruner.restore()
    dense = model.weight.clone()
    pruner.prune()
    return sparse, dense, pruner.masks


def frozen_blocks():
    model = nn.BlockSparseLinear(torch.eye(2), 8, gate="fixed")
    model.gate[0] = 0
    optimizer, ema = optim.Adam(model.parameters()), optim.EMA(model, 0.5)
    blocksparse.freeze_closed_blocks(model, optimizer, ema)
    return {"model": model, "optimizer": optimizer, "ema": ema}


OPTIMIZERS = {
    **at_each_precision(dense_case, optim.Adafactor),
    **at_each_precision(dense_case, optim.Adagrad),
    **at_each_precision(dense_case, optim.Adam, amsgrad=True),
    **at_each_precision(dense_case, optim.AdamW, max_grad_norm=1.0),
    **at_each_precision(dense_case, optim.LAMB),
    **at_each_precision(dense_case, optim.NovoGrad),
    **at_each_precision(dense_case, optim.SGD, momentum=0.9),
    **at_each_precision(sparse_case, optim.RowwiseAdagrad),
    **at_each_precision(sparse_case, optim.SparseAdam),
    **at_each_precision(sparse_case, optim.SparseSGD),
    "SparseAdam-in-backward": sparse_case(functools.partial(optim.SparseAdam, in_backward=True), torch.float32),
    "AdamW-bf16-state": dense_case(functools.partial(optim.AdamW, lr=0.05, state_dtype=torch.bfloat16)),
    "FusedLamb": dense_case(functools.partial(deepspeed.FusedLamb, lr=0.05)),
    "LARC": dense_case(lambda params: optim.LARC(optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1))),
    "EMA": dense_case(functools.partial(optim.SGD, lr=0.1), ema=lambda model: optim.EMA(model, 0.5)),
    "GradScaler": dense_case(optim.Adam, scaler=lambda _: optim.GradScaler("cpu", growth_interval=3, hysteresis=2)),
    "Pruner": Case(pruned, train_pruned),
    "frozen-blocks": Case(frozen_blocks, train),
}

# These need a process group, and cannot be pickled whole.
SHARDED = {
    **at_each_precision(dense_case, distributed.ShardedAdamW),
    "ShardedAdam": dense_case(distributed.ShardedAdam),
    "ShardedLAMB": dense_case(distributed.ShardedLAMB),
}
del SHARDED["ShardedAdamW-stochastic"]  # Its rounding depends on the count of ranks, and the test resumes on one.
