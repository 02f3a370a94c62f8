"""The LSTM: checks, the gates' function and the layer."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import use_dot_kernels, use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_probability
from torchweld._core.library import distinct
from torchweld._core.portable import is_recording, recorded_as, refuse_scripting
from torchweld._core.precision import for_matmul
from torchweld._ops.blocksparse.lstm import portable, reference
from torchweld._ops.blocksparse.lstm.autograd import Gates, Recurrence
from torchweld._ops.blocksparse.matmul.api import block_sparse_linear, check_same_dtype
from torchweld._ops.blocksparse.matmul.holder import HoldsLayouts, fill_by_fan_in_
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, BlockLayout, as_flags
from torchweld._ops.blocksparse.matmul.reference import to_dense
from torchweld._ops.dense.linear.steps import project
from torchweld._ops.dense.pointwise.api import dropout

_PARAMETERS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "gain"
_WIDEST_NORMALIZED = 16384  # A program holds one row of all four gates.


@recorded_as(portable.lstm_gates)
def lstm_gates(
    gates: Tensor, cell: Tensor, bias: Tensor | None = None, *, forget_bias: float = 0.0
) -> tuple[Tensor, Tensor]:
    """All of an LSTM's step after its matrix products, in one pass each way.

    Args:
        gates: `[..., 4 * width]`, in torch's order: input, forget, cell and output.
        cell: `[..., width]`.
        bias: `[4 * width]`, added to the gates.
        forget_bias: A constant that is added to the forget gate.

    Returns:
        The next hidden state, in the gates' dtype, and the next cell, in the cell's.
    """
    check_float("gates", gates)
    if gates.dim() == 0 or gates.shape[-1] % 4 or gates.shape[-1] == 0:
        raise ValueError(f"gates must end in four equal parts, got shape {tuple(gates.shape)}")
    check_float("cell", cell)
    check_operand("cell", cell, (*gates.shape[:-1], gates.shape[-1] // 4), gates)
    check_operand("bias", bias, gates.shape[-1:], gates)
    run = Gates.apply if use_kernels(gates) and use_kernels(cell) else reference.gates
    return run(gates, cell, bias, forget_bias * 1.0)


def _for_four_gates(name: str, layout: Any, width: int, inputs: int, block_size: int) -> BlockLayout:
    check_choice("block_size", block_size, BLOCK_SIZES)
    flags = torch.from_numpy(as_flags(layout, (2,)))
    shape = flags.shape[0] * block_size, flags.shape[1] * block_size
    if shape not in ((width, inputs), (4 * width, inputs)):
        raise ValueError(f"{name} must cover {width} or {4 * width} by {inputs} features, but its blocks cover {shape}")
    return BlockLayout(flags.repeat(4 * width // shape[0], 1))


class LSTM(HoldsLayouts):
    """`torch.nn.LSTM`, with its arguments, results and state dict, but no `proj_size` or packed sequences.

    It is no subclass of that, because torch.compile refuses those.

    Args:
        layer_norm: Normalise each gate's sum, then multiply by `gain_l{k}`, before the biases are added.
        eps: That of the layer norm.
        forget_bias: A constant that is added to the forget gate.
        layout: Makes every `weight_hh` block-sparse. It is `[out blocks, in blocks]`, for one gate and repeated, or for
            all four.
        input_layout: The same for every `weight_ih`.
        block_size: That of both layouts: 8, 16, 32, 64 or 128.
    """

    __jit_unused_properties__ = ["layout", "input_layout"]  # noqa: RUF012

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
        eps: float = 1e-5,
        forget_bias: float = 0.0,
        layout: Any = None,
        input_layout: Any = None,
        block_size: int = 32,
    ) -> None:
        super().__init__()
        check_probability("dropout", dropout)
        check_choice("proj_size", proj_size, (0,))
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError(f"the sizes and num_layers must be positive, got {input_size, hidden_size, num_layers}")
        if layer_norm and hidden_size > _WIDEST_NORMALIZED:
            raise ValueError(f"with layer_norm, hidden_size must be at most {_WIDEST_NORMALIZED}, got {hidden_size}")
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        self.layer_norm, self.eps, self.forget_bias, self.block_size = layer_norm, eps, forget_bias, block_size
        self._directions = ("", "_reverse") if bidirectional else ("",)
        self._suffixes = [f"_l{layer}{direction}" for layer in range(num_layers) for direction in self._directions]
        for suffix in self._suffixes:
            for name, given, kind in (("input_layout", input_layout, "ih"), ("layout", layout, "hh")):
                if given is not None:
                    fitted = _for_four_gates(name, given, hidden_size, self._inputs(kind, suffix), block_size)
                    self._hold(name, fitted, f"weight_{kind}{suffix}")
            for name in _PARAMETERS:
                shape = self._shape(name, suffix)
                param = None if shape is None else torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                self.register_parameter(name + suffix, param)
        self.reset_parameters()

    def _inputs(self, kind: str, suffix: str) -> int:
        if kind == "hh":
            return self.hidden_size
        return self.input_size if suffix.startswith("_l0") else self.hidden_size * len(self._directions)

    def _shape(self, name: str, suffix: str) -> tuple[int, ...] | None:
        if not name.startswith("weight"):
            return (4 * self.hidden_size,) if (self.layer_norm if name == "gain" else self.bias) else None
        if (layout := self.layouts.get("layout" if name == "weight_hh" else "input_layout")) is not None:
            return layout.blocks, self.block_size, self.block_size
        return 4 * self.hidden_size, self._inputs(name[-2:], suffix)

    @property
    def input_layout(self) -> Tensor | None:
        """A copy of the input weights' layout, as booleans on the CPU; None if they are dense."""
        return self._mask("input_layout")

    def reset_parameters(self) -> None:
        """As torch does, but a sparse weight's range follows the inputs that each unit really has."""
        sparse = {weight: self.layouts[name] for name, weights in self._per_block.items() for weight in weights}
        for name, param in self.named_parameters(recurse=False):
            if name in sparse:
                fill_by_fan_in_(param, sparse[name])
            elif name.startswith("gain"):
                torch.nn.init.ones_(param)
            else:
                torch.nn.init.uniform_(param, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def flatten_parameters(self) -> None:
        """Does nothing: only cuDNN needs its weights in one piece."""

    def _run(self, input: Tensor, hidden: Tensor, cell: Tensor, suffix: str) -> tuple[Tensor, Tensor]:
        weight_ih, weight_hh, bias_ih, bias_hh, gain = (getattr(self, name + suffix) for name in _PARAMETERS)
        if "input_layout" in self.layouts:
            projected = block_sparse_linear(input, weight_ih, self.layouts["input_layout"])
        else:
            projected = project(input, weight_ih)
        tensors = projected, hidden, cell, weight_hh, gain, bias_ih + bias_hh if self.bias else None
        learns = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        run: Any = Recurrence.apply if use_dot_kernels(projected, "the LSTM") else reference.recurrence
        return run(
            *distinct(*tensors), self.layouts.get("layout"), reference.Form(self.forget_bias * 1.0, self.eps, learns)
        )

    def _dense_weights(self) -> list[Tensor]:
        """In the order of torch's own op."""
        layouts = {"weight_ih": self.layouts.get("input_layout"), "weight_hh": self.layouts.get("layout")}
        names = _PARAMETERS[: 4 if self.bias else 2]
        pairs = [(getattr(self, name + suffix), layouts.get(name)) for suffix in self._suffixes for name in names]
        return [param if layout is None else to_dense(param, layout) for param, layout in pairs]

    def __prepare_scriptable__(self) -> "LSTM":
        """TorchScript cannot look parameters up by a computed name, so it is given a list of them."""
        if self.layer_norm or self.layouts:
            refuse_scripting(self)
        self._script_weights = self._dense_weights()
        return self

    def _portable(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None, weights: list[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        return portable.lstm(
            input, hx, weights, self.bias, self.forget_bias * 1.0, self.num_layers, self.dropout * 1.0, self.training,
            self.bidirectional, self.batch_first,
        )  # fmt: skip

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if torch.jit.is_scripting():
            return self._portable(input, hx, self._script_weights)
        if is_recording() and not self.layer_norm:
            return self._portable(input, hx, self._dense_weights())
        return self._step_through(input, hx)

    def _step_through(self, input: Tensor, hx: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        check_float("input", input)
        given, batched = tuple(input.shape), input.dim() == 3
        input = for_matmul(input.transpose(0, 1) if batched and self.batch_first else input)
        if input.dim() not in (2, 3) or input.shape[-1] != self.input_size or input.shape[0] == 0:
            raise ValueError(f"input must have at least one step of {self.input_size} features, got shape {given}")
        for suffix in self._suffixes:
            for name in _PARAMETERS:
                if (wanted := self._shape(name, suffix)) is not None:
                    check_operand(name + suffix, getattr(self, name + suffix), wanted, input)
            check_same_dtype("the weights", getattr(self, "weight_hh" + suffix), input)
        shape = len(self._suffixes), *input.shape[1:-1], self.hidden_size
        hidden, cell = (input.new_zeros(shape),) * 2 if hx is None else hx
        for name, state in (("the hidden state", hidden), ("the cell", cell)):
            check_float(name, state)
            check_operand(name, state, shape, input)
        if not batched:
            input, hidden, cell = input[:, None], hidden[:, None], cell[:, None]
        last_hiddens: list[Tensor] = []
        last_cells = []
        for layer in range(self.num_layers):
            input, outs = dropout(input, self.dropout, self.training and layer > 0), []
            for direction in self._directions:
                states = hidden[len(last_hiddens)], cell[len(last_hiddens)]
                out, last_cell = self._run(input.flip(0) if direction else input, *states, f"_l{layer}{direction}")
                last_hiddens.append(out[-1])
                last_cells.append(last_cell)
                outs.append(out.flip(0) if direction else out)
            input = torch.cat(outs, 2) if self.bidirectional else outs[0]
        hidden, cell = torch.stack(last_hiddens), torch.stack(last_cells)
        if not batched:
            return input[:, 0], (hidden[:, 0], cell[:, 0])
        return input.transpose(0, 1) if self.batch_first else input, (hidden, cell)

    def extra_repr(self) -> str:
        layouts = "".join(f", {name}={layout}" for name, layout in self.layouts.items())
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}{layouts}"
