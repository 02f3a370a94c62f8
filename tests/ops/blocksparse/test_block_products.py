"""Block-sparse linear layers, convolutions and the separate parts of attention."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from blocksparse_support import IRREGULAR, assert_agrees, elements, matrix_of
from support import DEVICE, HALF, assert_same, channels_last, randn

from torchweld import functional, nn
from torchweld.blocksparse import BlockLayout

pytestmark = pytest.mark.usefixtures("poison")


def check_linear(flags, size, rows, dtype, feature_dim=-1):
    layout = BlockLayout(flags)
    shapes = (rows, flags.shape[1] * size), (layout.blocks, size, size), (len(flags) * size,), (layout.blocks,)
    input, *params = (randn(*shape, dtype=dtype, grad=True) for shape in shapes)

    def ours(input, weight, bias, gate):
        input = input.movedim(-1, feature_dim).contiguous()
        out = functional.block_sparse_linear(input, weight, layout, bias, gate=gate, feature_dim=feature_dim)
        return out.movedim(feature_dim, -1)

    def exact(input, weight, bias, gate):
        return F.linear(input, matrix_of(weight * gate[:, None, None], flags), bias)

    assert_agrees(ours, exact, input, *params)


@pytest.mark.parametrize(
    ("size", "dtype", "feature_dim"),
    [(8, HALF, 0), (16, HALF, -1), (32, torch.float32, 0), (64, HALF, -1), (128, HALF, 0)],
)
def test_linear_on_an_irregular_layout(size, dtype, feature_dim, backend):
    check_linear(IRREGULAR, size, 7, dtype, feature_dim)


@pytest.mark.kernels
def test_the_tiles_of_a_large_batch(monkeypatch):
    monkeypatch.setattr("torchweld._ops.blocksparse.matmul.kernels.multiprocessors", lambda _: 1)
    check_linear(IRREGULAR, 32, 260, HALF)


@pytest.mark.kernels
def test_long_sums_are_cut_into_pieces(monkeypatch):
    from torchweld._ops.blocksparse.matmul import kernels, tiling

    monkeypatch.setattr(kernels, "multiprocessors", lambda _: 9)
    monkeypatch.setattr(tiling, "_SHORTEST_PIECE", 1)
    hub = torch.zeros(3, 9, dtype=torch.bool)
    hub[1], hub[2, 4] = True, True
    layout = BlockLayout(hub)
    check_linear(hub, 8, 70, HALF)
    assert any(getattr(table, "slots", 0) > 1 for table in layout._derived.values())


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 16, 32, 64, 128])
@pytest.mark.parametrize(("rows", "dtype", "feature_dim"), [(9001, HALF, -1), (9008, HALF, 0), (33, torch.float32, -1)])
def test_every_tiling_with_hubs(size, rows, dtype, feature_dim):
    flags = torch.rand(2048 // size, 4096 // size) < 0.1
    flags[1], flags[:, 2] = True, True
    check_linear(flags, size, rows, dtype, feature_dim)


def test_a_layout_with_no_blocks_gives_the_bias(backend):
    check_linear(torch.zeros(1, 2, dtype=torch.bool), 16, 2, torch.float32)


@pytest.mark.parametrize("taps", [(), (2,)])
def test_weight_norm(taps, backend):
    layout = BlockLayout(IRREGULAR)

    def exact(weight, gain):
        matrix = matrix_of(weight, IRREGULAR).flatten(1)
        return matrix * gain[:, None] / matrix.square().sum(1, keepdim=True).clamp(min=1e-12).sqrt()

    def ours(weight, gain):
        return matrix_of(functional.block_sparse_weight_norm(weight, layout, gain), IRREGULAR).flatten(1)

    assert_agrees(ours, exact, randn(4, *taps, 16, 16, grad=True), randn(48, grad=True))


def test_conversions_keep_the_weight(monkeypatch):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    matrix, bias, input = randn(24, 32) * elements(IRREGULAR, 8), randn(24), randn(2, 3, 32)
    layer = nn.BlockSparseLinear.from_dense(matrix, 8, bias, weight_norm=True, gate="learned")
    assert_same(layer.layout, IRREGULAR)
    torch.testing.assert_close(layer(input), F.linear(input, matrix, bias))
    torch.testing.assert_close(layer.to_bsr().to_dense(), matrix)
    assert_same(nn.BlockSparseLinear.from_bsr(matrix.to_sparse_bsr(8)).to_dense(), matrix)
    assert layer.to_dense().requires_grad


def test_the_state_dict_brings_its_layout(monkeypatch):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    source, target = (nn.BlockSparseLinear(flags, 8, device=DEVICE, gate="fixed") for flags in (IRREGULAR, ~IRREGULAR))
    torch.save(source.state_dict(), file := io.BytesIO())
    state, weight, input = torch.load(io.BytesIO(file.getvalue()), weights_only=True), target.weight, randn(2, 32)
    with pytest.raises(RuntimeError, match="layout must have shape"):
        target.load_state_dict(state | {"layout": ~IRREGULAR[:2]})
    assert_same(target.layout, ~IRREGULAR)
    target.load_state_dict(state)
    assert target.weight is weight
    assert_same(copy.deepcopy(target)(input), source(input))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BlockSparseLinear(IRREGULAR, 24), "block_size must be one of 8, 16"),
        (lambda: nn.BlockSparseLinear(IRREGULAR * 2, 8), "zeros and ones"),
        (lambda: nn.BlockSparseLinear(IRREGULAR[None], 8), r"\[out blocks, in blocks\]"),
        (lambda: nn.BlockSparseLinear(IRREGULAR, 8)(torch.ones(2, 24)), "4 blocks of 8 features"),
        (lambda: functional.block_sparse_linear(randn(32), randn(4, 8, 8), IRREGULAR), "must be a .*BlockLayout"),
        (lambda: functional.block_sparse_linear(randn(32), randn(5, 8, 8), BlockLayout(IRREGULAR)), "4 square blocks"),
        (lambda: nn.BlockSparseConv1d(IRREGULAR, 8, 3)(torch.ones(1, 32, 2)), "large enough"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("name", "extent", "taps", "options"),
    [
        ("Conv2d", (5, 4), (2, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}),
        ("Conv3d", (3, 2, 3), (2, 1, 2), {"stride": (1, 1, 2), "padding": (0, 1, 1)}),
        ("ConvTranspose2d", (3, 2), (3, 1), {"stride": 2, "padding": (1, 0), "output_padding": 1, "dilation": (2, 1)}),
    ],
)
def test_convolutions(name, extent, taps, options, backend):
    flags = torch.tensor([[0, 1], [1, 1]], dtype=torch.bool)
    layer = getattr(nn, "BlockSparse" + name)(flags, 8, taps, device=DEVICE, **options)

    def exact(input, weight, bias):
        filters = matrix_of(weight, flags)
        if "Transpose" in name:
            return F.conv_transpose2d(input, filters.transpose(0, 1), bias, **options)
        return getattr(F, name.lower())(input, filters, bias, **options)

    def ours(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input)

    assert_agrees(ours, exact, randn(2, 16, *extent, grad=True), layer.weight, randn(16, grad=True))
    assert_same(layer.to_dense(), matrix_of(layer.weight, flags))


@pytest.mark.parametrize(("transposed", "arrange"), [(False, torch.clone), (True, channels_last)])
def test_edge_bias_goes_by_the_taps_that_read_padding(transposed, arrange, backend):
    layer = nn.ConvEdgeBias(2, (4, 5), 3, (1, 1 if transposed else 2), 1, device=DEVICE, transposed=transposed)
    taps, image = 2.0 ** torch.arange(9.0).view(1, 1, 3, 3), torch.ones(1, 1, 4, 5)
    read = F.conv_transpose2d(image, taps, padding=1) if transposed else F.conv2d(image, taps, None, (1, 2), 1)
    codes = read.flatten().tolist()
    kinds = torch.tensor([list(dict.fromkeys([511, *codes])).index(code) for code in codes]).view(read.shape[2:])

    def exact(input, weight, bias):
        gain, shift = (F.pad(table, (0, 0, 1, 0), value=fill)[kinds] for table, fill in ((weight, 1), (bias, 0)))
        return input * gain.movedim(-1, 0) + shift.movedim(-1, 0)

    def ours(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, arrange(input))

    assert_agrees(ours, exact, randn(3, 2, *kinds.shape, grad=True), randn(8, 2, grad=True), randn(8, 2, grad=True))


def test_edge_bias_may_be_built_on_the_meta_device():
    layer, late = (nn.ConvEdgeBias(2, (4, 5), 3, padding=1, device=device) for device in (DEVICE, "meta"))
    torch.nn.init.normal_(layer.bias)
    late.to_empty(device=DEVICE).load_state_dict(layer.state_dict())
    input = randn(1, 2, 4, 5)
    assert_same(late(input), layer(input))


@pytest.mark.parametrize(
    ("flags", "transpose"), [(IRREGULAR, True), (torch.stack([IRREGULAR, ~IRREGULAR])[:, :2], False)]
)
def test_the_parts_of_attention(flags, transpose, backend):
    layout, (queries, keys) = BlockLayout(flags), (8 * blocks for blocks in flags.shape[-2:])
    allowed = torch.rand(elements(flags, 8).shape, device=DEVICE) < 0.8
    masks = allowed.unflatten(-1, (-1, 8)).unflatten(-3, (-1, 8)).transpose(-3, -2)[flags]
    causal = torch.ones_like(allowed).tril() | (torch.arange(keys, device=DEVICE) < 19)

    def ours(query, key, value):
        scores = functional.block_sparse_scores(query, key, layout, block_size=8)
        weights = functional.block_sparse_softmax(scores, layout, 0.3, is_causal=True, prefix=19, block_masks=masks)
        return functional.block_sparse_matmul(weights, value, layout, transpose=transpose)

    def exact(query, key, value):
        visible = elements(flags, 8) & allowed & causal
        weights = (query @ key.mT * 0.3).masked_fill(~visible, -1e9).softmax(-1) * visible
        return (weights.mT if transpose else weights) @ value

    lengths = queries, keys, queries if transpose else keys
    assert_agrees(ours, exact, *(randn(2, length, 5, grad=True) for length in lengths))
