"""The base of modules that have layouts."""

import math
from typing import Any

import torch
from torch import Tensor

from torchweld._ops.blocksparse.matmul.layout import BlockLayout


@torch.no_grad()
def fill_by_fan_in_(weight: Tensor, layout: BlockLayout) -> None:
    """Uniform within one over the root of each output's count of inputs, which is torch's rule for a dense layer."""
    row = layout.coordinates()[0]
    bound = (row.bincount()[row].double() * math.prod(weight.shape[1:-1])).rsqrt()
    weight.uniform_(-1, 1).mul_(bound.to(weight).view(-1, *[1] * (weight.dim() - 1)))


def replace_values_(tensor: Tensor, values: Tensor) -> None:
    """Gives a parameter values of another shape. It stays the object that optimizers hold."""
    tensor.grad = None
    # An old graph that is still alive would hold the gradient to the old shape. A change of dtype detaches it.
    tensor.data = values.new_empty(0, dtype=torch.complex64)
    tensor.data = values


class HoldsLayouts(torch.nn.Module):
    """Saves its layouts in `state_dict`. Loading another layout of the same shape resizes the weights to fit it.

    They are not buffers, which would follow the weights to the device and be broadcast by DDP on every step.

    Attributes:
        layouts: Each `BlockLayout`, by its key in the state dict.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, BlockLayout] = {}
        self._per_block: dict[str, list[str]] = {}

    def _hold(self, name: str, layout: BlockLayout, *tensors: str) -> None:
        """`tensors` name those whose first axis is this layout's blocks."""
        self.layouts[name] = layout
        self._per_block.setdefault(name, []).extend(tensors)

    def _mask(self, name: str) -> Tensor | None:
        return self.layouts[name].mask if name in self.layouts else None

    @property
    def layout(self) -> Any:
        """A copy of the layout, as booleans on the CPU; None for an LSTM that has none."""
        return self._mask("layout")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: layout.mask for name, layout in self.layouts.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        missing, errors = reports[2], reports[4]
        for name, layout in self.layouts.items():
            if prefix + name not in state_dict:
                missing.append(prefix + name)
            elif (saved := BlockLayout(state_dict.pop(prefix + name))) is not layout:
                tensors = {key: getattr(self, key) for key in self._per_block[name]}
                shapes = {prefix + key: (saved.blocks, *tensor.shape[1:]) for key, tensor in tensors.items()}
                fits = all(key in state_dict and state_dict[key].shape == shape for key, shape in shapes.items())
                if saved.shape != layout.shape or not fits:
                    errors.append(f"{prefix}{name} must have shape {layout.shape}, and come with {shapes}: got {saved}")
                    return
                self.layouts[name] = saved
                for tensor, shape in zip(tensors.values(), shapes.values(), strict=True):
                    if tensor.shape != shape:
                        replace_values_(tensor, tensor.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *reports)
