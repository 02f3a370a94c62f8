"""The mixture-of-experts layer: a router and its experts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.checks import check_choice, check_count
from torchweld._core.portable import is_recording, refuse_scripting
from torchweld._core.precision import compute_dtype
from torchweld._ops.dense.experts import fp8_choice
from torchweld._ops.dense.experts.api import checked_dtype, is_transposed, routed_mlp, run_experts
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8.copies import kept_copies
from torchweld._ops.dense.fp8.modules import may_keep_copies, warn_declined


class Experts(Module):
    """`routed_mlp` as a module, with transformers' names for the weights."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    fp8 = False

    def __init__(
        self, width: int, inner: int, count: int, activation: str, bias: bool, factory: dict[str, Any]
    ) -> None:
        super().__init__()
        self.num_experts, self.activation = count, activation
        for name, (rows, columns) in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items():
            self.register_parameter(name, self._allocate((count, rows, columns), factory))
            self.register_parameter(f"{name}_bias", self._allocate((count, rows), factory) if bias else None)
        self.reset_parameters()

    def _allocate(self, shape: tuple[int, ...], factory: dict[str, Any]) -> Parameter:
        return Parameter(torch.empty(shape, **factory))

    def _each_expert(self, param: Tensor) -> Iterator[Tensor]:
        return iter(param)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each expert's weights start as `torch.nn.Linear`'s do, and its biases at zero."""
        for weight, bias in ((self.gate_up_proj, self.gate_up_proj_bias), (self.down_proj, self.down_proj_bias)):
            for matrix in self._each_expert(weight):
                matrix.uniform_(-(weight.shape[2] ** -0.5), weight.shape[2] ** -0.5)
            if bias is not None:
                bias.zero_()

    def forward(self, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return self._run(input, experts, weights, self._params(), experts.numel())

    def _params(self) -> Sequence[Any]:
        return self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias

    def _run(self, input: Tensor, experts: Tensor, weights: Tensor, params: Sequence[Any], rows: int) -> Tensor:
        """With `fp8`, `rows` counts the choices that name an expert."""
        operands = input, params[0], params[1], experts, weights
        if self.fp8 and not is_recording():
            dtype, (count, width, inner) = checked_dtype(*operands, *params[2:]), map(int, params[1].shape)
            sizes = count, width, inner
            has_rows = True if rows >= count * fp8_choice.fewest_rows(sizes) else False  # noqa: SIM210  Not a SymBool.
            if (reason := fp8_choice.why_not_experts(input.device, dtype, sizes, has_rows)) is None:
                copies: Any = None, None
                if may_keep_copies(self, input):
                    copies = [kept_copies([weight], is_transposed(weight)) for weight in params[:2]]
                return run_experts(*operands, params[2], params[3], Gate(self.activation), dtype, copies)
            warn_declined("experts", width, inner, reason, input.device)
        return routed_mlp(*operands, activation=self.activation, gate_up_bias=params[2], down_bias=params[3])

    def extra_repr(self) -> str:
        count, width, inner = self.down_proj.shape
        return f"{width}, {inner}, num_experts={count}, activation={self.activation!r}"


class MixtureOfExperts(Module):
    """Sends each token to the `top_k` gated MLPs that a softmax router scores highest, and sums their results.

    Its state dict has the keys of transformers' Mixtral and Qwen3-MoE blocks. For another kind of router, call
    `routed_mlp`, or this module's `experts(input, ids, weights)`.

    Args:
        hidden_size: The width of a token.
        intermediate_size: The inner width of each expert.
        activation: One of `bias_activation`'s.
        bias: Give the experts biases. The router has none.
        normalize: Scale each token's `top_k` routing weights to a sum of 1.
        balance_loss: Also return the Switch Transformer's auxiliary loss over all the tokens given, in fp32. It is
            `top_k` when the routing is even.
        fp8: The experts multiply in FP8 where that is faster, and warn once where it is not. The router never does.
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        normalize: bool = True,
        balance_loss: bool = False,
        fp8: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_experts": num_experts}
        for name, size in sizes.items():
            check_count(name, size, 1)
        check_count("top_k", top_k, 1, num_experts)
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__()
        self.top_k, self.normalize, self.balance_loss = top_k, normalize, balance_loss
        self.gate = torch.nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.experts = self._make_experts(*sizes.values(), activation, bias, {"device": device, "dtype": dtype})
        self.experts.fp8 = fp8

    def _make_experts(self, *arguments: Any) -> Experts:
        return Experts(*arguments)

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """`input` is `[..., hidden_size]`."""
        logits = self.gate(input)
        chances = logits.softmax(-1, dtype=compute_dtype(logits.dtype))
        weights, experts = chances.topk(self.top_k)
        out = self.experts(input, experts, weights / weights.sum(-1, keepdim=True) if self.normalize else weights)
        return (out, _balance_loss(chances, experts)) if self.balance_loss else out

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, normalize={self.normalize}"


def _balance_loss(chances: Tensor, experts: Tensor) -> Tensor:
    """The sum over the experts of each one's share of the tokens times its mean chance, times their number."""
    chosen = torch.zeros_like(chances).scatter(-1, experts, 1.0)
    counts, totals = (values.reshape(-1, chances.shape[-1]).sum(0) for values in (chosen, chances))
    tokens = (counts.sum() / experts.shape[-1]).clamp(min=1)
    return (counts / tokens * totals / tokens).sum() * chances.shape[-1]
