"""The public names are frozen. `public_names.txt` lists them with their signatures, and the command with its flags.

After a deliberate change, rewrite the list with `python tests/test_public_names.py`.
"""

import ast
import functools
import importlib
import inspect
import typing
from pathlib import Path

import pytest
import typer.main

import torchweld
from torchweld._cli.main import app

LISTING = Path(__file__).with_name("public_names.txt")
PACKAGE = Path(torchweld.__file__).parent
PLACES = (path.relative_to(PACKAGE.parent).with_suffix("").parts for path in PACKAGE.rglob("*.py"))
MODULES = sorted(name for name in (".".join(parts).removesuffix(".__init__") for parts in PLACES) if "._" not in name)
# Torch's documentation says what these do.
SELF_EVIDENT = {"forward", "extra_repr", "reset_parameters", "__call__", "__enter__", "__exit__"}


def exported(module_name):
    module = importlib.import_module(module_name)
    return [(name, getattr(module, name)) for name in sorted(module.__all__) if f"{module_name}.{name}" not in MODULES]


def own_classes(cls):
    """Torch's members differ between its versions, so only ours are listed."""
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "torchweld"]


def methods(cls):
    members = {name: member for base in reversed(own_classes(cls)) for name, member in vars(base).items()}
    kinds = property, classmethod, staticmethod, type(methods)
    return {
        name: member
        for name, member in sorted(members.items())
        if isinstance(member, kinds) and (not name.startswith("_") or name in SELF_EVIDENT)
    }


@functools.cache
def stored_on_self(cls):
    module = ast.parse(Path(inspect.getfile(cls)).read_text())
    body = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
    stores = (node for node in ast.walk(body) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if ast.unparse(node.value) == "self"} | set(inspect.get_annotations(cls))


def signature(function):
    """With no annotations, which print differently from one version of Python or torch to the next."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            keywords = typing.get_args(parameter.annotation)[0].__annotations__
            parameters += [inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...) for name in keywords]
        elif parameter.name not in ("self", "cls", "_cls"):
            default = parameter.default.__name__ if inspect.isroutine(parameter.default) else parameter.default
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def describe_class(name, cls):
    ours = own_classes(cls)
    constructor = next((vars(base)[key] for base in ours for key in ("__init__", "__new__") if key in vars(base)), None)
    twin = next((base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.")), None)
    yield f"class {name}{signature(getattr(constructor, '__func__', constructor)) if constructor else ''}"
    if twin:
        yield f"    is torch's {twin}"
    attributes = set().union(*map(stored_on_self, ours)) - methods(cls).keys()
    if public := sorted(attribute for attribute in attributes if not attribute.startswith("_")):
        yield f"    has {', '.join(public)}"
    for key, member in methods(cls).items():
        if key != "extra_repr":
            yield f"    .{key}{'' if isinstance(member, property) else signature(getattr(cls, key))}"


def describe_command(path, command):
    yield f"$ {path}"
    for parameter in command.params:
        flags = " ".join([*parameter.opts, *parameter.secondary_opts])
        default = "(required)" if parameter.required else f"= {getattr(parameter.default, 'value', parameter.default)}"
        yield f"    {flags} {default}"
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(f"{path} {name}", child)


def listing():
    lines = []
    for module in MODULES:
        lines += ["", f"# {module}"]
        for name, value in exported(module):
            lines += describe_class(name, value) if inspect.isclass(value) else [name + signature(value)]
    lines += ["", *describe_command("torchweld", typer.main.get_command(app))]
    return "\n".join(lines[1:]) + "\n"


def test_the_public_names_are_those_listed():
    assert listing().splitlines() == LISTING.read_text().splitlines(), __doc__


@pytest.mark.parametrize("module", MODULES)
def test_a_public_module_holds_only_what_it_exports(module):
    names = vars(importlib.import_module(module))
    assert {name for name in names if not name.startswith("_") and f"{module}.{name}" not in MODULES} == {
        name for name, _ in exported(module)
    }


def test_every_public_name_has_a_docstring():
    found = {}
    for module in MODULES:
        for name, value in exported(module):
            found[name] = value.__doc__
            members = methods(value) if inspect.isclass(value) else {}
            found |= {f"{name}.{key}": inspect.getdoc(getattr(value, key)) for key in members.keys() - SELF_EVIDENT}
    assert [name for name, docstring in found.items() if not docstring] == []


if __name__ == "__main__":
    LISTING.write_text(listing())
