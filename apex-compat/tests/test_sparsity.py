"""`apex.contrib.sparsity`."""

import pytest
import torch
from oracles import assert_close, saved_and_loaded
from support import DEVICE, assert_same, randn
from torch import nn

from apex import amp
from apex.contrib.sparsity import ASP, create_mask
from apex.contrib.sparsity.permutation_search_kernels import accelerated_search_for_good_permutation
from apex.optimizers import FusedAdam

pytestmark = pytest.mark.usefixtures("reference")


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8)).to(DEVICE)


def kept(weight):
    return weight.abs().unflatten(1, (-1, 4)).topk(2, 2).values.sum()


def test_masks_run_along_input_channels():
    weight = randn(3, 8, 2, 2, dtype=torch.float16)
    mask = create_mask(weight)
    assert mask.dtype == weight.dtype and mask.unflatten(1, (2, 4)).sum(2).eq(2).all()
    assert_close((weight * mask).float().abs().sum(), kept(weight.float()))
    both = create_mask(randn(4, 4), "m4n2_2d_best")
    assert both.sum(0).eq(2).all() and both.sum(1).eq(2).all()
    assert create_mask(torch.tensor([1.0, 4, 3, 2, 1], device=DEVICE)).tolist() == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("amp_first", [False, True])
def test_pruned_weights_stay_zero_under_o2_and_checkpoints_hold_the_masks(amp_first):
    def start():
        model = network()
        optimizer = FusedAdam(model.parameters(), 0.01)
        for with_amp in (amp_first, not amp_first):
            if with_amp:
                amp.initialize(model, optimizer, opt_level="O2", loss_scale=8.0)
            else:
                ASP.init_model_for_pruning(model, verbosity=0, allow_recompute_mask=True, allow_permutation=False)
                ASP.init_optimizer_for_pruning(optimizer)
        return model, optimizer

    model, _ = start()
    dense = model[2].weight.clone()
    assert not ASP.is_sparsity_enabled()
    ASP.compute_sparse_masks()
    state = saved_and_loaded(model.state_dict())
    assert {name for name in state if "mma" in name} == {"2.__weight_mma_mask", "2.__weight_mma_pruned_p"}
    model, optimizer = start()
    model.load_state_dict(state)
    with amp.scale_loss(model(randn(32, 6)).square().mean(), optimizer) as loss:
        loss.backward()
    optimizer.step()
    mask, master = state["2.__weight_mma_mask"].to(DEVICE), optimizer.param_groups[0]["params"][2]
    for values in (model[2].weight, master, optimizer.state[master]["exp_avg"]):
        assert not values[~mask].any() and values[mask].any()
    assert ASP.is_sparsity_enabled()
    ASP.restore_pruned_weights()
    assert_same(model[2].weight[~mask], dense[~mask])
    assert not ASP.is_sparsity_enabled()


def test_reordering_keeps_the_function_and_more_magnitude():
    model, x = network(), randn(4, 6)
    expected, before = model(x), kept(model[2].weight)
    ASP.init_model_for_pruning(model, verbosity=0, allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    assert model[2].weight.abs().sum() > before + 1e-3
    ASP.restore_pruned_weights()
    assert_close(model(x), expected)
    weight = randn(8, 16)
    order = accelerated_search_for_good_permutation(weight.cpu().numpy(), {"strategy": "progressive channel swap"})
    assert sorted(order) == list(range(16)) and kept(weight[:, order]) > kept(weight)


def test_a_model_with_no_known_input_is_pruned_in_its_order_with_a_warning():
    model = nn.MultiheadAttention(16, 2).to(DEVICE)
    with pytest.warns(UserWarning, match="run the model once"):
        ASP.prune_trained_model(model, torch.optim.SGD(model.parameters()))
    assert all((weight == 0).float().mean() == 0.5 for weight in (model.in_proj_weight, model.out_proj.weight))
    with pytest.raises(RuntimeError, match="allow_recompute_mask"):
        ASP.compute_sparse_masks()
