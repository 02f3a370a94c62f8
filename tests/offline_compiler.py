"""Runs the ops with every launch replaced by a build for a card that need not be present.

It prints one JSON line for each variant of each kernel. It is a program of its own because Triton cannot both
interpret and compile in one process.
"""

import argparse
import ast
import contextlib
import functools
import json
import os
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import kernel_workloads
import torch
import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.compiler import make_backend

from torchweld._bench.accuracy import evaluate
from torchweld._core import backend, cards, launch

CPU = torch.device("cpu")


class PartialBuild(NamedTuple):
    """What `Kernel.build` and the tests read of a compiled kernel."""

    name: str
    hash: str
    metadata: SimpleNamespace
    asm: dict


class _Allocated(Exception):
    """Ends a build once its shared memory is laid out."""


def compile_up_to(last, source, target, options):
    """Triton's stages up to "ptx", or up to "shared": the layout of shared memory, which comes before LLVM's work."""
    compiler, context = make_backend(target), ir.context()
    options, stages = compiler.parse_options(options), {}
    ir.load_dialects(context)
    compiler.load_dialects(context)
    compiler.add_stages(stages, options, source.language)
    functions, metadata = compiler.get_codegen_implementation(options), {"target": target, **vars(options)}
    module = source.make_ir(target, options, functions, compiler.get_module_map(), context)
    module = stages["ttir"](module, metadata)
    name, asm = module.get_entry_func_name(), {"ttir": str(module)}
    module = stages["ttgir"](module, metadata)

    def stop(passes_so_far, *_):
        passes_so_far.run(module, "allocate")
        raise _Allocated

    if last == "ptx":
        asm["ptx"] = stages["ptx"](stages["llir"](module, metadata), metadata)
    else:
        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop), contextlib.suppress(_Allocated):
            stages["llir"](module, metadata)
    shared = SimpleNamespace(shared=module.get_int_attr("ttg.shared"))
    return PartialBuild(name, source.hash() + options.hash(), shared, asm)


def compile_instead_of_launching(capability, report, last="cubin", wanted=lambda kernel, name: True):
    """Calls `report(kernel, constants, compiled)` once for each variant whose name in a profile is `wanted`."""
    seen = set()

    def build(kernel, programs, *arguments, **constants):
        name = kernel.profile_name(dict(zip(kernel.jit.arg_names, arguments, strict=False)) | constants)
        if not programs or not wanted(kernel, name):
            return
        if last != "cubin":
            kernel.jit.device_caches[0]  # The first use of a device sets `compile`.
            kernel.jit.compile = functools.partial(compile_up_to, last)
        compiled, fitted = kernel.build(arguments, constants)
        assert compiled.name == name, f"{name} was built as {compiled.name}"
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            report(kernel, fitted, compiled)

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
    loads = re.findall(r"ld\.global\S*|cp\.async\.c[ga]\S*", compiled.asm.get("ptx", ""))
    build = {
        "kernel": kernel.name,
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "stages": constants.get("STAGES", constants.get("num_stages")),
        "wide_loads": any(re.search(r"v4\.[bf]32|v2\.b64|async\.cg", load) for load in loads),
        "checks_overflow": "overflow detected" in compiled.asm["ttir"],
    }
    print(json.dumps(build), flush=True)


def first_variants_only():
    """Wants each kernel once, and prints the names of the variants that it passes over."""
    built = set()

    def wanted(kernel, name):
        if kernel in built:
            print(json.dumps({"kernel": kernel.name, "name": name}))
            return False
        built.add(kernel)
        return True

    return wanted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=cards.KNOWN_CARDS)
    parser.add_argument("work", choices=["kernels", "variants", "widest", "wide"])
    parser.add_argument("last", choices=["shared", "ptx", "cubin"], help="the last stage of each build")
    options = parser.parse_args()
    refuse_lost_assignments()
    wanted = first_variants_only() if options.work == "kernels" else lambda *_: True
    compile_instead_of_launching(options.capability, describe, options.last, wanted)
    with cards.standing_in(cards.KNOWN_CARDS[options.capability]):
        if options.work in ("kernels", "variants"):
            for run in kernel_workloads.EVERY_KERNEL:
                run(CPU, torch.bfloat16)
            return
        for wide in kernel_workloads.WIDEST_SHAPES if options.work == "widest" else kernel_workloads.WIDE_SHAPES:
            # TF32 moves fp32 products onto tensor cores, whose operands pass through shared memory differently.
            for precision in ["highest", "high"] if wide.dtype == torch.float32 else ["highest"]:
                torch.set_float32_matmul_precision(precision)
                evaluate(wide.case.ours, wide.inputs(CPU))


if __name__ == "__main__":
    main()
