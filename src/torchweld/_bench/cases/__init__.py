"""Every case and benchmark. An op that is listed here gets the contract tests and a row in `torchweld bench`."""

from torchweld._bench.cases import (
    attention,
    block_attention,
    block_linear,
    conv,
    dense,
    dlrm,
    indexing,
    layer,
    loss,
    lstm,
    norm,
    optimizers,
    pointwise,
    recommendation,
    resnet,
    rotary,
    row_ops,
    softmax,
    speech,
    training_steps,
    vision,
)

_OPS = (
    norm, pointwise, loss, softmax, rotary, dense, attention, layer, vision, conv, indexing, speech, recommendation,
    block_linear, block_attention, lstm, row_ops,
)  # fmt: skip
CASES = {case.name: case for family in _OPS for case in family.CASES}
BENCHMARKS = {
    benchmark.name: benchmark
    for family in (optimizers, *_OPS, training_steps, resnet, dlrm)
    for benchmark in family.BENCHMARKS
}
