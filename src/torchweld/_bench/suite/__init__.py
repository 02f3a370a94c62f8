"""Every benchmark that `torchweld bench` runs."""

from torchweld._bench.suite import (
    attention,
    block_attention,
    block_linear,
    conv,
    dense,
    embedding,
    experts,
    layer,
    loss,
    lstm,
    norm,
    optimizers,
    speech,
)

_FAMILIES = (
    optimizers, norm, dense, experts, loss, attention, layer, conv, speech, embedding, block_linear, block_attention,
    lstm,
)  # fmt: skip
BENCHMARKS = {benchmark.name: benchmark for family in _FAMILIES for benchmark in family.BENCHMARKS}
