"""Tracers, TorchScript and exporters get plain torch ops that are right at other sizes."""

import inspect

import pytest
import recorders
import torch
from recorders import check_recording, export, fx, jit, newer_onnx, older_onnx, script, strict_export, trace
from support import DEVICE, OperatorCalls, maker, randn

from torchweld import functional, nn
from torchweld._bench.cases import CASES
from torchweld._core.activations import ACTIVATIONS, leaky_relu
from torchweld._core.case import as_tuple
from torchweld.compat import deepspeed

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUT = torch.tensor([[True, False], [True, True]])


def floats(*shapes):
    return lambda batch: tuple(randn(batch, *shape) for shape in shapes)


def ids(bound, *shape):
    return torch.randint(bound, shape, device=DEVICE)


def numbers(values):
    return torch.tensor(values, device=DEVICE)


def with_labels(*shape):
    return lambda batch: (randn(batch, *shape), torch.cat([numbers([-100]), ids(4, batch - 1)]))


def ragged(batch):
    return ids(4, 4 * batch + 1), torch.arange(2 * batch + 1, device=DEVICE) * 2


def padded_attention(batch):
    padding = torch.arange(batch + 3, device=DEVICE) > ids(batch, batch, 1)
    return randn(batch, batch + 1, 8), randn(batch, batch + 3, 8), randn(batch, batch + 3, 8), padding


def transcripts(batch):
    return ids(3, batch, 2), ids(3, batch) + 1, ids(3, batch)


def deepspeed_layer():
    config = deepspeed.DeepSpeedTransformerConfig(
        hidden_size=8, heads=2, attn_dropout_ratio=0.1, hidden_dropout_ratio=0.1, initializer_range=0.2
    )
    return deepspeed.DeepSpeedTransformerLayer(config)


class WithResidual(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input, residual):
        return self.layer(input, residual=residual)


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerLayer(8, 2, 8)

    def forward(self, input, cu_seqlens):
        return self.layer(input, is_causal=True, cu_seqlens=cu_seqlens)


IMAGES = floats((4, 5, 5))
SCRIPTABLE = {
    "LayerNorm": (lambda: nn.LayerNorm(8), floats((2, 8))),
    "RMSNorm": (lambda: nn.RMSNorm((2, 8)), floats((2, 8))),
    "AddLayerNorm": (lambda: nn.AddLayerNorm(8, dropout=0.1, return_sum=True), floats((8,), (8,))),
    "AddRMSNorm": (lambda: nn.AddRMSNorm(8, residual_in_fp32=True), floats((8,), (8,))),
    "SegmentLayerNorm": (lambda: nn.SegmentLayerNorm(8, segments=2, activation="relu"), floats((8,))),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4, momentum=None), floats((4,))),
    "BatchNorm2d": (lambda: WithResidual(nn.BatchNorm2d(4, activation="relu")), floats((4, 2, 2), (4, 2, 2))),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(4, activation="silu"), floats((4, 2, 2, 2))),
    "FrozenBatchNorm2d": (lambda: nn.FrozenBatchNorm2d(4, activation="relu"), IMAGES),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4, activation="silu"), IMAGES),
    "Conv1d": (lambda: nn.Conv1d(4, 2, 3, padding="same"), floats((4, 5))),
    "Conv2d": (lambda: WithResidual(nn.Conv2d(4, 4, 3, padding=1, activation="relu")), floats((4, 5, 5), (4, 5, 5))),
    "Conv3d": (lambda: nn.Conv3d(4, 2, 2, activation="relu"), floats((4, 3, 3, 3))),
    "FrozenBottleneck": (lambda: nn.FrozenBottleneck(4, 2, 8, stride=2), IMAGES),
    "BiasActivation": (lambda: nn.BiasActivation(8, "gelu_tanh"), floats((8,))),
    "Dropout": (nn.Dropout, floats((8,))),
    "SwiGLU": (nn.SwiGLU, floats((8,))),
    "GeGLU": (nn.GeGLU, floats((8,), (8,))),
    "MLP": (lambda: nn.MLP([8, 4, 2], activation="gelu"), floats((8,))),
    "MaskedSoftmax": (lambda: nn.MaskedSoftmax(2, is_causal=True), lambda n: (randn(n, n, n), ids(2, n, 1, n) > 0)),
    "RotaryEmbedding": (lambda: nn.RotaryEmbedding(4), lambda n: (randn(n, n + 1, 2, 6),)),
    "CrossEntropyLoss": (lambda: nn.CrossEntropyLoss(torch.rand(4), softcap=3, z_loss=0.1), with_labels(4)),
    "LinearCrossEntropyLoss": (lambda: nn.LinearCrossEntropyLoss(8, 4, bias=True), with_labels(8)),
    "SigmoidFocalLoss": (lambda: nn.SigmoidFocalLoss(reduction="mean"), with_labels(4)),
    "Embedding": (lambda: nn.Embedding(5, 4), lambda n: (ids(5, n, 2),)),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(5, 4), lambda n: (ids(5, n, 2),)),
    "EmbeddingTables": (lambda: nn.EmbeddingTables([3, 5], 4, hash_ids=True), lambda n: (ids(99, n, 2),)),
    "EmbeddingTables-ragged": (lambda: nn.EmbeddingTables([4, 5], 4, "mean"), ragged),
    "DotInteraction": (nn.DotInteraction, floats((4, 8))),
    "LSTM": (lambda: nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True, forget_bias=1), floats((4, 4))),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True, norm_residual=True), padded_attention),
    "TransformerLayer": (
        lambda: nn.TransformerLayer(8, 2, 8, activation="gelu_tanh", batch_first=True),
        floats((4, 8)),
    ),
    "TransformerLayer-packed": (Packed, lambda n: (randn(2 * n + 1, 8), torch.arange(n + 1, device=DEVICE) * 2)),
}
TRACEABLE = {
    "MixtureOfExperts": (lambda: nn.MixtureOfExperts(8, 4, 3, 2, bias=True, balance_loss=True), floats((2, 8))),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(4, activation="relu"), IMAGES),
    "BlockSparseLinear": (lambda: nn.BlockSparseLinear(LAYOUT, 8, gate="learned", weight_norm=True), floats((16,))),
    **{
        f"BlockSparse{kind}{dims}d": (
            lambda name=f"BlockSparse{kind}{dims}d": getattr(nn, name)(LAYOUT, 8, 2),
            floats((16, *[2] * dims)),
        )
        for kind in ("Conv", "ConvTranspose")
        for dims in (1, 2, 3)
    },
    "ConvEdgeBias": (lambda: nn.ConvEdgeBias(4, (5, 5), 3, padding=1), IMAGES),
    "LSTM-sparse": (lambda: nn.LSTM(4, 16, batch_first=True, layout=LAYOUT, block_size=8), floats((2, 4))),
    "LSTM-normalized": (lambda: nn.LSTM(4, 8, batch_first=True, layer_norm=True), floats((2, 4))),
    "TransducerJoint": (lambda: nn.TransducerJoint(activation="relu"), floats((3, 4), (2, 4))),
    "RNNTLoss": (nn.RNNTLoss, lambda n: (randn(n, 3, 3, 4), *transcripts(n))),
    "JointRNNTLoss": (lambda: nn.JointRNNTLoss(4, 4), lambda n: (randn(n, 3, 4), randn(n, 3, 4), *transcripts(n))),
    "DeepSpeedTransformerLayer": (deepspeed_layer, floats((4, 8))),
}
MODULES = SCRIPTABLE | TRACEABLE
QUICK = {"LayerNorm", "BatchNorm2d", "TransformerLayer"}


def built(name):
    build, inputs_of = MODULES[name]
    module = build().to(DEVICE).eval()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 4)
    return module, inputs_of


def pairs():
    for name in MODULES:
        for recorder in [trace, export, strict_export, older_onnx, newer_onnx, *[script, fx] * (name in SCRIPTABLE)]:
            quick = recorder in (trace, script, fx) or (name in QUICK and recorder in (export, older_onnx))
            marks = [] if quick else pytest.mark.full
            yield pytest.param(name, recorder, id=f"{name}-{recorder.__name__}", marks=marks)


@pytest.mark.parametrize(("name", "recorder"), pairs())
def test_modules(name, recorder):
    check_recording(recorder, *built(name))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, leaky_relu(0.2)])
def test_every_activation_is_recorded(activation):
    check_recording(fx, nn.BiasActivation(8, activation, DEVICE), floats((8,)))


def test_every_module_is_recorded():
    assert set(nn.__all__) <= set(MODULES)


@pytest.mark.parametrize(
    ("recorder", "node"),
    [(trace, "aten::layer_norm"), (script, "aten::layer_norm"), (export, "aten.layer_norm"), (fx, "al.layer_norm(")]
    + [(older_onnx, "LayerNormalization"), pytest.param(newer_onnx, "LayerNormalization", marks=pytest.mark.full)],
)
def test_a_norm_is_torchs_own_node(recorder, node):
    assert node in check_recording(recorder, *built("LayerNorm"))


@pytest.mark.parametrize("recorder", [trace, script, export, fx])
def test_a_recorded_batch_norm_trains_as_torchs(recorder):
    twin, input = torch.nn.BatchNorm2d(4).to(DEVICE), randn(5, 4, 2, 2)
    recorded, _ = recorder(nn.BatchNorm2d(4).to(DEVICE), (randn(3, 4, 2, 2),))
    state = {name.removeprefix("child."): tensor for name, tensor in recorded.state_dict().items()}
    for name, tensor in twin.state_dict().items():
        state[name].copy_(tensor)
    torch.testing.assert_close(recorded(input), twin(input))
    torch.testing.assert_close(state, dict(twin.state_dict()))


@pytest.mark.parametrize("recorder", [trace, script])
def test_a_recorded_norm_takes_a_mix_of_dtypes(recorder):
    norm, input = nn.LayerNorm(8).to(DEVICE), randn(3, 8, dtype=torch.float16)
    torch.testing.assert_close(recorder(norm, (input,))[0](input), norm(input))


@pytest.mark.parametrize("name", ["Conv1d", "SwiGLU", "AddLayerNorm"])
def test_fx_takes_a_root_with_optional_inputs(name):
    check_recording(lambda module, _: (torch.fx.symbolic_trace(module), ""), *built(name))


@pytest.mark.kernels
def test_scripting_leaves_the_model_on_its_kernels():
    model = torch.nn.Sequential(nn.LayerNorm(8), nn.BatchNorm1d(8)).to(DEVICE)
    jit().script(model)
    with OperatorCalls() as seen:
        model(randn(3, 8))
    assert len(seen.calls) > 1


def test_a_scripted_encoder_takes_torchs_nested_tensors():
    encoder = torch.nn.TransformerEncoder(nn.TransformerLayer(8, 2, 8, batch_first=True), 2).to(DEVICE).eval()
    input, padding = randn(2, 3, 8), numbers([[False, False, True], [False] * 3])
    with torch.no_grad():
        scripted = jit().script(encoder)(input, src_key_padding_mask=padding)
        torch.testing.assert_close(scripted[~padding], encoder(input, src_key_padding_mask=padding)[~padding])


@pytest.mark.parametrize("name", TRACEABLE)
def test_what_cannot_be_scripted_says_so(name):
    with pytest.raises(NotImplementedError, match=r"Use torch\.jit\.trace"):
        jit().script(built(name)[0])


def test_recorded_tables_refuse_an_id_of_the_next_table():
    traced, _ = trace(nn.EmbeddingTables([3, 5], 4), (torch.zeros(2, 2, dtype=torch.int64),))
    with pytest.raises(RuntimeError, match="out of range"):
        traced(torch.tensor([[3, 0]]))


def test_a_recording_names_the_gradient_that_it_loses():
    record = jit().trace
    with pytest.warns(RuntimeWarning, match="leaves out what quantize and filter_gradient do"):
        record(lambda input: functional.filter_gradient(input, 2.0), randn(3), check_trace=False)


@pytest.mark.parametrize(
    "name", [name for name in functional.__all__ if hasattr(getattr(functional, name), "__prepare_scriptable__")]
)
def test_functions_script_with_their_own_arguments(name):

    function = getattr(functional, name)
    scripted = [argument.name for argument in jit().script(function).schema.arguments]
    assert scripted == list(inspect.signature(function).parameters)


# The other cases are of modules, and swap their parameters in a way that a tracer refuses.
FUNCTIONS = {name: case for name, case in CASES.items() if name.split("-")[0] not in ("lstm", "layer", "multihead")}


class OfTensors(torch.nn.Module):
    """A case as a function of its tensors alone."""

    def __init__(self, case, inputs):
        super().__init__()
        self.ours, self.names = case.ours, [name for name, value in inputs.items() if torch.is_tensor(value)]
        self.options = {name: value for name, value in inputs.items() if name not in self.names}

    def forward(self, *tensors):
        return as_tuple(self.ours(**self.options, **dict(zip(self.names, tensors, strict=True))))


@pytest.mark.parametrize("recorder", [trace, pytest.param(export, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions(case, recorder, monkeypatch):
    first, second = (case.inputs(maker(), batch, *case.shapes[0][1:]) for batch in (11, 13 if case.batched else 11))
    module = OfTensors(case, first)
    recorded, graph = recorder(module, tuple(first[name].detach() for name in module.names))
    assert "torchweld::" not in graph and "ops.torchweld" not in graph
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    tensors = [second[name].detach() for name in module.names]
    results, expected, again = (
        recorders.outputs(run(*map(torch.clone, tensors))) for run in (recorded, module, module)
    )
    if all(map(torch.equal, expected, again)):
        torch.testing.assert_close(results, expected, rtol=2e-4, atol=2e-4)
    else:  # Its masks are now torch's.
        assert [(out.shape, out.dtype) for out in results] == [(out.shape, out.dtype) for out in expected]
