"""Each main op against eager torch at sizes that no case names: odd widths, few rows, and very many."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchweld._bench import timing
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Run, forward_and_backward
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker, Shape, leaves

_CHECKED_ELEMENTS = 2**22  # Of a larger input only some rows are checked, since the oracle is in float64.


class Sweep(NamedTuple):
    axes: str
    shapes: Sequence[Shape]
    dtype: torch.dtype = torch.bfloat16


_ROWS = [
    (1, 4096),
    (8, 4096),
    (256, 1000),
    (16384, 4095),
    (16384, 777),
    (1_000_000, 33),
    (64, 100_003),
    (163_840, 4096),
]
_IMAGES = [(2, 64, 7, 7), (8, 2048, 7, 7), (64, 3, 224, 224), (64, 131, 55, 55), (2560, 64, 56, 56)]
_ROW_OPS = "layer_norm", "rms_norm", "add_layer_norm", "bias_gelu", "dropout", "swiglu"
SWEEPS = {
    **dict.fromkeys(_ROW_OPS, Sweep("rows, width", _ROWS)),
    "cross_entropy": Sweep(
        "rows, classes", [(1, 50257), (8, 128_256), (256, 1000), (1_000_000, 10), (16384, 1001), (163_840, 4099)]
    ),
    "linear_cross_entropy": Sweep(
        "rows, width, classes", [(8, 4096, 128_256), (512, 768, 50257), (8192, 1023, 1001), (163_840, 256, 4096)]
    ),
    "masked_softmax": Sweep(
        "batch, heads, queries, keys",
        [(1, 8, 1, 4096), (64, 12, 197, 197), (2048, 4, 49, 49), (1, 4, 64, 40_001), (160, 16, 512, 512)],
    ),
    "rotary": Sweep(
        "batch, length, heads, size", [(1, 1, 32, 128), (8, 1001, 12, 80), (8, 2048, 1, 22), (80, 2048, 8, 128)]
    ),
    "batch_norm-add-relu": Sweep("batch, channels, positions; channels last", _IMAGES),
    "batch_norm-relu": Sweep("batch, channels, positions", [*_IMAGES, (32, 1000), (65536, 513), (4096, 256, 3)]),
    "group_norm-silu": Sweep(
        "batch, groups, channels, positions; images channels last",
        [
            (1, 32, 1280, 8, 8),
            (1, 32, 128, 512, 512),
            (16, 3, 99, 31, 31),
            (320, 32, 320, 32, 32),
            (32, 8, 256, 1001),
            (4096, 32, 512, 7),
        ],
    ),
    "max_pool": Sweep("batch, channels, positions; channels last", _IMAGES),
    "sigmoid_focal_loss": Sweep("rows, classes", [(8, 80), (1_000_000, 91), (4_000_000, 1), (19_200_000, 8)]),
    "index_mul_2d": Sweep(
        "ids, rows, width", [(8, 100_000, 64), (1_000_000, 4, 64), (200_000, 100_000, 301), (20_000_000, 100_000, 8)]
    ),
    "embedding_bag": Sweep(
        "bags, mean length, rows, width",
        [
            (8, 20, 400_000, 128),
            (65536, 1, 4, 128),
            (16384, 20, 100_000, 301),
            (64, 5000, 100_000, 64),
            (655_360, 10, 400_000, 16),
        ],
        torch.float16,
    ),
    "dot_interaction": Sweep(
        "batch, features, width",
        [(8, 27, 128), (16384, 27, 139), (65536, 4, 16), (2048, 201, 64), (655_360, 27, 32)],
        torch.float16,
    ),
}


def contenders(name: str, shape: Shape, device: torch.device) -> dict[str, Run]:
    """Checked, and warmed up."""
    case, make = CASES[name], Maker(device, SWEEPS[name].dtype)
    inputs = case.inputs(make, *shape)
    parts = -(-max(leaf.numel() for leaf in leaves(inputs).values()) // _CHECKED_ELEMENTS)
    check_case(case, case.inputs(make, max(shape[0] // parts, min(shape[0], 2)), *shape[1:]))
    runs = {OURS: forward_and_backward(case.ours, inputs), "eager": forward_and_backward(case.eager, inputs)}
    for run in runs.values():
        run()
    return runs


def measure(name: str, report: dict[str, Any]) -> dict[str, Any]:
    """Adds each shape's kernel times, forward plus backward, to the report, and returns that entry."""
    device, sweep = torch.device("cuda", torch.cuda.current_device()), SWEEPS[name]
    times = {}
    for shape in sweep.shapes:
        measured = timing.kernel_microseconds(contenders(name, shape, device), 5)
        times[" x ".join(map(str, shape))] = {contender: round(time, 1) for contender, time in measured.items()}
    report["cases"][name] = {"axes": sweep.axes, "us": times}
    return report["cases"][name]
