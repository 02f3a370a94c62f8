"""`python -m apex.pyprof.parse TRACE` prints a dict for each kernel in a Chrome trace of torch's profiler."""

import argparse
import ast
import collections
import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Event = dict[str, Any]
_BACKWARD = "autograd::engine::evaluate_function: "
_HOST_KINDS = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")


def _with_ancestors(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Each host event, after the ranges on its thread that hold it."""
    stacks: dict[Any, list[Event]] = collections.defaultdict(list)
    host = (event for event in events if event.get("cat") in _HOST_KINDS and "dur" in event)
    for event in sorted(host, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks[event["pid"], event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        stack.append(event)
        yield list(stack)


def _is_operator(event: Event) -> bool:
    return (
        event["cat"] == "cpu_op" and "::" in event["name"] and not event["name"].startswith(("autograd::", "torch::"))
    )


def _launches(events: Sequence[Event]) -> Iterator[tuple[Event, list[Event]]]:
    """A trace from the CPU has no kernels, so its outermost operators stand for them."""
    kernels = {event["args"]["correlation"]: event for event in events if event.get("cat") == "kernel"}
    for chain in _with_ancestors(events):
        event = chain[-1]
        if event["cat"].startswith("cuda") and event["args"].get("correlation") in kernels:
            yield kernels[event["args"]["correlation"]], chain
        elif not kernels and _is_operator(event) and not any(map(_is_operator, chain[:-1])):
            yield event, chain


def records(events: Sequence[Event]) -> Iterator[dict[str, Any]]:
    forward_markers: dict[int, dict[str, Any]] = {}
    counts: collections.Counter[int] = collections.Counter()
    chains = list(_launches(events))
    for kernel, chain in chains:
        markers = [event for event in chain if event["name"].startswith("{'mod'")]
        backward = [event for event in chain if event["name"].startswith(_BACKWARD)]
        numbers = [number for event in chain if (number := event.get("args", {}).get("Sequence number")) is not None]
        operator = next((event["name"] for event in chain if _is_operator(event)), "")
        marker = {"mod": "", "op": backward[-1]["name"].removeprefix(_BACKWARD) if backward else operator}
        if markers:
            marker = ast.literal_eval(markers[0]["name"])
        elif backward and numbers:
            marker = forward_markers.get(numbers[0], marker)
        if markers and not backward:
            forward_markers.update(dict.fromkeys(numbers, marker))
        owner, details = id((markers or backward or chain)[0]), kernel.get("args", {})
        counts[owner] += 1
        yield {
            "kShortName": kernel["name"].removeprefix("void ").partition("<")[0].partition("(")[0],
            "kLongName": kernel["name"], "kDuration": round(kernel["dur"] * 1000), "tid": chain[-1]["tid"],
            "dir": "bprop" if backward else "fprop", "seqId": numbers[:1], "subSeqId": counts[owner] - 1,
            "mod": marker["mod"], "op": marker["op"], "args": marker.get("args", []),
            "trace": marker.get("traceMarker", []),
            **{name: details.get(name) for name in ("device", "stream", "grid", "block")},
        }  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof.parse", description=__doc__)
    parser.add_argument("file", type=Path, help="what the profiler's export_chrome_trace wrote, gzipped or not")
    path = parser.parse_args(arguments).file
    try:
        data = path.read_bytes()
        events = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} must be a Chrome trace of torch's profiler, not a database of nvprof's: {error}")
    for record in records(events):
        print(record)


if __name__ == "__main__":
    main()
