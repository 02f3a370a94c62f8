"""One Function for a norm, the layers on its result, an activation and the layer after that.

Autograd cannot carry FP8 from one Function to the next, so all that hands on FP8 is in here. Backward writes the norm's
and the activation's results again by columns, from what it needs for their own gradients, so neither is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, dtype_of, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import as_matrix, scaled_product
from torchweld._ops.dense.fp8 import operators, reference
from torchweld._ops.dense.fp8.copies import Copies
from torchweld._ops.dense.fp8.formats import matrix_scale
from torchweld._ops.norm.layer_norm.autograd import norm_backward


class NormForm(NamedTuple):
    """As in the norms' own `Form`."""

    eps: float
    center: bool
    p: float = 0.0
    unit_offset: bool = False
    shares_gradient: bool = False


class ActivationForm(NamedTuple):
    name: str
    gated: bool
    p: float = 0.0


class Form(NamedTuple):
    """
    Attributes:
        dtype: That of the results.
        widths: Of the first layers' results, which may cut up a single layer's.
        one_product: Make those results views of one product.
        returns_input: Also return the sum that was normalized, or with no such sum, a view of the input.
        keeps_columns: With no norm, keep the input in FP8 for backward. Otherwise the input itself is kept.
        copies: The kept FP8 copies, if any, of the first layers' weights and of the last one's.
    """

    dtype: torch.dtype
    widths: Sequence[int]
    on_kernels: bool
    norm: NormForm | None = None
    activation: ActivationForm | None = None
    one_product: bool = False
    returns_input: bool = False
    keeps_columns: bool = False
    copies: tuple[Copies | None, Copies | None] = None, None


class Scaled(NamedTuple):
    values: Any
    scale: Any


def weights_by_rows(ops: Any, weights: Sequence[Tensor], copies: Copies | None) -> Scaled:
    if copies is None:
        return Scaled(*ops.fp8_rows(weights))
    operators.fp8_refresh(weights, *copies)
    return Scaled(copies.by_rows, copies.scales.clone())  # Backward saves these, and the next refresh may write them.


def weights_by_columns(ops: Any, weights: Sequence[Tensor], scales: Tensor, copies: Copies | None) -> Scaled:
    if copies is not None:
        return Scaled(copies.by_columns, copies.scale)
    scale = matrix_scale(scales)
    return Scaled(ops.fp8_columns(weights, scale), scale)


def joined_bias(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor | None:
    if len(biases) == 1 or all(bias is None for bias in biases):
        return biases[0]
    layers = zip(weights, biases, strict=True)
    return torch.cat([weight.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in layers])


def products(input: Scaled, weights: Scaled, bias: Tensor | None, form: Form) -> Sequence[Tensor]:
    if form.one_product or len(form.widths) == 1:
        whole = scaled_product(*input, *weights, form.dtype, bias)
        return whole.split_with_sizes(form.widths, 1) if len(form.widths) > 1 else [whole]
    biases = [None] * len(form.widths) if bias is None else bias.split_with_sizes(form.widths)
    parts = zip(*(whole.split_with_sizes(form.widths) for whole in weights), biases, strict=True)
    return [scaled_product(*input, values, scales, form.dtype, shift) for values, scales, shift in parts]


def _weight_gradient(grad: Scaled, input: Scaled, weight: Tensor, alone: bool) -> Tensor:
    if alone and not torch.compiler.is_compiling() and weight.stride(1) > weight.stride(0):
        return scaled_product(*input, *grad, weight.dtype).t()
    return scaled_product(*grad, *input, weight.dtype)


def with_zeros(grads: Sequence[Any], widths: Sequence[int]) -> list[Tensor]:
    """The results' gradients as matrices, with zeros for results that were not used."""
    like = next(grad for grad in grads if grad is not None)
    parts = zip(grads, widths, strict=True)
    return [as_matrix(like.new_zeros(*like.shape[:-1], width) if grad is None else grad) for grad, width in parts]


def for_each_layer(whole: Tensor | None, weights: Sequence[Tensor], dtypes: Sequence[Any]) -> list[Tensor | None]:
    if whole is None:
        return [None] * len(weights)
    parts = whole.split_with_sizes([weight.shape[0] for weight in weights]) if len(weights) > 1 else [whole]
    return [None if dtype is None else cast(part, dtype) for part, dtype in zip(parts, dtypes, strict=True)]


class Layers(Function):
    """`params` are the first layers' weights, then their biases. There is a last layer if there is an activation."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        input_bias: Tensor | None,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        last_weight: Any,
        last_bias: Tensor | None,
        norm_seed: Tensor | None,
        activation_seed: Tensor | None,
        form: Form,
        *params: Any,
    ) -> tuple[Tensor, ...]:
        ops: Any = operators if form.on_kernels else reference
        count, norm, activation = len(params) // 2, form.norm, form.activation
        weights, learns = params[:count], any(ctx.needs_input_grad[10 : 10 + count])
        matrix = weights_by_rows(ops, weights, form.copies[0])
        total = statistics = hidden = hidden_scales = last_scales = None
        source: Any = as_matrix(input)
        if norm is None:
            values, scales = ops.fp8_rows([source])
            source = ops.fp8_columns([source], matrix_scale(scales)) if learns and form.keeps_columns else source
        else:
            values, scales, total, statistics = ops.fp8_norm_rows(
                source, input_bias=input_bias, residual=None if residual is None else as_matrix(residual),
                weight=norm_weight, bias=norm_bias, seed=norm_seed, eps=norm.eps, center=norm.center, p=norm.p,
                unit_offset=norm.unit_offset,
            )  # fmt: skip
            source = source if total is None else total
        bias = joined_bias(weights, params[count:])
        if activation is None:
            results = products(Scaled(values, scales), matrix, bias, form)
        else:
            hidden = scaled_product(values, scales, *matrix, form.dtype, bias)
            last, last_scales = weights_by_rows(ops, [last_weight], form.copies[1])
            values, hidden_scales = ops.fp8_activation_rows(hidden, activation_seed, *activation)
            results = [scaled_product(values, hidden_scales, last, last_scales, form.dtype, last_bias)]

        ctx.set_materialize_grads(False)
        ctx.form, ctx.shape = form, input.shape
        ctx.dtypes = [dtype_of(one) for one in (input, input_bias, residual, norm_weight, norm_bias, last_weight)]
        ctx.dtypes += [dtype_of(last_bias), None, None, None, *map(dtype_of, params)]
        ctx.save_for_backward(
            source if learns or norm is not None else None, scales, statistics, norm_weight, norm_bias, norm_seed,
            hidden, hidden_scales, activation_seed, last_weight, matrix.scale, last_scales, *weights,
        )  # fmt: skip
        # A view made in here could not be modified in place afterwards, so each result is detached from its base.
        results = [result.view(*input.shape[:-1], result.shape[1]).detach() for result in results]
        if form.returns_input:
            results.append(input.view_as(input) if total is None else total.view(input.shape).detach())
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("FP8 linear")
        return _Backward(ctx).run(grads)


class _Backward:
    """Attributes:
    dtypes: For each argument of forward, that of its gradient; None if it needs none.
    """

    def __init__(self, ctx: Any) -> None:
        self.form: Form = ctx.form
        self.ops: Any = operators if self.form.on_kernels else reference
        saved = ctx.saved_tensors
        self.source, self.scales, self.statistics, self.norm_weight, self.norm_bias, self.norm_seed = saved[:6]
        self.hidden, self.hidden_scales, self.activation_seed, self.last_weight = saved[6:10]
        self.weights, self.weight_scales, self.shape = saved[12:], saved[10:12], ctx.shape
        self.dtypes: list[Any] = [
            dtype if needed else None for dtype, needed in zip(ctx.dtypes, ctx.needs_input_grad, strict=True)
        ]

    def run(self, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
        form, count = self.form, len(self.weights)
        grads, passed = (grads[:-1], grads[-1]) if form.returns_input else (grads, None)
        like = next((grad for grad in grads if grad is not None), None)
        if like is None:  # Only the input's way round the layers was used.
            self.dtypes[3:] = [None] * len(self.dtypes[3:])
            zeros = None if form.norm is None or passed is None else torch.zeros_like(as_matrix(passed))
            return *self._input_gradients(zeros, passed), *self.dtypes[5:]
        dtypes = self.dtypes[10:]
        if form.activation is None and count == len(grads):
            dtypes = [None if grads[index % count] is None else dtype for index, dtype in enumerate(dtypes)]
        wanted = [
            any(dtype is not None for dtype in some) for some in (self.dtypes[:5], dtypes[:count], dtypes[count:])
        ]
        if form.activation is None:
            parts = with_zeros(grads, form.widths)
            (by_rows, by_columns, scale, sums), last = self.ops.fp8_gradient(parts, *wanted), [None, None]
        else:
            (by_rows, by_columns, scale, sums), last = self._through_activation(as_matrix(like), wanted)
        grad_weights = grad = None
        if by_columns is not None:
            grad_weights = _weight_gradient(Scaled(by_columns, scale[0]), self._input(), self.weights[0], count == 1)
        if by_rows is not None:
            matrix = weights_by_columns(self.ops, self.weights, self.weight_scales[0], form.copies[0])
            grad = scaled_product(by_rows, scale[0], *matrix, self.dtypes[0] if form.norm is None else form.dtype)
        return (
            *self._input_gradients(grad, passed), *last, None, None, None,
            *for_each_layer(grad_weights, self.weights, dtypes[:count]),
            *for_each_layer(sums, self.weights, dtypes[count:]),
        )  # fmt: skip

    def _through_activation(self, grad_out: Tensor, wanted: list[bool]) -> tuple[Any, list[Any]]:
        """The gradient of the first layers' result, and those of the last layer's weight and bias."""
        activation: Any = self.form.activation
        learns, bias_dtype = self.dtypes[5] is not None, self.dtypes[6]
        by_rows, by_columns, scale, sums = self.ops.fp8_gradient([grad_out], True, learns, bias_dtype is not None)
        matrix = weights_by_columns(self.ops, [self.last_weight], self.weight_scales[1], self.form.copies[1])
        result_scale = matrix_scale(self.hidden_scales) if learns else None
        *gradient, result = self.ops.fp8_activation_gradient(
            scaled_product(by_rows, scale[0], *matrix, self.form.dtype), self.hidden, seed=self.activation_seed,
            result_scale=result_scale, activation=activation.name, p=activation.p, by_rows=wanted[0],
            by_columns=wanted[1], sums=wanted[2],
        )  # fmt: skip
        operands = Scaled(by_columns, scale[0]), Scaled(result, result_scale)
        grad_weight = _weight_gradient(*operands, self.last_weight, True) if learns else None
        return gradient, [grad_weight, cast(sums, bias_dtype)]

    def _input(self) -> Scaled:
        """What the first layers multiplied, by columns."""
        scale, norm = matrix_scale(self.scales), self.form.norm
        if norm is None:
            return Scaled(self.source if self.form.keeps_columns else self.ops.fp8_columns([self.source], scale), scale)
        columns = self.ops.fp8_columns(
            [self.source], scale, statistics=self.statistics, weight=self.norm_weight, bias=self.norm_bias,
            unit_offset=norm.unit_offset,
        )  # fmt: skip
        return Scaled(columns, scale)

    def _input_gradients(self, grad: Tensor | None, passed: Tensor | None) -> list[Tensor | None]:
        """Those of forward's first five arguments."""
        norm, dtypes = self.form.norm, self.dtypes
        if grad is None:
            return [None if dtypes[0] is None else passed, None, None, None, None]
        if norm is None:
            grad = grad if passed is None else grad.add_(as_matrix(passed))
            return [grad.view(self.shape), None, None, None, None]
        shared = self.norm_seed is None and dtypes[0] == dtypes[2] and norm.shares_gradient
        run: Any = norm_backward if self.form.on_kernels else reference.norm_backward
        grads = list(run(
            grad, self.source, self.statistics, grad_sum=None if passed is None else as_matrix(passed),
            weight=self.norm_weight, seed=self.norm_seed, dims=1, center=norm.center, p=norm.p,
            unit_offset=norm.unit_offset, input_dtype=dtypes[0], input_bias_dtype=dtypes[1],
            residual_dtype=None if shared else dtypes[2], weight_dtype=dtypes[3], bias_dtype=dtypes[4],
        ))  # fmt: skip
        grads[2] = grads[0] if shared else grads[2]
        return [one.view(self.shape) if one is not None and one.dim() == 2 else one for one in grads]
