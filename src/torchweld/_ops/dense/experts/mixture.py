"""The mixture-of-experts layer: a router and its experts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.checks import check_choice, check_count
from torchweld._core.portable import refuse_scripting
from torchweld._core.precision import compute_dtype
from torchweld._ops.dense.experts.api import routed_mlp


class Experts(Module):
    """`routed_mlp` as a module, with transformers' names for the weights."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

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
        return routed_mlp(
            input, self.gate_up_proj, self.down_proj, experts, weights,
            activation=self.activation, gate_up_bias=self.gate_up_proj_bias, down_bias=self.down_proj_bias,
        )  # fmt: skip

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
