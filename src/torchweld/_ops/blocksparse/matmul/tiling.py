"""Tile sizes of the block-sparse products. A card with less shared memory may get fewer stages."""

from typing import NamedTuple


class Product(NamedTuple):
    """A program writes `rows` by `group` blocks, and reads `step` input features at a time."""

    rows: int
    group: int
    step: int
    warps: int
    stages: int


class Sample(NamedTuple):
    """A program writes `depth` blocks of one block row, and reads `rows` of both operands at a time."""

    rows: int
    depth: int
    warps: int
    stages: int


# By block size. Small blocks are bound by reading the input from L2, so they go in pairs and take many rows at once.
MANY_ROWS = {
    8: Product(128, 2, 32, 4, 4),
    16: Product(256, 2, 32, 8, 4),
    32: Product(256, 2, 32, 4, 4),
    64: Product(256, 1, 32, 4, 4),
    128: Product(256, 1, 32, 8, 4),
}
FEW_ROWS = {
    8: Product(64, 2, 32, 4, 4),
    16: Product(64, 1, 64, 4, 4),
    32: Product(64, 1, 64, 4, 4),
    64: Product(64, 1, 64, 4, 4),
    128: Product(64, 1, 64, 4, 4),
}
SAMPLES = {
    8: Sample(64, 8, 4, 4),
    16: Sample(64, 4, 4, 4),
    32: Sample(32, 8, 4, 4),
    64: Sample(32, 4, 4, 3),
    128: Sample(64, 1, 4, 3),
}
_SHORTEST_PIECE = 1024  # Input features. Below this, joining the pieces takes longer than cutting saves.
_MOST_SPLITS = 32


def product(block: int, itemsize: int, rows: int, block_rows: int, multiprocessors: int) -> Product:
    if itemsize == 4:
        return Product(64, 2 if block == 8 else 1, 16 if block == 8 else 32, 4, 2)
    large = MANY_ROWS[block]
    fills_the_gpu = rows // large.rows * block_rows >= large.group * multiprocessors
    return large if fills_the_gpu else FEW_ROWS[block]


def longest_piece(block: int, entries: int, strips: int, tiles: int, multiprocessors: int) -> int:
    """The most entries for one program: about a multiprocessor's share of the work, and three times a strip's mean."""
    share = 1 << (entries * tiles // multiprocessors).bit_length()
    return max(min(share, 3 * entries // strips), _SHORTEST_PIECE // block)


def sample(block: int, itemsize: int) -> Sample:
    return Sample(32, max(64 // block, 1), 8 if block == 128 else 4, 2) if itemsize == 4 else SAMPLES[block]


def splits(programs: int, multiprocessors: int) -> int:
    """Into how many parts a sampled product's sum is cut, where the blocks alone would leave the GPU idle."""
    return min(max(multiprocessors // max(programs, 1), 1), _MOST_SPLITS)
