"""Times each adapter beside the call of torchweld's that does the same work, on a GPU.

Usage: python kernel_time.py [CASE...]. It exits with 1 if an adapter's kernel time is over 5% more.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import contrib_pairs
import torch
from pairs import Pair, Run, Sizes, both_ways, input_gradient
from torch import Tensor

import amp_C
import fast_layer_norm
import fused_dense_cuda
import fused_layer_norm_cuda
import fused_rotary_positional_embedding
import mlp_cuda
import scaled_masked_softmax_cuda
import xentropy_cuda
from apex import optimizers
from apex.contrib.layer_norm.layer_norm import _fast_layer_norm
from apex.contrib.multihead_attn import SelfMultiheadAttn
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense.fused_dense import fused_dense_function, fused_dense_gelu_dense_function
from apex.normalization import fused_layer_norm
from torchweld import functional, nn, optim
from torchweld._bench.timing import kernel_microseconds, wall_microseconds
from torchweld.compat.deepspeed import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer, FusedLamb

MOST = 1.05


def _stepping(sizes: Sizes, build: Callable[[list[Tensor]], Any]) -> Run:
    params, _ = sizes.lists()
    optimizer = build(params)
    return lambda: (optimizer.step(), params)[1]


def _optimizers(adapter: Any, native: Any, own: dict[str, Any], sizes: Sizes, **shared: Any) -> Pair:
    builders = functools.partial(adapter, **shared), functools.partial(native, **shared, **own)
    return _stepping(sizes, builders[0]), _stepping(sizes, builders[1])


def multi_tensor_adam(sizes: Sizes) -> Pair:
    params, grads = sizes.lists()
    lists = [grads, params, *([torch.zeros_like(param) for param in params] for _ in range(2))]
    flag, steps = torch.zeros(1, dtype=torch.int32, device=sizes.device), iter(range(1, 2**31))

    def adapter() -> Any:
        amp_C.multi_tensor_adam(65536, flag, lists, 1e-3, 0.9, 0.999, 1e-8, next(steps), 1, 1, 0.01)
        return params

    return adapter, _stepping(sizes, optim.AdamW)


def multi_tensor_scale(sizes: Sizes) -> Pair:
    (out, grads), flag = sizes.lists(), torch.zeros(1, dtype=torch.int32, device=sizes.device)

    def adapter() -> Any:
        amp_C.multi_tensor_scale(65536, flag, [grads, out], 0.5)
        return out

    return adapter, lambda: optim.multi_tensor.scale(grads, 0.5, out=out)


def multi_tensor_l2norm(sizes: Sizes) -> Pair:
    grads, flag = sizes.lists()[1], torch.zeros(1, dtype=torch.int32, device=sizes.device)
    return lambda: amp_C.multi_tensor_l2norm(65536, flag, [grads], False)[0][0], lambda: optim.multi_tensor.norm(grads)


def layer_norm(form: str, sizes: Sizes) -> Pair:
    x, grad, weight, bias = sizes.random(16384, 4096), sizes.random(16384, 4096), sizes.random(4096), sizes.random(4096)
    shape, cuda = weight.shape, fused_layer_norm_cuda
    native = both_ways(lambda x, *affine: functional.layer_norm(x, shape, *affine), (x, weight, bias), grad)
    arguments: Any = x, shape, weight, bias, 1e-5
    if form == "extension":
        return lambda: cuda.backward_affine(grad, *cuda.forward_affine(*arguments)[1:], *arguments), native
    if form == "fast extension":
        fast: Any = fast_layer_norm
        return lambda: fast.ln_bwd(grad, x, *fast.ln_fwd(x, weight, bias, 1e-5)[1:], weight)[:3], native
    if form == "fast":
        return both_ways(
            lambda x, weight, bias: _fast_layer_norm(x, weight, bias, 1e-5), (x, weight, bias), grad
        ), native
    run: Any = fused_layer_norm.fused_layer_norm_affine
    run = fused_layer_norm.FusedLayerNormAffineFunction.apply if form == "class" else run
    return both_ways(lambda *tensors: run(*tensors, shape, 1e-5), (x, weight, bias), grad), native


def softmax(sizes: Sizes) -> Pair:
    x, grad = (sizes.random(16, 16, 1024, 1024) for _ in range(2))
    mask = sizes.random(16, 1, 1024, 1024) > 1
    cuda = scaled_masked_softmax_cuda
    native = both_ways(lambda x: functional.masked_softmax(x, mask, 0.125), [x], grad)
    return lambda: (cuda.backward(grad, cuda.forward(x, mask, 0.125), 0.125),), native


def rotary(sizes: Sizes) -> Pair:
    x, grad = (sizes.random(4096, 8, 32, 128) for _ in range(2))
    angles = sizes.random(4096, 1, 1, 128).detach().float()
    cuda, tables = fused_rotary_positional_embedding, (angles.cos(), angles.sin())
    native = both_ways(lambda x: functional.rotary(x, tables[0], tables[1]), [x], grad)
    return lambda: (cuda.forward_cached(x, *tables, False), cuda.backward_cached(grad, *tables, False))[1:], native


def cross_entropy(extension: bool, sizes: Sizes) -> Pair:
    x, grad = sizes.random(16384, 30522), sizes.random(16384).float()
    labels = torch.randint(x.shape[1], (len(x),), device=sizes.device)
    options: dict[str, Any] = {"reduction": "none", "label_smoothing": 0.1, "out_dtype": torch.float32}
    native = both_ways(lambda x: functional.cross_entropy(x, labels, **options), [x], grad)
    if extension:
        return lambda: (
            xentropy_cuda.backward(grad, x, xentropy_cuda.forward(x, labels, 0.1, True)[1], labels, 0.1),
        ), native
    return both_ways(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100), [x], grad), native


def mlp(sizes: Sizes) -> Pair:
    weights, biases = ([sizes.random(*shape) for _ in range(3)] for shape in ((1024, 1024), (1024,)))
    inputs, grad = [sizes.random(65536, 1024), *weights, *biases], sizes.random(65536, 1024)
    native = both_ways(lambda x, *_: functional.mlp(x, weights, biases, activate_last=True), inputs, grad)
    return lambda: mlp_cuda.backward(1, 1, grad, mlp_cuda.forward(1, 1, inputs), inputs), native


def dense(extension: bool, sizes: Sizes) -> Pair:
    inputs, grad = (sizes.random(16384, 1024), sizes.random(4096, 1024), sizes.random(4096)), sizes.random(16384, 4096)
    native, cuda = both_ways(functional.linear, inputs, grad), fused_dense_cuda
    if extension:
        return lambda: (cuda.linear_bias_forward(*inputs), cuda.linear_bias_backward(*inputs[:2], grad))[1], native
    return both_ways(fused_dense_function, inputs, grad), native


def dense_gelu_dense(extension: bool, sizes: Sizes) -> Pair:
    x, first, second, grad = (
        sizes.random(*shape) for shape in ((16384, 1024), (4096, 1024), (1024, 4096), (16384, 1024))
    )
    biases = sizes.random(4096), sizes.random(1024)
    inputs = x, first, biases[0], second, biases[1]
    native = both_ways(lambda *_: functional.mlp(x, [first, second], biases, "gelu_tanh"), inputs, grad)

    def adapter() -> Any:
        after, _, before = fused_dense_cuda.linear_gelu_linear_forward(*inputs)
        return fused_dense_cuda.linear_gelu_linear_backward(x, before, after, first, second, grad)

    return adapter if extension else both_ways(fused_dense_gelu_dense_function, inputs, grad), native


def attention(sizes: Sizes) -> Pair:
    x, grad = sizes.random(512, 16, 1024), sizes.random(512, 16, 1024)
    heads = 1 if sizes.small else 16  # With one head, the two orders of packed rows agree.
    adapter, native = SelfMultiheadAttn(x.shape[2], heads, bias=True), nn.MultiheadAttention(x.shape[2], heads)
    native.load_state_dict(
        {name.replace("out_proj_", "out_proj."): value for name, value in adapter.state_dict().items()}
    )
    return (
        input_gradient(sizes, adapter, lambda x: adapter(x, x, x)[0], x, grad),
        input_gradient(sizes, native, lambda x: native(x, x, x, need_weights=False)[0], x, grad),
    )


def deepspeed_layer(sizes: Sizes) -> Pair:
    x, grad = sizes.random(16, 512, 1024), sizes.random(16, 512, 1024)
    width, p = x.shape[2], 0.0 if sizes.small else 0.1
    settings = {"hidden_size": width, "heads": 16, "attn_dropout_ratio": p, "hidden_dropout_ratio": p}
    adapter = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**settings, initializer_range=0.02))
    native = nn.TransformerLayer(width, 16, 4 * width, p, "gelu_tanh", 1e-12, True, True, activation_dropout=0.0)
    values = list(adapter.parameters())
    native.load_state_dict(dict(zip(native.state_dict(), [*values[:4], *values[6:], *values[4:6]], strict=True)))
    return input_gradient(sizes, adapter, adapter, x, grad), input_gradient(sizes, native, native, x, grad)


_DEEPSPEED_LAMB = {"bias_correction": "step", "always_adapt": True, "min_trust_ratio": 0.01, "max_trust_ratio": 10.0}
CASES: dict[str, Callable[[Sizes], Pair]] = {
    "FusedAdam": functools.partial(_optimizers, optimizers.FusedAdam, optim.AdamW, {}, weight_decay=0.01),
    "FusedLAMB": functools.partial(_optimizers, optimizers.FusedLAMB, optim.LAMB, {}, max_grad_norm=1.0),
    "FusedSGD": functools.partial(_optimizers, optimizers.FusedSGD, optim.SGD, {}, lr=1e-3, momentum=0.9),
    "FusedNovoGrad": functools.partial(_optimizers, optimizers.FusedNovoGrad, optim.NovoGrad, {}),
    "FusedAdagrad": functools.partial(_optimizers, optimizers.FusedAdagrad, optim.Adagrad, {}),
    "multi_tensor_adam": multi_tensor_adam,
    "multi_tensor_scale": multi_tensor_scale,
    "multi_tensor_l2norm": multi_tensor_l2norm,
    "fused_layer_norm_affine": functools.partial(layer_norm, "function"),
    "FusedLayerNormAffineFunction": functools.partial(layer_norm, "class"),
    "fused_layer_norm_cuda": functools.partial(layer_norm, "extension"),
    "FastLayerNorm": functools.partial(layer_norm, "fast"),
    "fast_layer_norm": functools.partial(layer_norm, "fast extension"),
    "scaled_masked_softmax_cuda": softmax,
    "fused_rotary_positional_embedding": rotary,
    "SoftmaxCrossEntropyLoss": functools.partial(cross_entropy, False),
    "xentropy_cuda": functools.partial(cross_entropy, True),
    "mlp_cuda": mlp,
    "FusedDense": functools.partial(dense, False),
    "linear_bias": functools.partial(dense, True),
    "FusedDenseGeluDense": functools.partial(dense_gelu_dense, False),
    "linear_gelu_linear": functools.partial(dense_gelu_dense, True),
    "SelfMultiheadAttn": attention,
    **contrib_pairs.CASES,
    "FusedLamb": functools.partial(_optimizers, FusedLamb, optim.LAMB, _DEEPSPEED_LAMB, eps=1e-8, weight_decay=0.01),
    "DeepSpeedTransformerLayer": deepspeed_layer,
}


def main(names: Sequence[str]) -> int | str:
    if unknown := set(names) - CASES.keys():
        return f"There is no case {min(unknown)}. The cases are: {', '.join(CASES)}"
    if not torch.cuda.is_available():
        return "Timing needs a GPU."
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in µs\n")
    print("| Case | Adapter | torchweld | Ratio | Ratio of wall times |\n|---|--:|--:|--:|--:|")
    slowest = 0.0
    for name in names or CASES:
        runs = dict(zip(("adapter", "native"), CASES[name](Sizes(torch.device("cuda", 0), False)), strict=True))
        for run in 3 * [*runs.values()]:
            run()
        kernel, wall = kernel_microseconds(runs, 15), wall_microseconds(runs, 3)
        ratio, wall_ratio = (times["adapter"] / times["native"] for times in (kernel, wall))
        print(
            f"| {name} | {kernel['adapter']:.0f} | {kernel['native']:.0f} | {ratio:.3f} | {wall_ratio:.2f} |",
            flush=True,
        )
        slowest = max(slowest, ratio)
    return int(slowest > MOST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
