"""Chooses which variants of a parametrized test the quick run keeps. The others are marked `full`."""

import collections
import math
import zlib

import pytest


def mark_the_rest_full(items):
    """Each test keeps at least one variant on each backend."""
    groups = collections.defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"sampled", "combinations"} and not marks & {"full", "gpu"}:
            groups[item.path, item.originalname, item.callspec.params.get("backend")].append(item)
    for variants in groups.values():
        sampled = variants[0].get_closest_marker("sampled")
        for item in _beyond_a_sample(variants, **sampled.kwargs) if sampled else _beyond_each_value_once(variants):
            item.add_marker(pytest.mark.full)


def _beyond_a_sample(variants, one_in):
    """They are ranked by a hash of their names, so that a new case hardly changes the sample."""
    return sorted(variants, key=lambda item: zlib.crc32(item.name.encode()))[math.ceil(len(variants) / one_in) :]


def _beyond_each_value_once(variants):
    values = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in variants}
    untried = set().union(*values.values())
    while untried:
        untried -= values.pop(max(values, key=lambda item: len(values[item] & untried)))
    return list(values)
