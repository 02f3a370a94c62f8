"""The LSTM's gates and layer."""

import pytest
import torch
import torch.nn.functional as F
from blocksparse_support import assert_agrees, matrix_of
from support import DEVICE, HALF, randn

from torchweld import functional, nn
from torchweld.compat import blocksparse as compat

pytestmark = pytest.mark.usefixtures("poison")


def cell_step(sums, cell, forget_bias):
    i, f, g, o = sums.chunk(4, -1)
    cell = (f + forget_bias).sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def flat_call(layer):
    """The layer as a function of its input, states and parameters, with one result."""

    def call(input, hidden, cell, *values):
        params = dict(zip(dict(layer.named_parameters()), values, strict=True))
        out, states = torch.func.functional_call(layer, params, (input, (hidden, cell)))
        return torch.cat([tensor.flatten() for tensor in (out, *states)])

    return call


def test_gates(backend):
    assert_agrees(
        lambda gates, cell, bias: torch.cat(functional.lstm_gates(gates, cell, bias, forget_bias=1.0)),
        lambda gates, cell, bias: torch.cat(cell_step(gates + bias, cell, 1.0)),
        *(randn(*shape, grad=True) for shape in ((2, 3, 20), (2, 3, 5), (20,))),
    )


@pytest.mark.parametrize(
    ("options", "input_shape", "state_shape"),
    [
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (3, 2, 4), (4, 3, 5)),
        ({"bias": False}, (3, 4), (1, 18)),
    ],
)
def test_equals_torchs_layer(options, input_shape, state_shape, backend):
    ours, theirs = (kind(4, state_shape[-1], device=DEVICE, **options) for kind in (nn.LSTM, torch.nn.LSTM))
    ours.load_state_dict(theirs.state_dict())
    tensors = [randn(*shape, grad=True) for shape in (input_shape, state_shape, state_shape)]
    assert_agrees(flat_call(ours), flat_call(theirs.double()), *tensors, *ours.parameters())
    with torch.no_grad():
        expected = theirs(tensors[0].double())
        torch.testing.assert_close(ours(tensors[0]), expected, check_dtype=False, rtol=0, atol=1e-6)


def check_steps(width, batch, dtype, layer_norm, layout=None, block_size=8):
    options = {"layer_norm": layer_norm, "layout": layout, "input_layout": layout, "block_size": block_size}
    layer = nn.LSTM(width, width, device=DEVICE, dtype=dtype, forget_bias=0.5, **options)
    if layer_norm:
        layer.gain_l0.data.uniform_(0.5, 1.5)

    def exact(input, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, gain=None):
        if layout is not None:
            weight_ih, weight_hh = (matrix_of(weight, layout.repeat(4, 1)) for weight in (weight_ih, weight_hh))
        outs = []
        for step in input:
            sums = F.linear(step, weight_ih) + F.linear(hidden, weight_hh)
            if layer_norm:
                sums = F.layer_norm(sums.unflatten(-1, (4, width)), (width,)).flatten(-2) * gain
            hidden, cell = cell_step(sums + bias_ih + bias_hh, cell, 0.5)
            outs.append(hidden)
        return torch.cat([tensor.flatten() for tensor in (*outs, hidden, cell)])

    tensors = [randn(steps, batch, width, dtype=dtype, grad=True) for steps in (2, 1, 1)]
    assert_agrees(flat_call(layer), exact, *tensors, *layer.parameters())


def test_layer_norm(backend):
    check_steps(6, 2, torch.float32, layer_norm=True)


def test_sparse_weights(backend):
    check_steps(16, 3, HALF, layer_norm=False, layout=torch.tensor([[1, 0], [1, 1]], dtype=torch.bool))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(("width", "batch"), [(512, 64), (200, 19), (2048, 130)])
@pytest.mark.parametrize(("layer_norm", "sparse"), [(False, False), (True, False), (True, True)])
def test_every_tiling(dtype, width, batch, layer_norm, sparse):
    check_steps(width, batch, dtype, layer_norm, torch.rand(width // 8, width // 8) < 0.3 if sparse else None)


def test_blocksparses_variables_give_its_step(monkeypatch):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    kernel, bias, gain, input, hidden, cell = map(torch.randn, [(7, 16), 16, 16, (1, 2, 3), (1, 2, 4), (1, 2, 4)])
    layer = nn.LSTM(3, 4, layer_norm=True, forget_bias=1.0, eps=1e-6)
    layer.load_state_dict(compat.lstm_from_blocksparse(kernel.numpy(), bias, gain))
    sums = F.layer_norm((torch.cat([input, hidden], 2) @ kernel).view(1, 2, 4, 4), (4,), eps=1e-6).flatten(2)
    i, g, f, o = (sums * gain + bias).chunk(4, 2)
    expected = cell_step(torch.cat([i, f, g, o], 2), cell, 1.0)
    torch.testing.assert_close(layer(input, (hidden, cell))[1], expected)
    torch.testing.assert_close(compat.lstm_to_blocksparse(layer.state_dict()), (kernel, bias, gain))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(4, 64, layout=torch.ones(3, 2)), "layout must cover 64 or 256 by 64"),
        (lambda: nn.LSTM(4, 8, proj_size=2), "proj_size must be"),
        (lambda: nn.LSTM(4, 8)(torch.ones(0, 2, 4)), "at least one step"),
        (lambda: nn.LSTM(4, 8)(torch.ones(3, 2, 4), (torch.ones(1, 3, 8),) * 2), r"must have shape \(1, 2, 8\)"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
