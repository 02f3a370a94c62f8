"""Norms, dense layers, softmax, rotary embedding and the losses, each against plain torch in float64."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from oracles import assert_close, scalar
from support import DEVICE, assert_same, channels_last, randn, with_gradients

import fast_layer_norm
import focal_loss_cuda
import fused_dense_cuda
import fused_layer_norm_cuda
import fused_rotary_positional_embedding as rope
import fused_weight_gradient_mlp_cuda
import generic_scaled_masked_softmax_cuda
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
import syncbn
import xentropy_cuda
from apex import fused_dense, mlp, normalization
from apex.contrib import conv_bias_relu, group_norm, index_mul_2d, xentropy
from apex.contrib.focal_loss import focal_loss
from apex.contrib.layer_norm.layer_norm import FastLayerNorm, FastLayerNormFN
from apex.normalization import fused_layer_norm as norms
from apex.transformer import AttnMaskType, functional


def leaves(*shapes):
    return [randn(*shape, grad=True) for shape in shapes]


def exactly(function, *inputs):
    """The result and the gradients in float64, and the gradient that came from above."""
    inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    return with_gradients(out, *inputs), torch.linspace(-1, 2, out.numel(), device=DEVICE).sin().view(out.shape)


def assert_agree(ours, oracle, *inputs):
    assert_close(with_gradients(ours(*inputs), *inputs), exactly(oracle, *inputs)[0])


@pytest.mark.parametrize("from_output", [False, True])
def test_the_norm_extensions(from_output, backend):
    (x, bias), shape, cuda = leaves((3, 2, 8), (2, 8)), (2, 8), fused_layer_norm_cuda
    weight = randn(2, 8).abs() + 0.5
    expected, grad = exactly(lambda x, w, b: F.layer_norm(x, shape, w, b, 0.1), x, weight, bias)
    out, mean, invvar = cuda.forward_affine(x, shape, weight, bias, 0.1)
    assert_close([mean, invvar], [x.mean((1, 2)), (x.var((1, 2), correction=0) + 0.1).rsqrt()])
    saved = (None, invvar, out) if from_output else (mean, invvar, x)
    assert_close([out, *cuda.backward_affine(grad, *saved, shape, weight, bias, 0.1, from_output)], expected)

    out, mean, invvar = cuda.forward(x, shape, 0.1)
    grad_input = cuda.backward(grad, mean, invvar, out if from_output else x, shape, 0.1, from_output)
    assert_close([out, grad_input], exactly(lambda x: F.layer_norm(x, shape, eps=0.1), x)[0])

    out, invvar = cuda.rms_forward_affine(x, shape, weight, 0.1)
    grads = cuda.rms_backward_affine(grad, invvar, out if from_output else x, shape, weight, 0.1, from_output)
    assert_close([out, *grads], exactly(lambda x, w: F.rms_norm(x, shape, w, 0.1), x, weight)[0])

    rows = x.flatten(1), weight.flatten(), bias.flatten()
    out, mean, invvar = fast_layer_norm.ln_fwd(*rows, 0.1)
    grads = fast_layer_norm.ln_bwd(
        grad.flatten(1), out if from_output else rows[0], mean, invvar, *rows[1:], from_output
    )
    assert len(grads) == 5
    assert_close([value.flatten() for value in (out, *grads[:3])], [value.flatten() for value in expected])


@pytest.mark.parametrize(
    ("function", "count", "rest"),
    [
        (norms.FusedLayerNormAffineFunction, 3, [(8,), 0.1]),
        (norms.FusedLayerNormAffineMixedDtypesFunction, 3, [(8,), 0.1, True]),
        (norms.FusedLayerNormFunction, 1, [(8,), 0.1]),
        (norms.FusedRMSNormAffineFunction, 2, [(8,), 0.1, False]),
        (norms.FusedRMSNormAffineMixedDtypesFunction, 2, [(8,), 0.1]),
        (norms.FusedRMSNormFunction, 1, [(8,), 0.1, True]),
        (FastLayerNormFN, 3, [0.1, False]),
    ],
)
def test_the_norm_functions(function, count, rest, backend):
    inputs = [randn(3, 8, grad=True), (randn(8).abs() + 0.5).requires_grad_(), randn(8, grad=True)][:count]
    oracle = F.rms_norm if "RMS" in function.__name__ else F.layer_norm
    assert_agree(lambda *ts: function.apply(*ts, *rest), lambda x, *ts: oracle(x, (8,), *ts, eps=0.1), *inputs)
    assert "memory_efficient" in inspect.getfullargspec(function.forward).args


def test_the_norm_modules_keys_dtypes_and_older_argument_order(reference):
    x, half = randn(8, 3).t(), torch.float16
    norm, rms = normalization.FusedLayerNorm(8).to(DEVICE), normalization.FusedRMSNorm([8], eps=0.1).to(DEVICE)
    assert list(norm.state_dict()) == list(FastLayerNorm(8).state_dict()) == ["weight", "bias"]
    assert list(rms.state_dict()) == ["weight"]
    assert_close([norm(x), rms(x)], [F.layer_norm(x, (8,)), F.rms_norm(x, (8,), eps=0.1)])
    assert_close(normalization.FusedLayerNorm(8, elementwise_affine=False)(x), norm(x))
    assert_same(norms.fused_layer_norm_affine(x, (8,), norm.weight, norm.bias, 1e-5), norm(x))
    assert norm(x.half()).dtype == rms.half()(x).dtype == half
    mixed = normalization.MixedFusedLayerNorm(8, sequence_parallel_enabled=False).to(DEVICE)
    assert mixed(x.half()).dtype == torch.float32 and isinstance(mixed, normalization.FusedLayerNorm)
    with torch.autocast(DEVICE.type, half):
        assert norm(x).dtype == FastLayerNorm(8).to(DEVICE)(x).dtype == half


def test_the_norms_compile_to_one_graph(backend):
    norm, x = normalization.FusedLayerNorm(8).to(DEVICE), randn(3, 8, grad=True)

    def twice(x):
        return norms.FusedLayerNormAffineFunction.apply(norm(x).sin(), norm.weight, norm.bias, (8,), 0.1, False)

    torch.compiler.reset()  # Or the other backend's graph would be used again.
    compiled = torch.compile(twice, backend="aot_eager", fullgraph=True)
    assert_close(with_gradients(compiled(x), x, norm.weight), with_gradients(twice(x), x, norm.weight))


@pytest.mark.parametrize("activation", ["none", "relu", "sigmoid"])
def test_the_mlps_function_compiles(activation):
    model, x = mlp.MLP([5, 7, 3], True, activation).to(DEVICE), randn(4, 5, grad=True)

    def run(x):
        return mlp.MlpFunction.apply(model.bias, model.activation, x, *model.weights, *model.biases)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager")
    assert_close(*(with_gradients(function(x), x, *model.weights) for function in (compiled, run)))


@pytest.mark.parametrize(("activation", "bias"), [("relu", True), ("relu", False), ("sigmoid", True), ("none", True)])
def test_the_mlp_activates_its_last_layer(activation, bias, backend):
    model, x = mlp.MLP([5, 7, 6, 3], bias, activation).to(DEVICE), randn(2, 4, 5, grad=True)
    assert list(model.state_dict())[:2] == ["weight_0", "bias_0" if bias else "weight_1"]

    def oracle(x, *parameters):
        for weight, shift in zip(parameters[:3], parameters[3:] or [None] * 3, strict=True):
            x = {"relu": F.relu, "sigmoid": F.sigmoid, "none": lambda x: x}[activation](F.linear(x, weight, shift))
        return x

    inputs = x, *model.weights, *model.biases
    assert_agree(lambda x, *_: model(x), oracle, *inputs)
    assert_agree(lambda *tensors: mlp.MlpFunction.apply(model.bias, model.activation, *tensors), oracle, *inputs)


def test_dense_layers(backend):
    model, x = fused_dense.FusedDenseGeluDense(5, 7, 3).to(DEVICE), randn(4, 5, grad=True)
    w1, b1, w2, b2 = (getattr(model, name) for name in ("weight1", "bias1", "weight2", "bias2"))

    def oracle(x, w1, b1, w2, b2):
        return F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)

    assert_agree(lambda x, *_: model(x), oracle, x, w1, b1, w2, b2)
    expected, grad = exactly(oracle, x, w1, b1, w2, b2)
    after, out, before = fused_dense_cuda.linear_gelu_linear_forward(x, w1, b1, w2, b2)
    assert_close([out, *fused_dense_cuda.linear_gelu_linear_backward(x, before, after, w1, w2, grad)], expected)
    layer = fused_dense.FusedDense(5, 3).to(DEVICE)
    assert_close(layer(x), fused_dense_cuda.linear_bias_forward(x, layer.weight, layer.bias))
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_the_weight_gradient_adds_in_fp32():
    x, grad, total = randn(2, 3, 8, dtype=torch.bfloat16), randn(2, 3, 16, dtype=torch.bfloat16), randn(16, 8)
    expected = total + torch.einsum("abo,abi->oi", grad.double(), x.double())
    fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(x, grad, total)
    assert_close(total, expected)
    with pytest.raises(ValueError, match=r"d_weight must have shape \(16, 8\)"):
        fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp16(x, grad, total.t().bfloat16())


def test_the_softmax_extensions(backend):
    x, scale, mask = randn(2, 2, 5, 5), torch.tensor([0.5])[0], (randn(2, 1, 5, 5) > 0.5).to(torch.uint8)
    mask[..., 0], future = 0, torch.ones(5, 5, device=DEVICE).triu(1)
    for module, arguments, hidden in [
        (scaled_softmax_cuda, [x], torch.zeros_like(x)),
        (scaled_masked_softmax_cuda, [x, mask], mask),
        (generic_scaled_masked_softmax_cuda, [x, mask[:1].bool()], mask[:1]),
        (scaled_upper_triang_masked_softmax_cuda, [x[0]], future),
    ]:
        expected, grad = exactly(lambda x, m=hidden: (x / 2).masked_fill(m.bool(), -1e4).softmax(-1), arguments[0])
        out = module.forward(*arguments, scale)
        assert_close([out, module.backward(grad, out, scale)], expected)
    assert not scaled_masked_softmax_cuda.forward(x, torch.ones_like(mask), scale).any()


@pytest.mark.parametrize(("kind", "queries"), [("padding", 3), ("causal", 5), ("causal", 1)])
def test_the_softmax_module_fused_or_not(kind, queries, reference):
    x, mask = (
        randn(2, 2, queries, 5, dtype=torch.float16),
        torch.ones(1, 1, queries, 5, device=DEVICE).triu(6 - queries),
    )
    for fused in (True, False):
        options = AttnMaskType[kind], fused, lambda x, mask: x.masked_fill(mask, -1e4), True, 0.5
        out = functional.FusedScaleMaskSoftmax(True, False, *options)(x, mask.bool())
        assert out.dtype == torch.float16
        assert_close(out, (x.double() / 2 - 1e4 * mask).softmax(-1), 1e-3)
    with torch.autocast(DEVICE.type, torch.float16):
        assert functional.fused_softmax.scaled_masked_softmax(x.float(), None, 1.0).dtype == torch.float16


def rotated(x, angles):
    turned, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * angles.cos() + torch.cat([-second, first], -1) * angles.sin(), rest], -1)


def test_rotary_embedding_with_tables_whose_halves_differ(backend):
    x, angles = randn(6, 2, 2, 8, grad=True), randn(7, 1, 1, 4)
    expected, grad = exactly(lambda x: rotated(x, angles[:6]), x)
    tables = angles.cos(), angles.sin()
    assert_close([rope.forward(x, angles, False), rope.backward(grad, angles, False)], expected)
    results = [rope.forward_cached(x, *tables, True), rope.backward_cached(grad, *tables, True)]
    assert_close(results, expected)
    assert all(result.transpose(0, 1).is_contiguous() for result in results)
    assert_close(with_gradients(functional.fused_apply_rotary_pos_emb(x, angles, True), x), expected)

    bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=DEVICE)
    expected, grad = exactly(lambda x: rotated(x, angles[[0, 1, 0, 1, 2, 3], 0]), x[:, 0])
    assert_close([rope.forward_thd(x[:, 0], bounds, angles), rope.backward_thd(grad, bounds, angles)], expected)

    image, rows, columns = randn(2, 2, 3, 2, 8), randn(1, 4, 1, 4), randn(1, 4, 1, 4)
    tables = rows.cos(), rows.sin(), columns.cos(), columns.sin()
    expected, grad = exactly(
        lambda x: torch.cat([rotated(x[..., :4], rows[:, :2, None]), rotated(x[..., 4:], columns[:, None, :3])], -1),
        image,
    )
    assert_close(
        [rope.forward_2d(image, *tables), rope.backward_2d(grad, *tables)], [e.flatten(1, 2) for e in expected]
    )


def test_cross_entropy_ignores_class_zero_unless_told_otherwise(backend):
    x, labels = randn(4, 9, grad=True), torch.tensor([0, 3, 8, 1], device=DEVICE)
    loss = xentropy.SoftmaxCrossEntropyLoss.apply
    options = {"reduction": "none", "label_smoothing": 0.1}
    assert_agree(lambda x: loss(x, labels, 0.1), lambda x: F.cross_entropy(x, labels, ignore_index=0, **options), x)
    assert_same(loss(x.view(2, 2, 9).half(), labels.view(2, 2)), loss(x.half(), labels).float().view(2, 2))
    labels[3] = -100
    expected, grad = exactly(lambda x: F.cross_entropy(x, labels, **options), x)
    losses, log_sums = xentropy_cuda.forward(x, labels, 0.1, False)
    assert_close([losses, xentropy_cuda.backward(grad, x, log_sums, labels, 0.1)], expected)
    assert_close(log_sums[:3], x.logsumexp(1)[:3])


@pytest.mark.parametrize(("columns", "real"), [(7, 5), (24, 11), (8, 8)])
def test_focal_loss(columns, real, backend):
    labels = torch.tensor([[0, -1, -2], [real - 1, 1 - 2**32, columns - 1]], device=DEVICE).repeat(9, 1)
    x, options = randn(18, 3, columns, grad=True), (labels, scalar(2.0), real, 0.25, 1.5, 0.2)
    x.detach()[..., real:] = torch.nan

    def oracle(x):
        x, truth = x[..., :real], (labels[..., None] == torch.arange(real, device=DEVICE)).double()
        entropy = F.binary_cross_entropy_with_logits(x, 0.8 * truth + 0.1, reduction="none")
        focus = torch.where(truth == 1, 0.25 * (1 - x.sigmoid()) ** 1.5, 0.75 * x.sigmoid() ** 1.5)
        return (entropy * focus)[labels != -2].sum() / 2

    assert_agree(lambda x: focal_loss.FocalLoss.apply(x, *options), oracle, x)
    (expected, grad), (loss, partial) = exactly(oracle, x), focal_loss_cuda.forward(x, *options)
    assert_close([loss, focal_loss_cuda.backward(grad, partial, scalar(2.0))], expected)
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match=f"Target {columns} "):
            focal_loss_cuda.forward(x, labels + 1, *options[1:])


@pytest.mark.parametrize("last", [False, True])
def test_the_stages_of_sync_batch_norm_make_a_batch_norm(last, backend):
    x, weight, bias = randn(5, 3, 2, 2) + 1, randn(3), randn(3)
    expected, grad = exactly(lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=0.1), x, weight, bias)
    if last:
        x, grad, expected[0], expected[1] = (value.movedim(1, -1).contiguous() for value in (x, grad, *expected[:2]))
    measure, reduce, backward = (
        getattr(syncbn, name + "_c_last" * last) for name in ("welford_mean_var", "reduce_bn", "batchnorm_backward")
    )
    counts = torch.tensor([8, 12], dtype=torch.int32, device=DEVICE)
    means, variances = map(torch.stack, zip(measure(x[:2]), measure(x[2:]), strict=True))
    mean, variance, inv_std = syncbn.welford_parallel(means, variances, counts, 0.1)
    assert_close(variance, x.double().var((0, 1, 2) if last else (0, 2, 3)))
    statistics = mean, inv_std, weight
    if last:
        out, z = syncbn.batchnorm_forward_c_last(x, None, *statistics, bias, False), torch.randn_like(x)
        assert_close(syncbn.batchnorm_forward_c_last(x, z, *statistics, bias, True), (out + z).relu())
        assert_same(syncbn.relu_bw_c_last(grad, x, z, *statistics, bias), grad.where(out + z > 0, 0.0))
    else:
        out = syncbn.batchnorm_forward(x, *statistics, bias)
    sum_dy, sum_dy_xmu, *grads = reduce(grad, x, *statistics)
    assert_close([out, backward(grad, x, *statistics, sum_dy, sum_dy_xmu, counts), *grads], expected)


def test_convolutions_take_the_padding_before_the_stride(reference):
    x, weight, bias, scale = leaves((2, 3, 6, 6), (4, 3, 3, 3), (1, 4, 1, 1), (1, 4, 1, 1))
    mask = (randn(2, 4, 3, 3) > 0).to(torch.int8)

    def convolved(x, w):
        return F.conv2d(x, w, stride=2, padding=1)

    for name, extra, oracle in [
        ("ConvBias", [], lambda x, w, b: convolved(x, w) + b),
        ("ConvBiasReLU", [], lambda x, w, b: (convolved(x, w) + b).relu()),
        ("ConvBiasMaskReLU", [mask], lambda x, w, b: ((convolved(x, w) + b) * mask).relu()),
    ]:
        out = getattr(conv_bias_relu, name)(x, weight, bias, *extra, 1, 2)
        assert_close(with_gradients(out, x, weight, bias), exactly(oracle, x, weight, bias)[0])
    frozen = conv_bias_relu.ConvFrozenScaleBiasReLU
    assert_agree(
        lambda x, w: frozen(x, w, scale, bias, 1, 2), lambda *t: (convolved(*t) * scale + bias).relu(), x, weight
    )


def test_group_norm_and_index_mul(reference):
    x = channels_last(randn(2, 6, 3, 3)).requires_grad_()
    norm = group_norm.GroupNorm(3, 6, 0.1, affine=False, act="Swish")
    assert_agree(norm, lambda x: F.silu(F.group_norm(x, 3, eps=0.1)), x)
    index = torch.tensor([2, 0, 2], device=DEVICE)
    assert_agree(
        lambda a, b: index_mul_2d.index_mul_2d(a, b, index), lambda a, b: a[index] * b, *leaves((4, 5), (3, 5))
    )
    assert norm(x.half()).dtype == torch.float16


@pytest.mark.parametrize("width", [16384, *(pytest.param(width, marks=pytest.mark.full) for width in (768, 65536))])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.full)])
def test_the_saved_mean_of_rows_around_zero_keeps_its_digits(width, dtype):
    x = randn(256 if DEVICE.type == "cuda" else 8, width, dtype=dtype)
    mean, exact = fast_layer_norm.ln_fwd(x, x[0], x[1], 1e-5)[1], x.double().mean(1)
    assert (mean - exact).abs().sum() / exact.abs().sum() < 5e-7
