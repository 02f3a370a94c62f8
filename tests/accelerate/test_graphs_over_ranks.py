"""Packing and graphs under DDP and FSDP2."""

import copy
import warnings

import pytest
import torch
from layer_support import ran
from rank_support import mesh_of, on_ranks, place
from support import DEVICE
from test_graphs import Net, batch
from torch.distributed.fsdp import fully_shard

import torchweld
from torchweld._accelerate import unit


@on_ranks(2)
def test_ddp_gets_gradients_layer_by_layer_and_fsdp2_runs_uncaptured(group):
    import cpu_graphs

    rank, ranks = place(group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHWELD_BACKEND", "torch" if DEVICE.type == "cpu" else "triton")
        if DEVICE.type == "cpu":
            patch.setattr(unit, "use_kernels", lambda tensor: True)
            cpu_graphs.install(patch)
        torch.manual_seed(0)
        plain, batches = Net().eval(), [batch(8 + index) for index in range(ranks)]
        replicated, sharded = (torchweld.accelerate(copy.deepcopy(plain), pack=True, graphs=True) for _ in "12")
        (sum(plain(*inputs) for inputs in batches) / ranks).backward()
        wrapped, arrivals = torch.nn.parallel.DistributedDataParallel(replicated, process_group=group), []
        for module in (*sharded.layers, sharded):
            fully_shard(module, mesh=mesh_of(group))
        for layer in replicated.layers:
            layer.out.weight.register_post_accumulate_grad_hook(lambda _: arrivals.append(batches[rank][0].grad))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for model in (wrapped, sharded) * 2:
                model.zero_grad()
                batches[rank][0].grad = None
                model(*batches[rank]).backward()
    assert [str(warning.message) for warning in said if "torchweld" in str(warning.message)] == [
        "torchweld runs a layer uncaptured, because FSDP moves its weights"
    ]
    assert arrivals[:2] == [None, None]
    assert all(ran(replicated, "replayed") + ran(replicated, "packed") + ran(sharded, "packed"))
    for name, param in plain.named_parameters():
        torch.testing.assert_close(replicated.get_parameter(name).grad, param.grad, rtol=1e-3, atol=1e-5)
        local = sharded.get_parameter(name).grad.to_local()
        torch.testing.assert_close(local, param.grad.chunk(ranks)[rank], rtol=1e-3, atol=1e-5)
