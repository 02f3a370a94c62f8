"""The extension modules of NVIDIA's DLRM, imported as its package imports them."""

import importlib
import sys

import pytest
import torch
from support import DEVICE, assert_same, randn

from torchweld.compat import dlrm


@pytest.fixture
def extensions(tmp_path, monkeypatch, backend):
    (tmp_path / "dlrm" / "cuda_ext").mkdir(parents=True)
    names = "fused_embedding, sparse_gather, interaction_ampere, interaction_volta"
    (tmp_path / "dlrm" / "cuda_ext" / "__init__.py").write_text(f"from dlrm.cuda_ext import {names}")
    monkeypatch.syspath_prepend(tmp_path)
    dlrm.install()
    yield importlib.import_module("dlrm.cuda_ext")
    for name in [name for name in sys.modules if name.split(".")[0] == "dlrm"]:
        del sys.modules[name]


def test_the_gathers_and_their_uncoalesced_gradients(extensions):
    weight, offsets, upstream = randn(9, 5), torch.tensor([0, 2, 9], device=DEVICE), randn(3, 2, 5).half()
    ids = torch.tensor([[1, 6], [1, 0], [0, 6]], device=DEVICE)
    rows, fused, gather = ids + offsets[:-1], extensions.fused_embedding, extensions.sparse_gather
    assert_same(fused.gather_gpu_fused_fwd(weight, ids, offsets, True), weight[rows].half())
    assert_same(gather.gather_gpu_fwd(weight, rows[:, 1]), weight[rows[:, 1:]])
    grads = fused.gather_gpu_fused_bwd(weight, ids, offsets, upstream), gather.gather_gpu_bwd(upstream.float(), rows, 9)
    for grad in grads:
        assert_same((grad._indices(), grad._values()), (rows.view(1, 6), upstream.float().view(6, 5)))
    expected = weight - 0.5 * grads[0].to_dense()
    gather.gather_gpu_bwd_fuse_sgd(upstream.float(), rows, 0.5, weight)
    torch.testing.assert_close(weight, expected)


def test_the_interaction_routes_the_copied_columns_to_the_mlp(extensions):
    input, upstream, module = randn(2, 3, 4, grad=True), randn(2, 8), extensions.interaction_ampere
    pairs = (input[:, [1, 2, 2]] * input[:, [0, 0, 1]]).sum(2)
    expected = torch.cat([input[:, 0], pairs, input.new_zeros(2, 1)], 1)
    torch.testing.assert_close(module.dotBasedInteractFwd(input, input[:, 0]), expected)
    grads = torch.autograd.grad(pairs, input, upstream[:, 4:7])[0], upstream[:, :4]
    torch.testing.assert_close(module.dotBasedInteractBwd(input, upstream), grads)
