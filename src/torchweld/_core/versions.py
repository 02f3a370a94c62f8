"""Everything that depends on the version of torch or Triton."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.fx

OLDEST_TRITON = (3, 6)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def triton_is_supported(version: str) -> bool:
    return _release(version) >= OLDEST_TRITON


def _has_launcher_per_kernel() -> bool:
    import triton

    return _release(triton.__version__) == (3, 6) and torch.version.hip is None


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What launches a compiled kernel, and what that takes between the stream and the kernel's own arguments."""
    launcher, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    if not _has_launcher_per_kernel() or launcher.global_scratch_size or launcher.profile_scratch_size:
        return launcher, (compiled.function, *metadata)
    modes = launcher.launch_cooperative_grid, launcher.launch_pdl
    return launcher.launch, (compiled.function, *modes, None, None, *metadata)


@functools.cache
def _launcher_builds() -> tuple[ThreadPoolExecutor, dict[str, Future[Any]]]:
    return ThreadPoolExecutor(16, "torchweld-launcher"), {}


def _start_launcher(source: Any) -> Future[Any]:
    """Only for the file that it leaves in Triton's cache. Having no metadata, it fails after that."""
    import triton

    pool, started = _launcher_builds()
    signature = re.sub(r"\*\w+", "*", str([*source.signature.values()]))
    if signature not in started:
        started[signature] = pool.submit(triton.runtime.driver.active.launcher_cls, source, None)
    return started[signature]


def watch_builds(jit: Any, device: int, when_parsed: Callable[[], None]) -> None:
    """Has each build that misses Triton's cache call `when_parsed` once its Python part is over.

    Triton 3.6 compiles a kernel and then a C launcher for it, which takes as long. This also has it do both at once.
    """
    import triton

    def compile_watched(source: Any, **options: Any) -> Any:
        make_ir, launchers = source.make_ir, []

        def parse(*arguments: Any, **keywords: Any) -> Any:
            launchers.extend([_start_launcher(source)] if _has_launcher_per_kernel() else [])
            module = make_ir(*arguments, **keywords)
            when_parsed()
            return module

        source.make_ir = parse
        try:
            return triton.compile(source, **options)
        finally:
            del source.make_ir
            for launcher in launchers:
                launcher.exception()

    jit.device_caches[device]  # The first use of a device sets `compile`.
    jit.compile = compile_watched


def start_triton() -> None:
    """What Triton does before its first build: it hashes its own files, and compiles its C helpers."""
    import triton

    triton.runtime.cache.triton_key()
    triton.runtime.driver.active  # noqa: B018


def constant_under_compile(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(*, callees_too: bool) -> Callable[[_Function], _Function]:
    """Dynamo starts no graph in this function. Unlike `torch.compiler.disable`, it breaks none that runs through it."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT)

    def mark(function: _Function) -> _Function:
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


is_jit_tracing: Callable[[], bool] = torch._C._is_tracing  # type: ignore[attr-defined]
# False while torch.compile runs its own fx tracer.
is_fx_tracing: Callable[[], bool] = torch.fx._symbolic_trace.is_fx_symbolic_tracing


def environment_reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get(name)`, which takes a microsecond where the variable is not set."""
    values, key = os.environ._data, os.environ.encodekey(name)  # type: ignore[attr-defined]
    return lambda: os.environ.decodevalue(values[key]) if key in values else None


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in one C++ loop, whether as many tensors have these types, dtypes, devices, shapes and strides."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def storage_has_other_owner(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor still uses this memory."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


def gpu_autocast_upcasts(aten_op: str) -> bool:
    """Whether autocast runs this norm in fp32. It does for `rms_norm` only in newer versions of torch."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_op}", "AutocastCUDA")


def matmul_takes_tf32() -> bool:
    """Whether torch's own fp32 products use TF32. The older flags raise once the newer ones have been set."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks, such as activation checkpointing's; None if there are none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def backward_keeps_graph() -> bool:
    """Whether the running backward pass leaves its saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def under_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` of the user's, such as FlopCounterMode, sees each op."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "_torchweld_passive", False) for mode in modes)


# Newer versions of torch rename these two. Builds without torch.distributed have neither name.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
reduce_scatter_single: Any = getattr(dist, "reduce_scatter_single", None) or getattr(
    dist, "reduce_scatter_tensor", None
)


def interleave_chunks(tensors: list[torch.Tensor], out: torch.Tensor) -> None:
    """In one launch, makes row `r` of `out` hold the `r`th chunk of each tensor's first axis, padded with zeros."""
    torch._chunk_cat(tensors, 0, len(out), out=out)


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` true in a backend. Older versions of torch set it only for Dynamo."""
    flags = vars(torch.compiler)
    if "_is_compiling_flag" not in flags:
        yield
        return
    was_compiling, flags["_is_compiling_flag"] = flags["_is_compiling_flag"], True
    try:
        yield
    finally:
        flags["_is_compiling_flag"] = was_compiling
