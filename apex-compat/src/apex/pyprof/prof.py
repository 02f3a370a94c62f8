"""`python -m apex.pyprof.prof [FILE]` makes a table of what `apex.pyprof.parse` printed. Times are in nanoseconds."""

import argparse
import ast
import csv
import fileinput
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

_TENSOR_CORE_KERNEL = re.compile(r"884|1688|16816|[hiwgx]mma|tensorop|nvjet")


def _argument(argument: dict[str, Any]) -> str:
    value = argument.get("value", argument["type"])
    if "shape" in argument:
        value = f"{argument['dtype']}{list(argument['shape'])}"
    elif isinstance(value, list):
        value = f"({', '.join(map(_argument, value))})"
    return f"{argument['name']}={value}" if argument["name"] else value


_KEYS = {"kernel": "kShortName", "sil": "kDuration", "sub": "subSeqId"}
_KEYS |= {name: name for name in ("idx", "tid", "dir", "mod", "op", "device", "stream", "grid", "block")}
_DERIVED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "seq": lambda record: ",".join(map(str, record["seqId"])),
    "trace": lambda record: ",".join(record["trace"]),
    "params": lambda record: ", ".join(map(_argument, record["args"])),
    "tc": lambda record: int(bool(_TENSOR_CORE_KERNEL.search(record["kLongName"]))),
}


def _cell(record: dict[str, Any], column: str) -> str:
    value = _DERIVED[column](record) if column in _DERIVED else record[_KEYS[column]]
    return "-" if value in (None, "") else str(value)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof.prof", description=__doc__)
    parser.add_argument("file", nargs="?", default="-", help="standard input by default")
    known = [*_KEYS, *_DERIVED]
    parser.add_argument("-c", default="idx,dir,sub,mod,op,kernel,params,sil", help=f"columns, of: {', '.join(known)}")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--csv", action="store_true")
    layout.add_argument("-w", type=int, default=0, help="the table's width")
    options = parser.parse_args(arguments)
    columns = options.c.split(",")
    if unknown := [column for column in columns if column not in known]:
        parser.error(f"there is no column {unknown[0]!r}; the columns are {', '.join(known)}")
    try:
        with fileinput.input([options.file], encoding="utf-8-sig") as lines:
            records = [ast.literal_eval(line) for line in lines if line.strip()]
        rows = [[_cell({**record, "idx": index}, name) for name in columns] for index, record in enumerate(records, 1)]
    except (OSError, ValueError, SyntaxError, KeyError, TypeError) as error:
        parser.error(f"{options.file} must hold what apex.pyprof.parse printed: {error}")
    rows.insert(0, columns)
    if options.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
        return
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    while options.w > 0 and sum(widths) + len(widths) - 1 > options.w and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1
    for row in rows:
        print(" ".join(cell[:width].ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


if __name__ == "__main__":
    main()
