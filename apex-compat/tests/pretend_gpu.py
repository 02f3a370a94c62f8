"""Lets libraries that insist on CUDA run on the CPU. With a GPU it does nothing."""

import contextlib
from unittest import mock

import torch
from support import DEVICE
from torch.overrides import TorchFunctionMode


class _OnCPU(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "cuda" in str(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if func is torch.Tensor.type and len(args) == 1 else result


@contextlib.contextmanager
def pretending_gpu(only_its_presence=False):
    if DEVICE.type == "cuda":
        yield
    elif only_its_presence:
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            yield
    else:
        stand_ins = {
            "current_device": lambda: "cpu",
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "manual_seed": lambda _: None,
            "_lazy_call": lambda *_: None,
        }
        random = mock.patch.object(torch.cuda.random, "get_rng_state", lambda device: torch.get_rng_state())
        with mock.patch.multiple(torch.cuda, **stand_ins), random, _OnCPU():
            yield
