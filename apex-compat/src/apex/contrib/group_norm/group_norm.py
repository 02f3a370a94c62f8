"""`GroupNorm` and its functions, which are all one kernel here."""

import torch
from torch import Tensor

from torchweld._interop import check_choice
from torchweld.functional import group_norm

_ACTIVATIONS = ("", "silu", "swish")


def torch_group_norm(x: Tensor, G: int, w: Tensor | None, b: Tensor | None, eps: float, act: str = "") -> Tensor:
    if not torch.jit.is_scripting():
        check_choice("act", act, _ACTIVATIONS)
    return group_norm(x, G, w, b, eps, activation="identity" if act == "" else "silu", out_dtype=x.dtype)


cuda_group_norm_nhwc_one_pass = cuda_group_norm_nhwc_two_pass = torch_group_norm


class GroupNorm(torch.nn.GroupNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str = "",
    ) -> None:
        check_choice("act", act.lower(), _ACTIVATIONS)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act.lower()

    def forward(self, input: Tensor) -> Tensor:
        return torch_group_norm(input, self.num_groups, self.weight, self.bias, self.eps, self.act)
