"""DeepSpeed's LAMB and transformer layer, against its formulas in float64."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same, randn, with_gradients

from torchweld.compat.deepspeed import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer, FusedLamb

SETTINGS = {
    "hidden_size": 16, "heads": 2, "attn_dropout_ratio": 0.5, "hidden_dropout_ratio": 0.5, "num_hidden_layers": 8,
    "initializer_range": 0.3,
}  # fmt: skip


def lamb_step(p, g, m, v, step, inside):
    m.lerp_(g, 0.2)
    v.lerp_(g * g, 0.05)
    update = m / ((v + 0.01).sqrt() if inside else v.sqrt() + 0.01) + 0.1 * p
    ratio = (p.norm() / update.norm()).clamp(0.2, 3.0) if p.any() else 1.0
    p -= 0.1 * math.sqrt(1 - 0.95**step) / (1 - 0.8**step) * ratio * update
    return float(ratio)


@pytest.mark.parametrize("inside", [False, True])
def test_lamb_goes_on_from_deepspeeds_state_with_handed_gradients(inside, backend):
    params = [(randn(size) * spread).requires_grad_() for size, spread in ((5, 30.0), (4, 0.01), (3, 0.0))]
    state = {
        i: {"step": 2 + i, "exp_avg": randn(len(p)), "exp_avg_sq": randn(len(p)).abs()} for i, p in enumerate(params)
    }
    group = {
        "lr": 0.1, "bias_correction": True, "betas": (0.8, 0.95), "eps": 0.01, "weight_decay": 0.1,
        "max_grad_norm": 2.0, "max_coeff": 3.0, "min_coeff": 0.2,
    }  # fmt: skip
    optimizer = FusedLamb([{"params": params[:2]}, {"params": params[2:]}], eps_inside_sqrt=inside)
    optimizer.load_state_dict({"state": state, "param_groups": [{**group, "params": keys} for keys in ([0, 1], [2])]})
    grads, outs = ([randn(len(param), dtype=torch.float16) for param in params] for _ in range(2))
    exact = [param.detach().double() for param in params]
    ratios = [
        lamb_step(
            p, g.double() / divisor, entry["exp_avg"].double(), entry["exp_avg_sq"].double(), entry["step"] + 1, inside
        )
        for p, g, divisor, entry in zip(exact, grads, (16, 16, 4), state.values(), strict=True)
    ]
    optimizer.step(grads=[grads[:2], grads[2:]], output_params=outs, scale=4.0, grad_norms=[32.0, [1.0]])
    torch.testing.assert_close(params, [p.float() for p in exact])
    assert_same(outs, [param.half() for param in params])
    assert optimizer.get_lamb_coeffs() == pytest.approx(ratios) == [3.0, 0.2, 1.0]
    assert [entry["step"] for entry in optimizer.state_dict()["state"].values()] == [3, 4, 5]
    with pytest.raises(TypeError, match="needs grad_norms"):
        optimizer.step(grads=grads)


def test_lamb_adapts_with_no_decay_and_takes_the_parameters_own_gradients(backend):
    param = torch.tensor([3.0, -4.0], device=DEVICE, requires_grad=True)
    param.grad = torch.ones_like(param)
    param, optimizer = copy.deepcopy((param, FusedLamb([param], 0.1, bias_correction=False, betas=(0.0, 0.0))))
    optimizer.step()
    assert param.tolist() == pytest.approx([3 - 0.5 / math.sqrt(2), -4 - 0.5 / math.sqrt(2)])


def plain_layer(layer, x, mask):
    w = {name: value.double() for name, value in layer.named_parameters()}

    def attention(x):
        q, k, v = F.linear(x, w["attn_qkvw"], w["attn_qkvb"]).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        context = (q @ k.mT / math.sqrt(8) + mask).softmax(-1) @ v
        return F.linear(context.transpose(1, 2).flatten(2), w["attn_ow"], w["attn_ob"])

    def feed_forward(x):
        return F.linear(
            F.gelu(F.linear(x, w["inter_w"], w["inter_b"]), approximate="tanh"), w["output_w"], w["output_b"]
        )

    def norm(x, prefix):
        return F.layer_norm(x, (16,), w[prefix + "w"], w[prefix + "b"], 1e-12)

    if layer.config.pre_layer_norm:
        x = x + attention(norm(x, "norm_"))
        return x + feed_forward(norm(x, "attn_n"))
    x = norm(x + attention(x), "attn_n")
    return norm(x + feed_forward(x), "norm_")


@pytest.mark.parametrize(("pre", "saves_memory"), [(True, False), (False, True)])
def test_the_layer(pre, saves_memory, backend):
    savings = dict.fromkeys(("normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"), saves_memory)
    layer = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**SETTINGS, **savings, pre_layer_norm=pre))
    for param in layer.to(DEVICE).eval().parameters():
        param.data += 0.1 * torch.randn_like(param)
    x, mask = randn(2, 5, 16, grad=True), -10000.0 * (randn(2, 1, 1, 5) > 0.5)
    inputs = x, *layer.parameters()
    actual, expected = (
        with_gradients(out.float(), *inputs) for out in (layer(x, mask), plain_layer(layer, x.double(), mask))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(layer.train()(x, mask), actual[0])


def test_both_generations_of_signature(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")
    old = DeepSpeedTransformerConfig(4, 128, 16, 2, 0.0, 0.0, 8, 0.3, -1, 7, True, False)
    new = DeepSpeedTransformerConfig(4, 16, 64, 2, 0.0, 0.0, 8, 0.3, 1e-12, -1, 7, True, False)
    assert vars(old) == {**vars(new), "max_seq_length": 128} and not new.pre_layer_norm
    with pytest.raises(TypeError, match="by name"):
        DeepSpeedTransformerConfig(4, 128, 512, 2)
    shapes = [(16, 16)] * 4 + [(16,), (64, 16), (16, 64), (16,)]
    weights, biases = [randn(*shape) for shape in shapes], [randn(shape[0]) for shape in shapes]
    new.return_tuple = True
    first, second = DeepSpeedTransformerLayer(3, old, weights, biases), DeepSpeedTransformerLayer(new, weights, biases)
    assert list(first.state_dict())[::2] == ["attn_qkvw", "attn_ow", "attn_nw", "inter_w", "output_w", "norm_w"]
    assert_same([first.attn_qkvw[16:32], first.attn_nb], [weights[1], biases[4]])
    assert first.config.layer_id == 3 and old.layer_id == -1 and not first.attn_qkvb.any()
    x = randn(2, 3, 16)
    torch.testing.assert_close((first(input=x, input_mask=torch.zeros_like(x[:, None, None, :, 0])),), second(x))
    with pytest.raises(NotImplementedError, match="head mask"):
        second(x, None, randn(2))
    with pytest.raises(ValueError, match="mask must be"):
        second(x, randn(2, 1, 3, 3))


@pytest.mark.parametrize(("encoding", "rank", "shrinks"), [("utf-8-sig", 0, 4), ("utf-16", -1, 1)])
def test_settings_from_a_file_and_the_initial_spread(encoding, rank, shrinks, tmp_path):
    (tmp_path / "layer.json").write_text(json.dumps({**SETTINGS, "local_rank": rank, "note": "ours"}), encoding)
    layer = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig.from_json_file(tmp_path / "layer.json"))
    assert [layer.inter_w.std().item(), layer.output_w.std().item()] == pytest.approx([0.3, 0.3 / shrinks], rel=0.1)
    assert layer.config.note == "ours" and layer.norm_w.eq(1).all() and not layer.inter_b.any()
