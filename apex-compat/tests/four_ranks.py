"""Runs a test on four processes over gloo, with a small model whose batch they share."""

import functools

import rank_support
import torch
import torch.distributed as dist
from support import DEVICE
from torch import nn

RANKS = rank_support.WORLD


def on_ranks(body):
    """Runs `body(rank)` on every rank."""

    @functools.wraps(body)
    def with_rank(group):
        body(dist.get_rank(group))

    return rank_support.on_ranks(RANKS, both_backends=False)(with_rank)


def network(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(DEVICE, dtype)


def loss_of(model, step, rank=None):
    """A rank's two rows, or everyone's."""
    x = torch.arange(40.0, device=DEVICE).view(8, 5).mul(step + 1).sin().to(next(model.parameters()).dtype)
    return model(x if rank is None else x[2 * rank : 2 * rank + 2]).float().square().mean()


def gradients(model):
    return [param.grad for param in model.parameters()]


def replicated_pairs():
    shards, replicas = (dist.new_subgroups_by_enumeration(groups)[0] for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    return {"distributed_process_group": shards, "redundant_process_group": replicas}
