"""The sharded optimizers resume from the shards that Apex's older versions saved."""

import datetime
import functools
import pickle

import old_states
import pytest
import torch
from four_ranks import RANKS, on_ranks
from oracles import assert_close, saved_and_loaded
from torch import nn

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB


def _trained(optimizer, params):
    """The state after one more step."""
    sum((param.float() - 1).square().sum() for param in params).backward()
    optimizer.step()
    return optimizer.state_dict()["state"]


def _check_resumes(build, state, saved, dtype):
    """`saved` must do what the whole `state` does in format 2."""
    results = []
    for old in (False, True):
        params = old_states.model(state, dtype)
        optimizer = build(params)
        optimizer.load_state_dict(saved if old else {**optimizer.state_dict(), "state": state})
        results.append(_trained(optimizer, params))
    assert_close(*results, 0)
    assert results[1]["step"] == state["step"] + 1


@on_ranks
def test_distributed_adam_loads_format_1(rank):
    state = old_states.whole([(9, 20), (7,), (), (3, 30)])
    for remainders in (False, True):
        build = functools.partial(DistributedFusedAdam, store_params=not remainders, store_param_remainders=remainders)
        own = [old_states.buckets(state, rank, RANKS, remainders) for rank in range(RANKS)]
        gathered = old_states.gathered([old_states.buckets(state, rank, 3, remainders) for rank in range(3)])
        for saved in (saved_and_loaded(gathered), own[rank]):
            _check_resumes(build, state, saved, torch.bfloat16)
    optimizer = build(old_states.model(state, torch.bfloat16))
    for saved in (own[0], old_states.gathered(own[:-1])):
        with pytest.raises(ValueError, match="do not make up"):
            optimizer.load_state_dict(saved)
    with pytest.raises(pickle.UnpicklingError):
        optimizer.load_state_dict(old_states.gathered([{**own[0], "foreign": datetime.timedelta(1)}]))


@on_ranks
def test_flat_shards_load_where_the_weights_show_their_layout(rank):
    state = old_states.whole([(50, 41), (7,), (7,), (4, 30, 3, 3)])
    options = {"lr": 0.1, "dwu_num_blocks": 2, "dwu_num_chunks": 1}
    lamb, adam = (functools.partial(kind, **options) for kind in (DistributedFusedLAMB, DistributedFusedAdam))
    for build, order, ranks in [(lamb, [2, 3, 0, 1], 2), (adam, [0, 1, 2, 3], 4)]:
        _check_resumes(build, state, old_states.flat(state, order, rank % ranks, ranks, 2), torch.float16)

    params, saved = old_states.model(state, torch.float16), old_states.flat(state, [2, 3, 0, 1], rank, RANKS, 2)
    for optimizer, shard in [
        (lamb(params), old_states.flat(state, [2, 3, 0, 1], 0, RANKS, 2)),
        (lamb(params, dwu_num_blocks=4), saved),
        (lamb(params[:1] + params[2:]), saved),
        (lamb([nn.Parameter(param + 1) for param in params]), saved),
    ]:
        with pytest.raises(ValueError, match="do not match"):
            optimizer.load_state_dict(shard)

    state[2]["param"] = state[1]["param"]
    saved = old_states.flat(state, [3, 2, 1, 0], rank, RANKS, 2)
    with pytest.raises(ValueError, match="ambiguous"):
        lamb(old_states.model(state, torch.float16)).load_state_dict(saved)

    def ordered(params):
        places = dict(zip(params, [3, 2, 1, 0], strict=True))
        return lamb(params, set_param_views_to_flat_buffer=True, param_order=places)

    _check_resumes(ordered, state, saved, torch.float16)
