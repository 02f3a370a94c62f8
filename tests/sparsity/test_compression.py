"""A pruned model on sparse tensor cores. With no GPU, a dense product stands in for cuSPARSELt's."""

import copy
import warnings

import pytest
import torch
from support import DEVICE, randn
from torch import nn

import torchweld
from torchweld import sparsity
from torchweld.sparsity import _linear

pytestmark = pytest.mark.filterwarnings("ignore:.*(slower at|prototype stage|export leaves out)")
CLOSE = {"rtol": 1e-2, "atol": 1e-2}


class Compressed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def detach(self):
        return self

    @property
    def packed(self):
        return self.as_subclass(torch.Tensor)


@pytest.fixture(autouse=True)
def sparse_cores(monkeypatch):
    def product(packed, columns, bias, transpose_result, alg_id):
        assert columns.shape[1] % 8 == 0
        out = nn.functional.linear(columns.t(), packed, bias)
        return out if transpose_result else out.t().contiguous()

    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda weight: weight.as_subclass(Compressed))
        monkeypatch.setattr(torch, "_cslt_sparse_mm", product)
        monkeypatch.setattr(_linear, "fastest_way", lambda *_: (_linear.Choice(1.0, 0), 2.0))


def pruned(model):
    pruner = sparsity.Pruner(model.to(DEVICE, torch.float16).eval())
    pruner.prune()
    return pruner, model, copy.deepcopy(model)


def perceptron():
    return nn.Sequential(nn.Linear(64, 80), nn.GELU(), nn.Linear(80, 64, bias=False))


@pytest.mark.parametrize("algorithm", [0, 1])
def test_a_compressed_model_gives_the_pruned_ones_results_for_any_batch(algorithm, poison):
    pruner, model, dense = pruned(perceptron())
    assert list(pruner.compress(tokens=64)) == ["0.weight", "2.weight"]
    assert (type(model[0]), type(model[2]), pruner.masks) == (sparsity.SparseLinear, sparsity.SparseLinear, {})
    model[0]._algorithm = model[2]._algorithm = algorithm
    wide = randn(3, 45, 130, dtype=torch.float16)
    unaligned = wide.flatten()[1 : 1 + 8 * 64].view(8, 64)
    for input in (wide[..., :64], wide[0, 0, :64], wide[:0, :, :64], wide[0, :8, :128:2], unaligned):
        with torch.no_grad():
            torch.testing.assert_close(out := model(input), dense(input.contiguous()), **CLOSE)
        assert out.is_contiguous()
    with torch.autocast(DEVICE.type, torch.float16):
        torch.testing.assert_close(model(wide[..., :64].float()), dense(wide[..., :64].float()), **CLOSE)


def test_a_compressed_model_refuses_to_train_and_names_bad_input():
    pruner, model, _ = pruned(perceptron())
    pruner.compress(tokens=8)
    with pytest.raises(RuntimeError, match="is for inference"):
        model(randn(2, 64, dtype=torch.float16)).sum().backward()
    with pytest.raises(ValueError, match="64 features"):
        model(randn(2, 128, dtype=torch.float16))
    with pytest.raises(TypeError, match="compressed weight's dtype"):
        model(randn(2, 64))


def test_torchs_encoder_infers_with_padding():
    pruner, model, dense = pruned(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1))
    with pytest.warns(UserWarning, match=r"1 weights stay dense.*out_proj\.weight"):
        assert len(pruner.compress(tokens=8)) == 2
    input, padding = randn(2, 5, 64, dtype=torch.float16), torch.ones(2, 5, device=DEVICE).triu(4).bool()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        outs = (encoder(input, src_key_padding_mask=padding)[~padding] for encoder in (model, dense))
        torch.testing.assert_close(*outs, **CLOSE)


def test_layers_that_would_be_slower_or_are_ours_can_stay_dense(monkeypatch):
    monkeypatch.setattr(_linear, "fastest_way", lambda layer, *_: (_linear.Choice(70, 0), layer.out_features))
    pruner, model, _ = pruned(nn.Sequential(perceptron(), torchweld.nn.TransformerLayer(64, 2, 128)))
    with pytest.warns(UserWarning) as warned:
        assert pruner.compress(only_if_faster=True) == {"0.0.weight": 80 / 70}
    assert "1 weights stay dense, since they would be slower at 8192 tokens: 0.2.weight" in [
        str(w.message) for w in warned
    ]
    assert [name for name, part in model.named_modules() if type(part) is sparsity.SparseLinear] == ["0.0"]
    assert "0.2.weight" in pruner.masks
