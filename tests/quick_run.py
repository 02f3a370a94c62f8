"""Chooses which variants of a parametrized test the quick run keeps. The others are marked `full`."""

import collections
import zlib

import pytest


def mark_the_rest_full(items):
    combinations = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("full") or item.get_closest_marker("gpu"):
            continue
        if sampled := item.get_closest_marker("sampled"):
            # By its name alone, so that adding a case moves no other in or out.
            if zlib.crc32(item.name.encode()) % sampled.kwargs["one_in"]:
                item.add_marker(pytest.mark.full)
        elif item.get_closest_marker("combinations"):
            combinations[item.path, item.originalname, item.callspec.params.get("backend")].append(item)
    for variants in combinations.values():
        for item in _not_needed_to_try_each_value(variants):
            item.add_marker(pytest.mark.full)


def _not_needed_to_try_each_value(variants):
    values = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in variants}
    untried = set().union(*values.values())
    while untried:
        untried -= values.pop(max(values, key=lambda item: len(values[item] & untried)))
    return list(values)
