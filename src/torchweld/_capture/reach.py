"""Lists the Python state that a function can reach, starting from its closure and its globals.

Modules, optimizers and containers are watched whole. Of any other object, only the attributes are watched that the
reachable code names, so that a trainer's step count or its log may change between steps.
"""

import argparse
import collections
import functools
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from torchweld._capture import trees
from torchweld._capture.libraries import is_library, is_opaque, is_standard, package_of
from torchweld._capture.names import Names, names_in
from torchweld._capture.snapshot import CONSTANTS, MISSING, Place, Watchlist, item_label
from torchweld._engine.masking import Masks
from torchweld._engine.optimizer import FusedOptimizer

_LONGEST = 4096  # A longer container or array is taken for data, and only its length is watched.
_CONTAINERS = (dict, list, set, collections.deque)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_CALLED_IMPLICITLY = {"forward", "backward", "__call__", "__getitem__", "__getattr__", "__enter__", "__exit__"}


def _host_values(tensor: Tensor) -> Any:
    if tensor.numel() <= _LONGEST:
        return repr(tensor.tolist())
    return None if tensor.is_inference() else tensor._version


class Reach:
    """What is known of the code that one function runs. Each walk may add to it."""

    def __init__(self, function: Any, device_type: str) -> None:
        self.device_type = device_type
        self.roots = {id(function): (function, "self" if isinstance(function, types.MethodType) else "the step")}
        self.all_names, self.user_names = Names(), Names()
        inner = getattr(function, "func", function)
        self._home = package_of(getattr(inner, "__module__", None))  # The user's own package may be an installed one.

    def add_root(self, root: Any) -> None:
        self.roots.setdefault(id(root), (root, type(root).__name__))

    def is_users(self, module_name: str | None) -> bool:
        package = package_of(module_name)
        if package == self._home and package not in ("torch", "torchweld") and not is_standard(package):
            return True
        return not is_library(package)

    def walk(self, stepped: Iterable[Optimizer], arguments: Iterable[Any] = ()) -> "Walk":
        """Repeats until it finds no more code, since a name in one function leads to another function."""
        roots = [*self.roots.values(), *((value, "an argument") for value in arguments)]
        roots += [(optimizer, type(optimizer).__name__) for optimizer in stepped]
        while True:
            known = len(self.all_names) + len(self.user_names)
            walk = Walk(self, roots, set(map(id, stepped)))
            if len(self.all_names) + len(self.user_names) == known:
                return walk


class Walk:
    """One pass over all that the roots lead to.

    Attributes:
        watchlist: What the function's results may depend on.
        tallies: The counters and lists that the user's code only adds to.
        modules: Every module that was reached.
        iterators: The labels of those that the user's code may advance.
    """

    def __init__(self, reach: Reach, roots: list[tuple[Any, str]], stepped: set[int]) -> None:
        self.watchlist, self.tallies = Watchlist(), Watchlist()
        self.modules: list[Module] = []
        self.iterators: list[str] = []
        self._reach, self._stepped = reach, stepped
        self._seen: dict[int, Any] = {}
        self._queue = collections.deque(roots)  # Breadth first, so that each thing gets its shortest label.
        while self._queue:
            value, label = self._queue.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, label)

    def _follow(self, value: Any, label: str) -> None:
        if not issubclass(type(value), CONSTANTS) and id(value) not in self._seen:
            self._queue.append((value, label))

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensor(value, label)
        elif issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
            self._container(value, label)
            if self._reach.is_users(kind.__module__):
                self._object(value, label)
        elif issubclass(kind, Module):
            self.modules.append(value)
            self._whole(value, label)
        elif issubclass(kind, Optimizer):
            self._optimizer(value, label)
        elif kind is Masks:
            self._whole(value, label)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType or kind is types.BuiltinMethodType:
            self._follow(value.__self__, label)
            self._follow(getattr(value, "__func__", None), label)
        elif issubclass(kind, functools.partial):
            self._follow((value.func, value.args, value.keywords), label)
        elif issubclass(kind, (property, staticmethod, classmethod, functools.cached_property)):
            for name in ("fget", "fset", "__func__", "func"):
                self._follow(getattr(value, name, None), label)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            if self._reach.is_users(value.__name__):
                self._named(vars(value), f"{value.__name__}.", self._reach.user_names)
        elif issubclass(kind, np.ndarray):
            if value.size <= _LONGEST:
                self.watchlist.probes.append((value.tobytes, label))
        elif issubclass(kind, random.Random | np.random.Generator | np.random.RandomState):
            if kind is not random.SystemRandom:
                self.watchlist.probes.append((functools.partial(pickle.dumps, value), label))
        elif issubclass(kind, Iterator) and "next" in self._reach.user_names.variables:
            self.iterators.append(label)
        elif issubclass(kind, _NAMESPACES) or not is_opaque(kind):
            self._object(value, label)

    def _tensor(self, tensor: Tensor, label: str) -> None:
        self.watchlist.tensors.append((tensor, label))
        if tensor.requires_grad and tensor.is_leaf:
            self._container(vars(tensor), f"{label}.")
            self._follow(tensor._backward_hooks, f"the hooks of {label}")
            self._follow(tensor._post_accumulate_grad_hooks, f"the hooks of {label}")
        elif tensor.is_cpu and self._reach.device_type != "cpu" and not tensor.is_sparse and not tensor.is_pinned():
            # Its values are built into the graph. Pinned memory, in contrast, is copied anew on each replay.
            self.watchlist.probes.append((functools.partial(_host_values, tensor), f"the CPU tensor {label}"))

    def _container(self, container: Any, label: str) -> None:
        is_data = len(container) > _LONGEST and not isinstance(next(iter(container)), torch.nn.Parameter)
        if isinstance(container, _CONTAINERS):
            (self.watchlist.lengths if is_data else self.watchlist.containers).append((container, label))
        if is_data:
            return
        for key, item in list(dict.items(container) if isinstance(container, dict) else enumerate(container)):
            if not issubclass(type(item), CONSTANTS):
                self._follow(item, item_label(label, key))

    def _function(self, function: types.FunctionType) -> None:
        names, reach = names_in(function.__code__), self._reach
        is_users = reach.is_users(function.__globals__.get("__name__"))
        reach.all_names.add(names)
        if is_users:
            reach.user_names.add(names)
            for name in sorted(names.variables & function.__globals__.keys()):
                self._place(Place(function.__globals__, name, name), name, reach.user_names)
            self._follow(function.__defaults__, function.__name__)
            self._follow(function.__kwdefaults__, function.__name__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            place = Place(cell, "cell_contents", name)
            if is_users:
                self._place(place, name, reach.user_names)
            elif callable(wrapped := place.reader()()):  # What a library's decorator or hook wraps.
                self._follow(wrapped, name)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in (Module, Tensor) or is_standard(package := package_of(base.__module__)):
                continue
            if issubclass(base, Optimizer) and package in ("torch", "torchweld"):  # Their state is watched whole.
                continue
            members, names = vars(base), self._names_for(kind)
            named = (name for name in members if name in names.every and not name.startswith("__"))
            for name in (*named, *_CALLED_IMPLICITLY.intersection(members)):
                if self._reach.is_users(base.__module__):
                    self._place(Place(members, name, f"{base.__name__}.{name}"), name, names)
                elif hasattr(type(members[name]), "__get__"):
                    self._follow(members[name], name)

    def _names_for(self, kind: type) -> Names:
        """A library's code is assumed to read only the objects of a library."""
        modules = [base.__module__ for base in kind.__mro__ if not is_standard(package_of(base.__module__))]
        is_users = all(map(self._reach.is_users, modules)) and not issubclass(kind, collections.UserDict)
        return self._reach.user_names if is_users else self._reach.all_names

    def _object(self, value: Any, label: str) -> None:
        kind, names = type(value), self._names_for(type(value))
        self._follow(kind, label)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self.watchlist.lengths.append((attributes, f"the attributes of {label}"))
            self._named(attributes, f"{label}.", names)
        if isinstance(value, collections.UserDict | collections.UserList):
            self._follow(value.data, label)
        for base in kind.__mro__:
            for name in sorted(names.every.intersection(vars(base).get("__slots__", ()))):
                self._place(Place(value, name, f"{label}.{name}"), name, names)

    def _named(self, attributes: dict[str, Any], label: str, names: Names, apart: Iterable[str] = ()) -> None:
        for name in [name for name in attributes if name in names.every and name not in apart]:
            only_called = name not in names.read and name not in names.written and name not in names.appended
            if not only_called or callable(attributes[name]):
                self._place(Place(attributes, name, label + name), name, names)

    def _whole(self, value: Any, label: str, apart: Iterable[str] = ()) -> None:
        attributes, names = vars(value), self._reach.all_names
        self.watchlist.places.append(Place(value, "__class__", f"the class of {label}"))
        self._follow(type(value), label)
        unread = [name for name in attributes if name in names.every and name not in names.read]
        if not apart and not any(self._is_tally(name, attributes[name], names) for name in unread):
            self._container(attributes, f"{label}.")
            return
        self.watchlist.lengths.append((attributes, f"the attributes of {label}"))
        for name in attributes:
            if name not in apart:
                self._place(Place(attributes, name, f"{label}.{name}"), name, names)

    def _optimizer(self, optimizer: Optimizer, label: str) -> None:
        names = self._reach.user_names
        keys = {
            "params",
            *(names.strings if "param_groups" in names.every else ()),
        }  # Those that the user's code reads.
        is_stepped = id(optimizer) in self._stepped
        if is_stepped and isinstance(optimizer, FusedOptimizer):
            # A replay reads the groups' numbers from a table, so they may change. What shapes the launches may not.
            self._whole(optimizer, label, apart=("param_groups", "defaults"))
            self.watchlist.probes.append((optimizer._launch_options, f"the options of {label}"))
        elif is_stepped:
            self._whole(optimizer, label)
        elif not isinstance(optimizer, FusedOptimizer):  # It may be a wrapper, such as Accelerate's.
            self._follow(type(optimizer), label)
            self._named(vars(optimizer), f"{label}.", self._reach.all_names, apart=("param_groups", "state"))
        self.watchlist.places.append(Place(optimizer, "param_groups", f"{label}.param_groups"))
        self.watchlist.containers.append((optimizer.param_groups, f"{label}.param_groups"))
        for index, group in enumerate(optimizer.param_groups):
            for key in keys.intersection(group):
                self._place(Place(group, key, f"{label}.param_groups[{index}][{key!r}]"), "", Names())
            for tensor in trees.tensors_in([value for key, value in group.items() if key != "params"]):
                self._follow(tensor, f"{label}.param_groups[{index}]")

    def _place(self, place: Place, name: str, names: Names) -> None:
        value = place.reader()()
        if not self._is_tally(name, value, names):
            self.watchlist.places.append(place)
            if value is not MISSING:
                self._follow(value, place.label)
        elif name in self._reach.user_names.every:
            self.tallies.places.append(place)
            if isinstance(value, _CONTAINERS):
                watched = self.tallies.lengths if name in names.appended else self.tallies.containers
                watched.append((value, place.label))

    @staticmethod
    def _is_tally(name: str, value: Any, names: Names) -> bool:
        """Whether the code only counts or collects in this value, so that no result can depend on it."""
        if name in names.read:
            return False
        if name in names.appended:
            return isinstance(value, list | collections.deque)
        if name not in names.written:
            return False
        if isinstance(value, dict | list):
            return all(isinstance(item, int | float) for item in (value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float)
