"""What a release saved, and the numbers that it gave when it went on from each file.

A case builds some parts (a model, its optimizer, ...) and can advance them. Its folder in the archive has the parts'
state dicts, the parts pickled whole, and the numbers that follow from each of the two.
"""

import io
import pickletools
import pkgutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

TORCHWELD, APEX = (Path(__file__).with_name(f"{package}-0.1.0.zip") for package in ("torchweld", "apex"))


class Case(NamedTuple):
    build: Callable[[], dict]
    advance: Callable[..., object]  # Takes the parts by name, and returns tensors.
    forms: tuple[str, ...] = ("state", "whole")


def wave(*shape, phase=0.0):
    """Values that depend on no random generator, and so on no version of torch."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps * 0.7 + steps.square() * 0.013 + phase).sin().float().view(shape)


def ids(bound, *shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 + 3).remainder(bound).view(shape)


def module_case(build, *inputs, **options):
    """A forward and a backward. Without `training`, random modules give the same numbers everywhere."""
    training = options.pop("training", True)

    def parts():
        model = build().train(training)
        with torch.no_grad():
            for param in model.parameters():
                param.add_(0.1 * torch.randn_like(param))
        return {"model": model}

    def advance(model, device="cpu"):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(device).clone().requires_grad_(x.is_floating_point()), (inputs, options)
        )
        outputs = [out for out in tree_leaves(model(*args, **kwargs)) if out is not None]
        sum((out * wave(*out.shape, phase=1).to(out)).sum() for out in outputs).backward()
        leaves = [*filter(torch.is_tensor, tree_leaves((args, kwargs))), *model.parameters()]
        grads = [leaf.grad.to_dense().flatten()[:64] for leaf in leaves if leaf.grad is not None]
        model.zero_grad()
        return outputs, grads, [buffer.clone() for buffer in model.buffers()]

    return Case(parts, advance)


def numbers(case, parts, **where):
    tensors = tree_leaves(case.advance(**parts, **where))
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def read(archive, name, device="cpu"):
    with zipfile.ZipFile(archive) as files:
        return torch.load(io.BytesIO(files.read(name)), device, weights_only=not name.endswith("whole.pt"))


def restored(archive, name, case, form, device="cpu"):
    saved = read(archive, f"{name}/{form}.pt", device)
    if form == "whole":
        return saved
    parts = case.build()
    for key, state in saved.items():
        parts[key].load_state_dict(state)
    return parts


def check(archive, name, case, form, **where):
    """Goes on from the release's file, and returns the parts."""
    parts = restored(archive, name, case, form, **where)
    expected = read(archive, f"{name}/after-{form}.pt")
    torch.testing.assert_close(numbers(case, parts, **where), expected, rtol=1e-4, atol=2e-5)
    return parts


def write(archive, name, value):
    torch.save(value, buffer := io.BytesIO())
    write_bytes(archive, name, buffer.getvalue())


def write_bytes(archive, name, data):
    with zipfile.ZipFile(archive, "a") as files:
        files.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)


def write_case(archive, name, case):
    torch.manual_seed(1)  # The tests build with another seed, so a value that is not loaded shows.
    parts = case.build()
    numbers(case, parts)
    states = {key: part.state_dict() for key, part in parts.items() if hasattr(part, "state_dict")}
    for form in case.forms:
        write(archive, f"{name}/{form}.pt", parts if form == "whole" else states)
        write(archive, f"{name}/after-{form}.pt", numbers(case, restored(archive, name, case, form)))


def named_in(saved):
    """The module and name of each class and function that the bytes of a `torch.save` refer to."""
    with zipfile.ZipFile(io.BytesIO(saved)) as records:
        pickled = records.read(next(name for name in records.namelist() if name.endswith("data.pkl")))
    return {tuple(text.split()) for code, text, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}


def pickled_names(archive):
    with zipfile.ZipFile(archive) as files:
        return set().union(*(named_in(files.read(name)) for name in files.namelist() if name.endswith("whole.pt")))


def unresolved(archive):
    missing = []
    for module, name in sorted(pickled_names(archive)):
        try:
            if module.startswith(("torchweld", "apex")):
                pkgutil.resolve_name(f"{module}:{name}")
        except (ImportError, AttributeError):
            missing.append(f"{module}:{name}")
    return missing
