"""Synchronized batch norm, and norms of DTensors."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from rank_support import Traffic, mesh_of, on_ranks, place, summed, uneven, whole
from support import DEVICE, HALF, assert_same, channels_last, randn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from torchweld import functional, nn
from torchweld._core.backend import use_kernels


def batch_norms(group, channels, **options):
    plain = torch.nn.BatchNorm2d(channels, device=DEVICE, dtype=torch.float64, **options)
    for param in plain.parameters():
        torch.nn.init.normal_(param)
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain).float(), group), plain


@pytest.mark.parametrize(("axis", "fused"), [(0, True), (2, False)])
@on_ranks()
def test_batch_norm_equals_one_process(group, axis, fused):
    ours, plain = batch_norms(group, 5, momentum=0.3 if fused else None)
    ours.activation = "relu" if fused else "identity"
    input, residual, upstream = randn(3, 7, 5, 7, 3).double()
    own = (slice(None),) * axis + (uneven(group, 7)[1],)
    wholes = [tensor.requires_grad_() for tensor in (input + 3, residual)]
    parts = [
        (channels_last if fused else torch.clone)(tensor.detach()[own].float()).requires_grad_() for tensor in wholes
    ]
    expected = (plain(wholes[0]) + wholes[1]).relu() if fused else plain(wholes[0])
    expected.backward(upstream)
    with Traffic(group) as traffic:
        out = ours(parts[0], residual=parts[1] if fused else None)
        out.backward(upstream[own].float())
    assert traffic.names == ["all_gather", "all_reduce"] * (place(group)[1] > 1)
    assert_close(out, expected[own].float())
    for part, tensor in list(zip(parts, wholes, strict=True))[: 1 + fused]:
        assert_close(part.grad, tensor.grad[own].float())
    assert_close(
        [summed(param.grad, group) for param in ours.parameters()], [param.grad.float() for param in plain.parameters()]
    )
    assert_close(ours.state_dict(), copy.deepcopy(plain).float().state_dict())
    with Traffic(group) as traffic:
        assert_close(
            ours.eval()(parts[0]), (plain.eval()(wholes[0]).relu() if fused else plain.eval()(wholes[0]))[own].float()
        )
    assert traffic.calls == []


@on_ranks()
def test_batch_norm_with_one_value_a_rank_far_from_zero(group):
    rank, ranks = place(group)
    rows = 1 if ranks > 1 else 2
    ours, plain = batch_norms(group, 130, affine=False)
    input = 1000 + torch.arange(ranks * rows, device=DEVICE).view(-1, 1, 1, 1) * (
        1 + torch.rand(130, 1, 1, device=DEVICE)
    )
    own = slice(rank * rows, (rank + 1) * rows)
    # The mean of values near 1000 is rounded to 6e-5. A sum of squares would be off by 0.1.
    assert_close(ours(input[own]), plain(input.double())[own].float(), rtol=0, atol=3e-4)
    assert_close(ours.running_var, plain.running_var.float(), rtol=0, atol=3e-4)


@on_ranks(3)
def test_batch_norm_of_nothing_keeps_its_statistics(group):
    ours = nn.SyncBatchNorm(4, process_group=group, device=DEVICE)
    ours(randn(0, 4, dtype=HALF, grad=True)).sum().backward()
    assert ours.running_mean.tolist() + ours.running_var.tolist() == [0] * 4 + [1] * 4
    assert ours.weight.grad.tolist() == [0] * 4


@on_ranks(2, 4)
def test_batch_norm_bytes(group):
    ranks, ours = place(group)[1], nn.SyncBatchNorm(6, process_group=group, device=DEVICE)
    with Traffic(group) as traffic:
        ours(randn(3, 6, grad=True)).sum().backward()
    assert traffic.calls[0][1] == (ranks - 1) * (8 * 6 + 4)
    on_kernels = use_kernels(ours.weight)
    assert traffic.calls[1][1] == (16 * 6 * (ranks - 1) / ranks if on_kernels else 2 * traffic.calls[0][1])


def test_converter_keeps_parameters_activations_and_sharing(backend):
    shared = nn.BatchNorm1d(3, activation="relu")
    network = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.BatchNorm1d(3).eval(), shared)).to(DEVICE)
    before, params, input = copy.deepcopy(network), list(network.parameters()), randn(4, 3)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(network) is network
    assert network[0] is network[1][1]
    assert [type(network[0]), type(network[1][0])] == [nn.SyncBatchNorm] * 2
    assert all(new is old for new, old in zip(network.parameters(), params, strict=True))
    assert_close(network(input), before(input))
    assert_close(network.state_dict(), before.state_dict())


def test_converter_refuses_to_drop_a_forward():
    class WithActivation(torch.nn.BatchNorm1d):
        def forward(self, input):
            return super().forward(input).relu()

    network = torch.nn.Sequential(torch.nn.BatchNorm1d(3), WithActivation(3))
    with pytest.raises(TypeError, match="1 is a WithActivation"):
        nn.SyncBatchNorm.convert_sync_batchnorm(network)
    assert type(network[0]) is torch.nn.BatchNorm1d


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm])
def test_torchs_converter_warns_that_it_drops_an_activation(kind):
    with pytest.warns(UserWarning, match="drops activation='relu'"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.Sequential(kind(3, activation="relu")))
    with warnings.catch_warnings(action="error"):
        assert not hasattr(torch.nn.SyncBatchNorm.convert_sync_batchnorm(kind(3)), "qconfig")
        assert not hasattr(kind(3, activation="relu"), "qconfig")


def spread(tensor, group, placement):
    return distribute_tensor(tensor.detach(), mesh_of(group), [placement], src_data_rank=None).requires_grad_()


@pytest.mark.parametrize("axis", [0, 1])
@on_ranks()
def test_norms_of_dtensors_send_nothing(group, axis):
    tensors = [randn(*shape, grad=True) for shape in [(2, 5, 6), (2, 5, 6), (6,), (6,)]]
    sharded = [spread(tensor, group, Shard(axis) if tensor.dim() > 1 else Replicate()) for tensor in tensors]
    upstream = randn(2, 5, 6)
    with Traffic(group) as traffic:
        out, total = functional.add_layer_norm(*sharded[:2], (6,), *sharded[2:], return_sum=True)
        grads = torch.autograd.grad(out, sharded, spread(upstream, group, Shard(axis)))
    assert traffic.calls == []
    assert out.placements == total.placements == (Shard(axis),)
    expected = F.layer_norm(tensors[0] + tensors[1], (6,), *tensors[2:])
    assert_close(list(map(whole, (out, *grads))), [expected, *torch.autograd.grad(expected, tensors, upstream)])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="DTensor's own collectives are not all in gloo for GPU tensors")
@pytest.mark.parametrize("axis", [0, 1])
@on_ranks(3)
def test_a_plain_norm_module_takes_a_dtensor(group, axis):
    ours, plain, input = nn.RMSNorm(7), torch.nn.RMSNorm(7), randn(4, 7)
    out = ours(spread(input, group, Shard(axis))).full_tensor()
    out.sin().sum().backward(), plain(input).sin().sum().backward()
    assert_close([out, ours.weight.grad], [plain(input), plain.weight.grad])


@on_ranks(2)
def test_each_shard_has_its_own_dropout_mask(group):
    ones = DTensor.from_local(torch.ones(1, 64, device=DEVICE), mesh_of(group), [Shard(0)])
    _, total = functional.add_rms_norm(ones, torch.zeros_like(ones), (64,), dropout_p=0.5, return_sum=True)
    first, second = whole(total)
    assert_same(first.unique(), second.unique())
    assert not torch.equal(first, second)
