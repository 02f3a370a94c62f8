"""Rotary embedding: by halves or interleaved, over all of a head or its first channels."""

from typing import Any, NamedTuple

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.channels import Atom, Channel, ChannelAlgebra, term
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, same_sizes, static
from torchweld._accelerate.steps.attention import rotary
from torchweld._ops.attention.rotary.reference import Pairing

_WIDEST_HEAD = 512
_PAIRINGS = [Pairing(interleaved, interleaved, by_pair) for interleaved in (False, True) for by_pair in (False, True)]
_PAIRINGS.append(Pairing(reads_interleaved=True, writes_interleaved=False, by_pair=True))


class _Rotation(NamedTuple):
    """Each tensor is given by its first channel."""

    input: Atom
    cos: Atom
    sin: Atom
    rotated: int
    pairing: Pairing

    def channel(self, index: int) -> Channel:
        def at(atom: Atom, offset: int) -> Atom:
            return atom[0], atom[1] + offset

        if index >= self.rotated:
            return term(at(self.input, index))
        half = self.rotated // 2
        pair, side = divmod(index, 2) if self.pairing.writes_interleaved else divmod(index, half)[::-1]
        own, partner = (
            2 * pair + one if self.pairing.reads_interleaved else pair + half * one for one in (side, 1 - side)
        )
        column = pair if self.pairing.by_pair else index
        turned = term(at(self.input, partner), at(self.sin, column), sign=1 if side else -1)
        return term(at(self.input, own), at(self.cos, column)) | turned


def _as_rotation(channels: list[Channel]) -> _Rotation | None:
    """The first channel is `input[0] * cos[0] - input[partner] * sin[0]`, which gives the guesses to check."""
    rotated = sum(len(channel) == 2 for channel in channels)
    terms = {sign: tuple(atoms) for atoms, sign in channels[0].items() if len(atoms) == 2}
    if rotated == 0 or rotated % 2 or terms.keys() != {1, -1}:
        return None
    for input, cos in (terms[1], terms[1][::-1]):
        for sin in terms[-1]:
            for pairing in _PAIRINGS:
                guess = _Rotation(input, cos, sin, rotated, pairing)
                if all(guess.channel(index) == channel for index, channel in enumerate(channels)):
                    return guess
    return None


def rotary_embeddings(graph: LayerGraph) -> None:
    if not any(graph.find("neg", "sub")):
        return
    for node in graph.find("add", "cat", "to", "flatten", "reshape", "view", backwards=True):
        if (
            not ops.is_float(node)
            or fake(node).dim() < 2
            or not 0 < (static(fake(node).shape[-1]) or 0) <= _WIDEST_HEAD
        ):
            continue
        algebra = ChannelAlgebra(graph, node)
        channels = list(algebra.channels(node))
        found = _as_rotation(channels)
        if found is None or not same_sizes(fake(found.input[0]).shape[:-1], fake(node).shape[:-1]):
            continue
        tables: Any = found.cos, found.sin
        learned = any(fake(table).requires_grad for table, _ in tables)
        if (learned and found.pairing.by_pair) or not same_sizes(*(fake(table).shape[:-1] for table, _ in tables)):
            continue
        _replace(graph, node, algebra, found, len(channels))


def _replace(graph: LayerGraph, node: Node, algebra: ChannelAlgebra, found: _Rotation, width: int) -> None:
    columns = found.rotated // 2 if found.pairing.by_pair else found.rotated
    input = algebra.slice_of(node, *found.input, width)
    cos, sin = (algebra.slice_of(node, *table, columns) for table in (found.cos, found.sin))
    graph.note("rotary embedding", node)
    options = {"pairing": tuple(found.pairing), "out_dtype": fake(node).dtype}
    graph.swap(node, rotary, input=input, cos=cos, sin=sin, **options).meta["loose"] = True
