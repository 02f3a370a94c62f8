"""Calls that between them launch every kernel, and the shapes at which kernels need the most shared memory."""

import dataclasses

import torch

from torchweld import functional, nn, optim, sparsity
from torchweld._bench.accuracy import evaluate
from torchweld._bench.cases import CASES
from torchweld._core.case import Case, Maker
from torchweld._ops.attention.varlen.batched import attend_if_faster
from torchweld._ops.blocksparse.attention.cases import attention_case
from torchweld._ops.blocksparse.pruning.autograd import kept_sums, transposed
from torchweld._ops.blocksparse.rows.api import copy_closed_
from torchweld._ops.dense.experts.api import run_experts
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8 import api as fp8
from torchweld._ops.dense.fp8.autograd import ActivationForm, NormForm
from torchweld._ops.dense.fp8.copies import kept_copies
from torchweld._ops.loss.split_cross_entropy.autograd import split_loss_backward
from torchweld._ops.norm.sync_norm.autograd import merge_reports


def run_ops(device, dtype):
    make = Maker(device, dtype)
    for case in CASES.values():
        evaluate(case.ours, case.inputs(make, *case.shapes[0]))


def run_optimizers(device, dtype):
    from torchweld._engine.newton_schulz_kernels import symmetric_product  # It imports Triton.

    builders = [
        lambda params: optim.AdamW(params, max_grad_norm=1.0, precision="remainder", amsgrad=True, clip_sigmas=3.0),
        lambda params: optim.LAMB(params, precision="master", saturate=1.0, zero_nonfinite=True),
        lambda params: optim.LARC(optim.SGD(params, momentum=0.9, nesterov=True, precision="stochastic")),
        lambda params: optim.NovoGrad(params, norm_type=float("inf")),
        lambda params: optim.AdamW(params, state_dtype=torch.int8),
        lambda params: optim.Muon(params[:1]),
        optim.Adagrad,
        optim.Adafactor,
    ]
    for build in builders:
        params = [torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in [(3, 5), (5,)]]
        for param in params:
            param.grad = torch.ones_like(param)
        build(params).step()
    square = torch.ones(1, 8, 8, dtype=torch.float16, device=device)
    symmetric_product(square, square, (1.0, 2.0, 3.0))


def run_pruning(device, dtype):
    layer = torch.nn.Linear(16, 8, bias=False, device=device, dtype=dtype)
    pruner, optimizer = sparsity.Pruner(layer, "2d"), optim.SGD(layer.parameters(), momentum=0.9, max_grad_norm=1.0)
    pruner.prune()
    pruner.attach(optimizer)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer.step()
    transposed(torch.ones(16, 8, device=device, dtype=dtype), 5)
    kept_sums(torch.ones(8, 16, device=device), torch.zeros(1, 4, dtype=torch.int32, device=device))


def run_tables(device, dtype):
    for build, mode in [(optim.RowwiseAdagrad, "mean"), (optim.SparseAdam, "sum")]:
        tables = nn.EmbeddingTables([4, 9], 128, mode, device=device, dtype=dtype, hash_ids=True)
        build(tables.parameters(), precision="stochastic", in_backward=True)
        tables(torch.zeros(10, 2, dtype=torch.int64, device=device)).sum().backward()
    tables(torch.zeros(1, 2, 16, dtype=torch.int64, device=device))
    mixed = nn.EmbeddingTables([4, 9], [16, 64], device=device, dtype=dtype)
    optim.RowwiseAdagrad(mixed.parameters(), weight_decay=0.1, in_backward=True)
    mixed(torch.zeros(4, dtype=torch.int64, device=device), torch.arange(5, device=device)).sum().backward()


def run_rank_stages(device, dtype):
    running = [torch.ones(8, device=device, dtype=dtype) for _ in range(2)]
    merge_reports(torch.ones(2, 17, device=device), *running, 1, 0.1)
    rows, labels = torch.ones(2, device=device), torch.zeros(2, 1, dtype=torch.int64, device=device)
    logits, weight = torch.ones(2, 1100, 1, device=device, dtype=dtype), torch.ones(2200, device=device)
    options = {"ignore_index": -100, "smoothing": 0.1, "softcap": 0.0, "z_loss": 0.0}
    split_loss_backward(rows, rows.repeat(2, 1), logits, labels, weight, first_class=1100, num_classes=2200, **options)


def run_block_sparse(device, dtype):
    """The kernels and options that no case reaches."""
    make, hub = Maker(device, dtype), torch.zeros(4, 33, dtype=torch.bool)
    hub[0] = True  # A row so long that it is cut into pieces.
    layer = nn.BlockSparseLinear(hub, 32, device=device, dtype=dtype, gate="fixed")
    layer(make(1, 33 * 32))
    copy_closed_(make(33, 32, 32).detach(), layer.weight.detach(), layer.gate)
    functional.block_sparse_softmax(make(33, 32, 32), layer.layouts["layout"], is_causal=True)
    functional.quantize(make(8), functional.FloatFormat(stochastic=True, adapt="max"))
    functional.segment_layer_norm(make(32, 16), segments=2, feature_dim=0, activation="relu").sum().backward()


def run_fp8(device, dtype):
    """FP8 has no cases, since its accuracy is not the other ops'. Frozen weights get kept copies."""
    make = Maker(device, dtype)
    first, second = torch.nn.Parameter(make(64, 32), requires_grad=False), make(32, 32)
    norm, last = fp8.Norm(NormForm(1e-5, False), make(32), None), fp8.Last(ActivationForm("silu", True), second, None)
    (out,) = fp8.layers(
        make(3, 32), [first], [make(64)], dtype, norm=norm, last=last, copies=(kept_copies([first]), None)
    )
    out.sum().backward()
    routed = CASES["routed_mlp"].inputs(make, 3, 32, 16, 2, 2).values()
    run_experts(*routed, None, None, Gate(), dtype, (None, None)).sum().backward()


def run_rare_forms(device, dtype):
    """Variants that no case's first shape reaches: masks in attention, and rows that are wide or cut into slabs."""
    make = Maker(device, dtype)
    query, visible = make(2, 2, 16, 64), torch.ones(16, 16, dtype=torch.bool, device=device)
    attend_if_faster(query, query, query, visible, 0.1).sum().backward()
    attend_if_faster(query, query, query).sum().backward()
    query, layout = make(1, 1, 64, 128), torch.ones(1, 1, dtype=torch.bool, device=device)
    masks, lengths = torch.ones(1, 64, 64, dtype=torch.bool, device=device), torch.tensor([50], device=device)
    functional.block_sparse_attention(
        query, query, query, layout, block_size=64, block_masks=masks, key_lengths=lengths, dropout_p=0.1
    ).sum().backward()
    for name, shape in [
        ("layer_norm", (2, 33000)),
        ("cross_entropy", (2, 30522)),
        ("linear_cross_entropy", (5, 16, 33003)),
    ]:
        evaluate(CASES[name].ours, CASES[name].inputs(make, *shape))


EVERY_KERNEL = [
    run_ops,
    run_optimizers,
    run_pruning,
    run_tables,
    run_rank_stages,
    run_block_sparse,
    run_fp8,
    run_rare_forms,
]


@dataclasses.dataclass(frozen=True)
class WideShape:
    case: Case
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self):
        return "-".join([self.case.name, "x".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")])

    def inputs(self, device):
        return self.case.inputs(Maker(device, self.dtype), *self.shape)


def _mixed_inputs(make, rows, width):
    return {"input": make(rows, width), "residual": make(rows, width, dtype=torch.float32), "weight": make(width)}


def _add_rms_norm(input, residual, weight):
    return functional.add_rms_norm(input, residual, weight.shape, weight, eps=1e-5, return_sum=True)


def _plain_add_rms_norm(drop, input, residual, weight):
    total = input + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight.to(total.dtype), 1e-5), total


# Both results are fp32, so backward prefetches three fp32 tensors.
_FP32_RESIDUAL = Case("add_rms_norm-fp32-residual", _mixed_inputs, _add_rms_norm, _plain_add_rms_norm, [])


def _packed_attention(size):
    return CASES["varlen_attention-causal-dropout"], (150, 2, 2, 2, size)


def _ranged_attention(size):
    return CASES["ranged_attention-dropout"], (150, 2, 2, 2, size)


def _block_attention(block, size):
    return attention_case(block, is_causal=True), (1, 2, 256, size, block, 60)


def _block_linear(rows, block):
    """4,352 rows fill any card, and so get the large tiles."""
    return CASES["block_sparse_linear"], (rows, 48, 48, block, 10) if block < 64 else (rows, 16, 16, block, 20)


# For each kernel that needs much shared memory, a shape at or near its largest need.
_WIDEST = [
    (_FP32_RESIDUAL, (300, 4096)),
    (CASES["layer_norm"], (300, 12288)),
    _packed_attention(128),
    _ranged_attention(128),
    _block_attention(64, 128),
    _block_linear(4352, 128),
    (CASES["lstm"], (64, 2, 8, 512)),
]
_NORMS = ("add_rms_norm-fp32-sum", "add_layer_norm", "rms_norm")
_WIDE = [
    *_WIDEST,
    *((CASES[name], (300, width)) for name in _NORMS for width in (2048, 6144, 8192, 12288)),
    (CASES["add_layer_norm"], (3, 32768)),
    *map(_packed_attention, (64, 256, 272)),
    *map(_ranged_attention, (64, 256)),
    *((CASES[name], (300, 1024, 1024, rank)) for name, rank in [("lora-siblings-dropout", 16), ("lora-gated", 128)]),
    *(_block_attention(*sizes) for sizes in [(16, 64), (32, 128), (64, 64), (128, 256), (64, 272)]),
    *(_block_linear(4352, block) for block in (8, 16, 32, 64)),
    *(_block_linear(33, block) for block in (64, 128)),
    (CASES["block_sparse_conv"], (2, 70, 1, 2, 128)),
    (CASES["block_sparse_scores"], (2, 2, 128, 128)),
    (CASES["routed_mlp"], (290, 136, 136, 3, 2)),
    (CASES["dot_interaction"], (2, 130, 384)),
    (CASES["batch_norm-add-relu"], (7, 128, 8, 8, 8)),
    (CASES["masked_softmax-causal-dropout"], (1, 1, 2, 16384)),
    (CASES["top_k_softmax"], (2, 32768)),
    (CASES["cross_entropy-weighted"], (3, 30522)),
    (CASES["rnnt_loss"], (1, 2, 4096, 8)),
]
WIDEST_SHAPES = [WideShape(*entry, torch.bfloat16) for entry in _WIDEST]
WIDE_SHAPES = [WideShape(*entry, dtype) for entry in _WIDE for dtype in (torch.bfloat16, torch.float32)]
