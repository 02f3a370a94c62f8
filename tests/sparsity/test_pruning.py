"""2:4 masks, and keeping them through training."""

import copy
import io
import itertools

import pytest
import torch
from support import DEVICE, HALF, assert_same, channels_last, randn

from torchweld import optim, sparsity
from torchweld._core.backend import forcing_reference


@pytest.mark.parametrize("shape", [(5, 600), (3, 8, 2, 3), (0, 4)])
def test_a_1d_mask_keeps_the_largest_two_of_four_input_channels(shape, backend, poison):
    weight = channels_last(randn(*shape) * randn(*shape).mul(8).exp())
    fours = weight.abs().unflatten(1, (shape[1] // 4, 4))
    mask = sparsity.mask_2_4(weight)
    assert_same(mask, (fours >= fours.topk(2, 2).values[:, :, 1:]).flatten(1, 2))
    assert mask.stride() == weight.stride()


def test_ties_and_broken_weights_still_get_a_valid_mask(backend):
    weight = torch.tensor([[0.0] * 4, [torch.nan, 1, 2, 3], [torch.inf] * 4, [torch.nan] * 4], device=DEVICE)
    assert sparsity.mask_2_4(weight).sum(1).tolist() == sparsity.mask_2_4(weight, "2d").sum(0).tolist() == [2] * 4


def test_a_2d_mask_is_the_best_of_all_that_are_sparse_both_ways(backend, poison):
    lines = [line for line in itertools.product((0.0, 1.0), repeat=4) if sum(line) == 2]
    masks = torch.tensor(list(itertools.product(lines, repeat=4)), device=DEVICE)
    masks, weight = masks[(masks.sum(1) == 2).all(1)], randn(8, 12, 2)
    blocks = weight.view(2, 4, 3, 4, 2).permute(0, 2, 4, 1, 3)
    best = masks[(blocks.abs()[..., None, :, :] * masks).sum((-1, -2)).argmax(-1)]
    assert_same(sparsity.mask_2_4(weight, "2d"), best.permute(0, 3, 1, 4, 2).reshape(weight.shape).bool())


@pytest.mark.parametrize(("shape", "pattern"), [((8,), "1d"), ((4, 6), "1d"), ((6, 4), "2d"), ((4, 4), "3d")])
def test_a_weight_that_cannot_take_the_pattern_is_refused(shape, pattern):
    with pytest.raises(ValueError, match="must be"):
        sparsity.mask_2_4(randn(*shape), pattern)


def network():
    """Only the first weight has sizes that are pruned by default. It fills a whole chunk of the optimizer's kernel."""
    return torch.nn.Sequential(torch.nn.Linear(80, 56), torch.nn.Tanh(), torch.nn.Linear(56, 3)).to(DEVICE)


def backward(model, step):
    model.zero_grad()
    model(torch.arange(160, device=DEVICE).view(2, 80).add(step).sin().to(model[0].weight)).square().sum().backward()


OPTIMIZERS = {
    "adamw": lambda params: optim.AdamW(params, 0.01, max_grad_norm=0.1),
    "lamb": lambda params: optim.LAMB(params, 0.01),
    "novograd": lambda params: optim.NovoGrad(params, 0.01),
    "adafactor": lambda params: optim.Adafactor(params, 0.01),
    "larc": lambda params: optim.LARC(optim.SGD(params, 0.1, momentum=0.9)),
    "torch": lambda params: torch.optim.Adam(params, 0.01),
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_equals_masking_the_gradients_and_weights_by_hand(build, backend):
    ours = network()
    plain, pruner = copy.deepcopy(ours), sparsity.Pruner(ours)
    optimizers = build(ours.parameters()), build(plain.parameters())
    pruner.attach(optimizers[0])
    keep = 1
    for step in range(4):
        if step == 1:  # After a dense step, so that there is momentum under the mask.
            pruner.prune()
            keep = pruner.masks["0.weight"]
        if step == 3:
            pruner.restore()
            keep = 1
        plain[0].weight.detach().mul_(keep)
        backward(ours, step)
        backward(plain, step)
        plain[0].weight.grad.mul_(keep)
        for optimizer in optimizers:
            optimizer.step()
        plain[0].weight.detach().mul_(keep)
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())
        assert (ours[0].weight == 0).sum() == (0 if step in (0, 3) else 40 * 56)


def test_two_models_with_master_weights_share_an_optimizer(backend):
    models = network().to(HALF), network().to(HALF)
    optimizer = optim.AdamW([param for model in models for param in model.parameters()], precision="master")
    pruners = [sparsity.Pruner(model, pattern) for model, pattern in zip(models, ("1d", "2d"), strict=True)]
    for model, pruner in zip(models, pruners, strict=True):
        pruner.prune()
        pruner.attach(optimizer)
        backward(model, 0)
    optimizer.step()
    for model, pruner in zip(models, pruners, strict=True):
        assert_same(optimizer.state[model[0].weight]["master"] != 0, pruner.masks["0.weight"])
        assert model[0].weight.grad.count_nonzero() > 40 * 56


def test_saved_masks_and_pruned_values_come_back():
    model, resumed, file = network(), network(), io.BytesIO()
    dense, pruner = copy.deepcopy(model.state_dict()), sparsity.Pruner(model, keep_pruned=True)
    pruner.prune()
    pruner.prune()
    torch.save([model.state_dict(), pruner.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    resumed.load_state_dict(weights)
    second = sparsity.Pruner(resumed, keep_pruned=True)
    with pytest.raises(ValueError, match=r"0\.weight differs"):
        second.load_state_dict(state | {"masks": {"0.weight": state["masks"]["0.weight"][:8]}})
    second.load_state_dict(state)
    assert_same(second.masks, pruner.masks)
    second.restore()
    assert_same(resumed.state_dict(), dense)


def test_saved_masks_may_come_in_any_order():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)).to(DEVICE)
    pruner = sparsity.Pruner(model)
    pruner.prune()
    weights, masks = copy.deepcopy(model.state_dict()), pruner.state_dict()["masks"]
    sparsity.Pruner(model).load_state_dict({"masks": dict(reversed(masks.items())), "pruned": {}})
    assert_same(model.state_dict(), weights)


def test_which_weights_are_pruned():
    layers = {"words": torch.nn.Embedding(8, 16), "head": torch.nn.Linear(16, 8), "stem": torch.nn.Conv2d(3, 8, 1)}
    model = torch.nn.ModuleDict(layers | {"attention": torch.nn.MultiheadAttention(16, 2)})
    model.head.weight = model.words.weight
    assert sparsity.Pruner(model).names == ("attention.in_proj_weight", "attention.out_proj.weight")
    with pytest.raises(ValueError, match=r"stem\.weight must be"):
        sparsity.Pruner(model, select=lambda name, weight: True)
    with pytest.raises(ValueError, match="no weight to prune"):
        sparsity.Pruner(model.stem)


@pytest.mark.gpu
def test_exported_weights_multiply_as_the_pruned_ones_do():
    layer, input = torch.nn.Linear(128, 64, device=DEVICE, dtype=torch.float16), randn(64, 128, dtype=torch.float16)
    pruner = sparsity.Pruner(layer)
    pruner.prune()
    exported = pruner.export()["weight"]
    assert isinstance(exported, torch.sparse.SparseSemiStructuredTensor)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.nn.functional.linear(input, exported, layer.bias), layer(input), rtol=2e-3, atol=2e-3
        )


def test_export_gives_what_it_can_and_names_the_rest(monkeypatch):
    def as_on_a_gpu(weight):
        if len(weight) % 16:
            raise RuntimeError("both dimensions must be multiples of 16")
        return weight

    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", as_on_a_gpu)
    layers = torch.nn.Conv1d(16, 8, 1), torch.nn.Linear(64, 64), torch.nn.Linear(64, 1000)
    pruner = sparsity.Pruner(torch.nn.Sequential(*layers).to(DEVICE, torch.float16))
    with forcing_reference():
        pruner.prune()
    with pytest.warns(UserWarning, match=r"2\.weight cannot be exported.*\n0\.weight cannot"):
        assert list(pruner.export()) == ["1.weight"]


def test_export_refuses_a_weight_that_has_grown_back():
    pruner = sparsity.Pruner(layer := torch.nn.Linear(16, 16, device=DEVICE))
    pruner.prune()
    torch.nn.init.ones_(layer.weight)
    with pytest.raises(RuntimeError, match="no longer 2:4"):
        pruner.export()


def test_export_names_the_weight_that_torch_refuses():
    pruner = sparsity.Pruner(network().cpu().double())
    pruner.prune()
    with pytest.raises(ValueError, match=r"0\.weight cannot be exported"):
        pruner.export()
