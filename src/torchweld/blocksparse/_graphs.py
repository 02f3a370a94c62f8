"""Seeded square layouts from random graphs, each with its diagonal, and ways to look at any layout."""

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_count, check_probability
from torchweld._ops.blocksparse.matmul.layout import as_flags


def _symmetric(blocks: int, edges: Any, extra: int, chance: random.Random) -> Tensor:
    """The graph's adjacency, with `extra` more edges that each join two of the least connected nodes."""
    layout = torch.eye(blocks, dtype=torch.bool)
    one, other = torch.tensor(list(edges), dtype=torch.int64).view(-1, 2).t()
    layout[one, other] = layout[other, one] = True
    check_count("extra", extra, 0, int((~layout).sum()) // 2)
    for _ in range(extra):
        degrees = layout.sum(1) + torch.tensor([chance.random() / 2 for _ in range(blocks)])
        one = degrees.argmin()
        other = degrees.masked_fill(layout[one], torch.inf).argmin()
        layout[one, other] = layout[other, one] = True
    return layout


def barabasi_albert_layout(blocks: int, edges: int, *, extra: int = 0, seed: int = 0) -> Tensor:
    """A symmetric layout of a few hubs and many small nodes: each new block favours the well connected.

    Args:
        blocks: The layout's side.
        edges: How many earlier blocks each new one joins. The first `edges` blocks are all joined.
        extra: How many more edges go between the least connected.
        seed: Equal seeds give equal results. Torch's generator is not used.
    """
    import networkx

    check_count("edges", edges, 1, blocks - 1)
    graph = networkx.barabasi_albert_graph(blocks, edges, seed)
    return _symmetric(blocks, [*graph.edges, *networkx.complete_graph(edges).edges], extra, random.Random(seed))


def watts_strogatz_layout(blocks: int, neighbors: int, rewire: float, *, extra: int = 0, seed: int = 0) -> Tensor:
    """A symmetric small-world layout: a ring, some of whose edges are moved at random.

    Args:
        blocks: The layout's side.
        neighbors: How many blocks each one joins on either side.
        rewire: The chance that an edge is moved.
        extra: How many more edges go between the least connected.
        seed: Equal seeds give equal results. Torch's generator is not used.
    """
    import networkx

    check_count("neighbors", neighbors, 0, blocks // 2)
    check_probability("rewire", rewire)
    graph = networkx.watts_strogatz_graph(blocks, 2 * neighbors, rewire, seed)
    return _symmetric(blocks, graph.edges, extra, random.Random(seed))


def watts_strogatz_2d_layout(side: int, distance: int, rewire: float, *, wrap: bool = True, seed: int = 0) -> Tensor:
    """`watts_strogatz_layout` on a square grid instead of a ring.

    Args:
        side: The grid's side. The layout's is `side * side`.
        distance: Each block joins those within this many moves along the grid's axes.
        rewire: The chance that an edge is moved.
        wrap: Whether the grid's opposite edges meet.
        seed: Equal seeds give equal results. Torch's generator is not used.
    """
    import networkx

    check_count("side", side, 1)
    check_count("distance", distance, 1)
    check_probability("rewire", rewire)
    grid = networkx.convert_node_labels_to_integers(networkx.grid_2d_graph(side, side, periodic=wrap))
    graph, chance = networkx.power(grid, distance), random.Random(seed)
    for one, other in list(graph.edges):
        if chance.random() < rewire and (strangers := sorted(networkx.non_neighbors(graph, one))):
            graph.remove_edge(one, other)
            graph.add_edge(one, chance.choice(strangers))
    return _symmetric(side * side, graph.edges, 0, chance)


def balanced_random_layout(blocks: int, per_row: int, *, seed: int = 0) -> Tensor:
    """A random `[blocks, blocks]` layout with its diagonal, and exactly `per_row` blocks in every row and column."""
    check_count("per_row", per_row, 1, blocks)
    cells = [(row, (row + offset) % blocks) for row in range(blocks) for offset in range(1, per_row)]
    taken, chance = {*cells, *((index, index) for index in range(blocks))}, random.Random(seed)
    for _ in range(4 * len(cells)):  # Two blocks that exchange their columns change no count.
        one, other = chance.randrange(len(cells)), chance.randrange(len(cells))
        exchanged = (cells[one][0], cells[other][1]), (cells[other][0], cells[one][1])
        if taken.isdisjoint(exchanged):
            taken ^= {cells[one], cells[other], *exchanged}
            cells[one], cells[other] = exchanged
    layout = torch.zeros(blocks, blocks, dtype=torch.bool)
    layout[torch.tensor(list(taken)).unbind(1)] = True
    return layout


def reach(*layouts: Any) -> list[float]:
    """After each of these layouts in turn, the share of pairs of an input and an output that are joined."""
    shares, joined = [], None
    for layout in layouts:
        flags = torch.from_numpy(as_flags(layout, (2,))).float()
        if joined is not None and flags.shape[1] != len(joined):
            raise ValueError(f"a layout must take the {len(joined)} blocks of the one before, got {tuple(flags.shape)}")
        joined = flags if joined is None else (flags @ joined).sign()
        shares.append(joined.double().mean().item())
    return shares


def picture(layout: Any, width: int = 64) -> str:
    """A layout as text, one head under another. Past `width` blocks a side, a cell's shade is its blocks' density."""
    check_count("width", width, 1)
    flags = torch.from_numpy(as_flags(layout)).float()
    factor = -(-max(flags.shape[-2:]) // width)
    shades = (F.avg_pool2d(flags.view(-1, *flags.shape[-2:]), factor, ceil_mode=True) * 4).ceil().long()
    cells = "· ", "░░", "▒▒", "▓▓", "██"
    return "\n\n".join("\n".join("".join(cells[shade] for shade in row) for row in head) for head in shades.tolist())
