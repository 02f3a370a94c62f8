"""Runs the ops with every launch replaced by a compilation for a GPU that need not be present.

Usage: python offline_compiler.py CAPABILITY [--few]. Prints one JSON line for each distinct kernel built. With `--few`,
a kernel with no matrix product is built only in its first variant and at its widest rows.
It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import ast
import json
import os
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from torchweld import functional, nn, optim, sparsity
from torchweld._bench.accuracy import evaluate
from torchweld._bench.cases import CASES
from torchweld._core import backend, launch
from torchweld._core.case import Maker
from torchweld._ops.attention.varlen.batched import attend_if_faster
from torchweld._ops.blocksparse.pruning.autograd import kept_sums
from torchweld._ops.blocksparse.rows.api import copy_closed_
from torchweld._ops.loss.split_cross_entropy.autograd import split_loss_backward
from torchweld._ops.norm.sync_norm.autograd import merge_reports


def compile_instead_of_launching(capability, report, few=False):
    """Calls `report(kernel, constants, compiled)` once for each variant of each kernel."""
    seen, built = set(), set()

    def build(kernel, programs, *arguments, **constants):
        widest = constants.get("BLOCK", 0) * constants.get("PIECES", 1) >= 8192
        if few and kernel in built and "PRECISION" not in constants and not widest:
            return
        built.add(kernel)
        compiled = kernel.build(arguments, constants)[0]
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            report(kernel, constants, compiled)

    os.environ["TORCHWELD_BACKEND"] = "triton"
    target = GPUTarget("cuda", capability, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    triton.runtime.driver.set_active(driver)
    backend.interpreting = lambda: True
    launch.Kernel.__call__ = build


def refuse_lost_assignments():
    """After `last = key`, Triton takes `last = key` in a loop for no change, although `key` moves on.

    It then compiles a wrong kernel with no warning, and the interpreter runs the right one.
    """
    find_carries = CodeGenerator._find_carries

    def checked(generator, loop, before, *arguments, **options):
        found = find_carries(generator, loop, before, *arguments, **options)
        names = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        carried, first_values, _ = found
        for name in {node.id for node in names} - set(carried):
            value = before[name].handle if isinstance(before.get(name), triton.language.tensor) else None
            assert value is None or value not in first_values, f"the loop loses {name}"
        return found

    CodeGenerator._find_carries = checked


def describe(kernel, constants, compiled):
    loads = re.findall(r"ld\.global\S*|cp\.async\.c[ga]\S*", compiled.asm["ptx"])
    wide = any(re.search(r"v4\.[bf]32|v2\.b64|async\.cg", load) for load in loads)
    print(json.dumps({"kernel": kernel.name, "shared": compiled.metadata.shared, "wide_loads": wide}), flush=True)


def run_ops(device, dtype):
    make = Maker(device, dtype)
    for case in CASES.values():
        evaluate(case.ours, case.inputs(make, *case.shapes[0]))


def run_largest_tiles(device, dtype):
    make = Maker(device, dtype)
    query, visible = make(2, 2, 16, 64), torch.ones(16, 16, dtype=torch.bool, device=device)
    attend_if_faster(query, query, query, visible, 0.1).sum().backward()
    # The widest rows that stay in registers need the most shared memory.
    for name, width in [
        ("add_layer_norm", 8192),
        ("layer_norm", 12288),
        ("layer_norm", 33000),
        ("cross_entropy", 30522),
    ]:
        evaluate(CASES[name].ours, CASES[name].inputs(make, 2, width))


def run_optimizers(device):
    builders = [
        lambda params: optim.AdamW(params, max_grad_norm=1.0, precision="remainder", amsgrad=True, clip_sigmas=3.0),
        lambda params: optim.LAMB(params, precision="master", saturate=1.0, zero_nonfinite=True),
        lambda params: optim.LARC(optim.SGD(params, momentum=0.9, nesterov=True, precision="stochastic")),
        lambda params: optim.NovoGrad(params, norm_type=float("inf")),
        optim.Adagrad,
        optim.Adafactor,
    ]
    for build in builders:
        params = [
            torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in [(3, 5), (5,)]
        ]
        for param in params:
            param.grad = torch.ones_like(param)
        build(params).step()


def run_pruning(device, dtype):
    layer = torch.nn.Linear(16, 8, bias=False, device=device, dtype=dtype)
    pruner, optimizer = sparsity.Pruner(layer, "2d"), optim.SGD(layer.parameters(), momentum=0.9, max_grad_norm=1.0)
    pruner.prune()
    pruner.attach(optimizer)
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer.step()
    kept_sums(torch.ones(8, 16, device=device), torch.zeros(1, 4, dtype=torch.int32, device=device))


def run_tables(device, dtype):
    for build, mode in [(optim.RowwiseAdagrad, "mean"), (optim.SparseAdam, "sum")]:
        tables = nn.EmbeddingTables([4, 9], 128, mode, device=device, dtype=dtype, hash_ids=True)
        build(tables.parameters(), precision="stochastic", in_backward=True)
        tables(torch.zeros(10, 2, dtype=torch.int64, device=device)).sum().backward()
    tables(torch.zeros(1, 2, 16, dtype=torch.int64, device=device))


def run_rank_stages(device, dtype):
    running = [torch.ones(8, device=device, dtype=dtype) for _ in range(2)]
    merge_reports(torch.ones(2, 17, device=device), *running, 1, 0.1)
    rows, labels = torch.ones(2, device=device), torch.zeros(2, 1, dtype=torch.int64, device=device)
    logits, weight = torch.ones(2, 1100, 1, device=device, dtype=dtype), torch.ones(2200, device=device)
    options = {"ignore_index": -100, "smoothing": 0.1, "softcap": 0.0, "z_loss": 0.0}
    split_loss_backward(rows, rows.repeat(2, 1), logits, labels, weight, first_class=1100, num_classes=2200, **options)


def run_block_sparse(device, dtype):
    """The kernels that no case launches."""
    make, hub = Maker(device, dtype), torch.zeros(4, 33, dtype=torch.bool)
    hub[0] = True  # A row so long that it is cut into pieces.
    layer = nn.BlockSparseLinear(hub, 32, device=device, dtype=dtype, gate="fixed", weight_norm=True)
    layer(make(1, 33 * 32))
    copy_closed_(make(33, 32, 32).detach(), layer.weight.detach(), layer.gate)
    functional.block_sparse_softmax(make(33, 32, 32), layer.layouts["layout"], is_causal=True)
    functional.quantize(make(8), functional.FloatFormat(stochastic=True, adapt="max"))
    functional.filter_gradient(make(8), forward=True)
    functional.concrete_gate(make(8))
    functional.segment_layer_norm(make(32, 16), segments=2, feature_dim=0, activation="relu").sum().backward()


def run_everything(device, dtype):
    run_ops(device, dtype)
    run_optimizers(device)
    run_pruning(device, dtype)
    run_tables(device, dtype)
    run_rank_stages(device, dtype)
    run_block_sparse(device, dtype)


if __name__ == "__main__":
    refuse_lost_assignments()
    compile_instead_of_launching(int(sys.argv[1]), describe, "--few" in sys.argv)
    run_everything(torch.device("cpu"), torch.bfloat16)
    run_largest_tiles(torch.device("cpu"), torch.bfloat16)
