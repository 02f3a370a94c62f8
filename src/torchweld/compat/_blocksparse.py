"""The converters of `compat.blocksparse`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_choice
from torchweld._ops.blocksparse.matmul import reference
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, BlockLayout, as_flags, check_blocks
from torchweld.nn import BlockSparseLinear

Channels = Sequence[tuple[Sequence[int], Sequence[int]]]


def block_order(layout: Any, z_order: bool = True) -> Tensor:
    """For each of blocksparse's blocks, its index here. `layout` is blocksparse's."""
    output, input = torch.from_numpy(as_flags(layout, (2,))).t().nonzero().t()
    if not z_order:
        return torch.arange(len(input))
    bit = torch.arange(31)
    return (((input[:, None] >> bit & 1) | (output[:, None] >> bit & 1) << 1) << 2 * bit).sum(1).argsort()


def linear_from_blocksparse(
    layout: Any, weight: Any, gate: Any = None, *, z_order: bool = True, feature_axis: int = 0
) -> BlockSparseLinear:
    """The layer that computes what `BlocksparseMatMul(layout, size, feature_axis, z_order)` does with this weight."""
    check_choice("feature_axis", feature_axis, (0, 1))
    ours, weight = BlockLayout(as_flags(layout, (2,)).T), torch.as_tensor(weight)
    size, order = check_blocks("weight", weight, ours, 0), block_order(layout, z_order).argsort()
    options: dict[str, Any] = {"feature_dim": -feature_axis, "gate": None if gate is None else "fixed"}
    layer = BlockSparseLinear(ours, size, False, weight.device, weight.dtype, **options)
    layer.weight.detach().copy_(weight.detach()[order].mT)
    if layer.gate is not None:
        if len(gate) != ours.blocks:
            raise ValueError(f"gate must have a value for each of {ours.blocks} blocks, got {len(gate)}")
        layer.gate.copy_(torch.as_tensor(gate).detach()[order])
    return layer


@torch.no_grad()
def linear_to_blocksparse(layer: BlockSparseLinear, *, z_order: bool = True) -> tuple[Tensor, Tensor, Tensor | None]:
    """A layer as blocksparse's layout, weight and gate. A weight norm is applied; the bias is not included."""
    layout = layer.layout.t().contiguous()
    order = block_order(layout, z_order)
    return layout, layer._normalized()[order].mT.contiguous(), None if layer.gate is None else layer.gate[order]


def swap_gate_order(values: Any, dim: int = -1) -> Tensor:
    """From blocksparse's order of LSTM gates (input, cell, forget, output) to torch's, or back."""
    values = torch.as_tensor(values)
    if values.shape[dim] % 4:
        raise ValueError(f"dimension {dim} must hold four equal gates, got shape {tuple(values.shape)}")
    gates = values.chunk(4, dim)
    return torch.cat([gates[index] for index in (0, 2, 1, 3)], dim)


def lstm_from_blocksparse(kernel: Any, bias: Any, gain: Any = None) -> dict[str, Tensor]:
    """`grouped_lstm`'s variables as the state of `LSTM(..., forget_bias=1, eps=1e-6)`. A gain needs `layer_norm`."""
    weight, bias = swap_gate_order(kernel).t(), swap_gate_order(bias)
    width = len(weight) // 4
    state = {"weight_ih_l0": weight[:, :-width], "weight_hh_l0": weight[:, -width:]}
    state |= {"bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    return state if gain is None else state | {"gain_l0": swap_gate_order(gain)}


def lstm_to_blocksparse(state: dict[str, Tensor], layer: int = 0) -> tuple[Tensor, Tensor, Tensor | None]:
    """The kernel, bias and gain of one layer of a dense LSTM's state dict."""
    if "layout" in state or "input_layout" in state:
        raise ValueError("the LSTM must be dense, as grouped_lstm is")
    kernel = swap_gate_order(torch.cat([state[f"weight_{kind}_l{layer}"] for kind in ("ih", "hh")], 1).t())
    bias = sum((state.get(f"bias_{kind}_l{layer}", 0) for kind in ("ih", "hh")), torch.zeros_like(kernel[0]))
    gain = state.get(f"gain_l{layer}")
    return kernel, swap_gate_order(bias), None if gain is None else swap_gate_order(gain)


def conv_from_blocksparse(
    channels: Channels, taps: Sequence[int], filters: Any, block_size: int, *, deconv: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The layout and weight that compute what `BlocksparseConv(channels, taps, ...)` does, and which weights it has.

    Its lists of channels may be any, so they are covered with whole blocks. The third result is False where that adds
    a weight, which starts at zero; multiply the gradient by it to keep it there.
    """
    check_choice("block_size", block_size, BLOCK_SIZES)
    filters, per_pair = torch.as_tensor(filters).detach().cpu().flatten(), torch.Size(taps).numel()
    sizes = [len(inputs) * len(outputs) * per_pair for inputs, outputs in channels]
    if sum(sizes) != len(filters):
        raise ValueError(f"filters must have the {sum(sizes)} values of these channels and taps, got {len(filters)}")
    height, width = (max(max(block[side]) for block in channels) // block_size + 1 for side in (1, 0))
    dense = filters.new_zeros(height * block_size, width * block_size, *taps)
    used = torch.zeros(dense.shape[:2], dtype=torch.bool)
    for (inputs, outputs), values in zip(channels, filters.split(sizes), strict=True):
        place = torch.tensor(list(outputs))[:, None], torch.tensor(list(inputs))
        block = values.view(len(inputs), -1, *taps).transpose(0, 1) if deconv else values.view(len(outputs), -1, *taps)
        dense.index_put_(place, block, accumulate=True)
        used[place] = True
    layout = BlockLayout(used.view(height, block_size, width, block_size).any((1, 3)))
    weight, present = (
        reference.to_blocks(matrix, layout).movedim(-3, 0).contiguous()
        for matrix in (dense.movedim((0, 1), (-2, -1)), used.expand(*taps, -1, -1))
    )
    return layout.mask, weight, present


def conv_to_blocksparse(layout: Any, weight: Tensor, *, deconv: bool = False) -> tuple[Channels, Tensor]:
    """The lists of channels and the filters of a `BlocksparseConv`, or of a `BlocksparseDeconv`."""
    layout = BlockLayout(layout)
    size = check_blocks("weight", weight, layout, 0)
    channels = [
        (list(range(column * size, (column + 1) * size)), list(range(row * size, (row + 1) * size)))
        for row, column in layout.coordinates().t().tolist()
    ]
    return channels, weight.detach().movedim((-2, -1), (2, 1) if deconv else (1, 2)).contiguous()
