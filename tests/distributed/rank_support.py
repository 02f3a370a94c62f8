"""Processes that stay up between tests and run a test's body on every rank of a group."""

import atexit
import contextlib
import datetime
import functools
import importlib.util
import inspect
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, ROOT, full
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The smaller groups leave out rank 0, so a rank in the group is never the rank in the world.
GROUPS = {2: [1, 3], 3: [1, 2, 3]}
WORLD = 4
_BODIES = {}
# With no GPU the ranks are forked, and import torch once between them.
_CONTEXT = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint.state_dict", "hypothesis", "pytest"])


def _configure():
    """As the suite does. Folders have their own `conftest`, so the name alone may find another."""
    spec = importlib.util.spec_from_file_location("suite_conftest", ROOT / "tests/conftest.py")
    spec.loader.exec_module(conftest := importlib.util.module_from_spec(spec))
    conftest.pytest_configure()


def _serve(rank, ranks, backend, folder, pipe):
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/cold cache shared by the ranks"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", timeout, ranks, rank)
    _configure()
    groups = {size: dist.new_group(members, timeout) for size, members in GROUPS.items() if size < ranks}
    with contextlib.suppress(EOFError):
        while True:
            module, name, size, kernels, arguments = pipe.recv()
            os.environ["TORCHWELD_BACKEND"] = kernels
            torch.manual_seed(0)
            try:
                __import__(module)
                _BODIES[module, name](groups.get(size), **arguments)
                pipe.send(None)
            except BaseException:
                pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


class Pool:
    def __init__(self, ranks, backend):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(ranks):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_serve, args=(rank, ranks, backend, self.folder.name, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def run(self, size, task):
        waiting = [self.pipes[rank] for rank in GROUPS.get(size, range(size))]
        for pipe in waiting:
            pipe.send(task)
        while waiting:
            for pipe in multiprocessing.connection.wait(waiting):
                waiting.remove(pipe)
                if (failure := pipe.recv()) is not None:
                    pytest.fail(failure, pytrace=False)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_POOLS = {}


# For tests whose kernels are slow in Triton's interpreter, and have a quicker test on ranks.
kernels_in_full_run = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=[pytest.mark.kernels, pytest.mark.full]), "torch"], indirect=True
)


def on_ranks(*sizes, both_backends=True):
    """Runs `body(group, **fixtures)` in groups of these sizes: by default 2, 3 and 4 over gloo, and 1 over NCCL.

    Of the default sizes the quick run takes 3, whose shards are uneven or empty. A test of traffic, not of kernels,
    turns `both_backends` off: it then runs once, on the kernels if there is a GPU.
    """

    def decorate(body):
        _BODIES[body.__module__, body.__name__] = body

        @functools.wraps(body)
        def test(size, backend="auto", **arguments):
            kind = (1, "nccl") if size == 1 else (WORLD, "gloo")
            pool = _POOLS.pop(kind, None) or Pool(*kind)
            try:
                pool.run(size, (body.__module__, body.__name__, size, backend, arguments))
            except BaseException:  # The other ranks may be stuck in a collective.
                pool.close()
                raise
            _POOLS[kind] = pool

        names = ["size", *["backend"] * both_backends, *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        test = pytest.mark.parametrize("size", sizes or [3, full(2), full(4), pytest.param(1, marks=pytest.mark.gpu)])(
            test
        )
        return pytest.mark.xdist_group("ranks")(test)

    return decorate


def place(group):
    return dist.get_rank(group), dist.get_world_size(group)


def mesh_of(group):
    return DeviceMesh.from_group(group or dist.group.WORLD, DEVICE.type)


def uneven(group, total):
    """Sizes that add up to `total`: one large, then an empty one, then ones. Also this rank's slice."""
    rank, ranks = place(group)
    sizes = [0, 0, 1, 1][:ranks] if ranks > 2 else [0, 2][:ranks]
    sizes[0] = total - sum(sizes)
    return sizes, slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def summed(tensor, group):
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=group)
    return tensor


def whole(tensor):
    """A DTensor's values, by all-reduce, which gloo has for tensors on any device."""
    if not hasattr(tensor, "placements"):
        return tensor
    placement, local, mesh = tensor.placements[-1], tensor.to_local().detach(), tensor.device_mesh
    group = mesh.get_group(mesh.ndim - 1)
    if placement.is_shard():
        (rank, ranks), axis = place(group), placement.dim
        first = min(rank * -(-tensor.shape[axis] // ranks), tensor.shape[axis])
        padded = local.new_zeros(tensor.shape)
        padded.narrow(axis, first, local.shape[axis]).copy_(local)
        local = padded
    return local if placement.is_replicate() else summed(local, group)


class Traffic(TorchDispatchMode):
    """Lists the collectives, each with the bytes that this rank sends when it runs as a ring or directly."""

    def __init__(self, group):
        super().__init__()
        self.rank, self.ranks = place(group)
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented
        name, others = operator.__name__.split(".")[0].strip("_"), self.ranks - 1
        if operator.namespace == "c10d":
            if name == "allreduce":
                self.calls.append(("all_reduce", 2 * args[0][0].nbytes * others / self.ranks))
            elif "gather" in name:
                self.calls.append(("all_gather", sum(part.nbytes for part in tree_leaves(args[1])) * others))
            elif "reduce_scatter" in name:
                self.calls.append(("reduce_scatter", args[0].nbytes * others))
            elif "alltoall" in name or "all_to_all" in name:
                self.calls.append(("all_to_all", args[1].nbytes - args[4][self.rank] * args[1].itemsize))
            elif name != "recv":
                self.calls.append((name, args[0][0].nbytes))
        elif operator.namespace == "_c10d_functional" and name.startswith(("all_", "reduce_")):
            self.calls.append((name, None))
        return operator(*args, **kwargs or {})

    @property
    def names(self):
        return [name for name, _ in self.calls]

    @property
    def bytes(self):
        return sum(sent for _, sent in self.calls)
