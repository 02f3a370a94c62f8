"""Which variables and attributes some code reads, from its bytecode."""

import dataclasses
import dis
import functools
import itertools
import types

_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_STORES = {"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"}
_APPENDS = {"append", "appendleft", "extend"}


@dataclasses.dataclass
class Names:
    read: set[str] = dataclasses.field(default_factory=set)
    called: set[str] = dataclasses.field(default_factory=set)  # `x.name()`, which says nothing of a number so named.
    written: set[str] = dataclasses.field(default_factory=set)  # `name = ...`, `name += ...` or `name[key] += ...`
    appended: set[str] = dataclasses.field(default_factory=set)  # `name.append(...)`
    every: set[str] = dataclasses.field(default_factory=set)
    variables: set[str] = dataclasses.field(default_factory=set)  # Those that are globals.
    strings: set[str] = dataclasses.field(default_factory=set)

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    def add(self, other: "Names") -> None:
        for kind, names in vars(self).items():
            names |= getattr(other, kind)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    where = instruction.positions
    return None if where is None or where.col_offset is None else (where.lineno, where.col_offset)


def _is_method_call(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or (instruction.opname == "LOAD_ATTR" and "NULL" in instruction.argrepr)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    names = Names()
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    # A load that starts where an assignment's target starts is a part of that target.
    targets = {_start(instruction) for instruction in instructions if instruction.opname in _STORES} - {None}
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname not in _LOADS | _STORES or not isinstance(name := instruction.argval, str):
            continue
        if instruction.opname.endswith(("_GLOBAL", "_NAME")):
            names.variables.add(name)
        if _is_method_call(instruction):
            names.called.add(name)
        elif instruction.opname in _STORES or _start(instruction) in targets:
            names.written.add(name)
        elif _is_method_call(following) and following.argval in _APPENDS:
            names.appended.add(name)
        else:
            names.read.add(name)
    constants = [part for value in code.co_consts for part in (value if isinstance(value, tuple) else (value,))]
    names.strings = {constant for constant in constants if isinstance(constant, str) and constant.isidentifier()}
    if names.variables & {"getattr", "hasattr"}:
        names.read |= names.strings
    names.every = names.read | names.called | names.written | names.appended
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.add(names_in(constant))
    return names
