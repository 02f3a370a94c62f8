"""Tile sizes of block-sparse attention. A card with less shared memory may get fewer stages."""

from typing import NamedTuple


class Tile(NamedTuple):
    """A program owns `own` tokens of one block, and takes `step` of the other side at a time, from up to 8 blocks."""

    own: int
    step: int
    warps: int
    stages: int


# For 16-bit heads of up to 64, by block size and pass. Hopper's widest instructions need 64 rows, so blocks under
# that take a warp for every 16 or 32, and leave it to many programs to fill a multiprocessor.
TILES = {
    16: {"forward": Tile(16, 32, 1, 3), "queries": Tile(16, 32, 1, 3), "keys": Tile(16, 32, 1, 2)},
    32: {"forward": Tile(32, 32, 1, 3), "queries": Tile(32, 32, 1, 3), "keys": Tile(32, 32, 1, 2)},
    64: {"forward": Tile(64, 64, 4, 3), "queries": Tile(64, 64, 4, 3), "keys": Tile(64, 64, 4, 3)},
    128: {"forward": Tile(64, 64, 4, 3), "queries": Tile(64, 64, 4, 3), "keys": Tile(64, 64, 4, 3)},
}


def tile(block: int, width: int, itemsize: int, role: str) -> Tile:
    if itemsize == 4 or width > 128:
        return Tile(min(block, 32), 32, 4, 1)
    if width == 128:
        return Tile(min(block, 64), 32 if role == "keys" or block < 64 else 64, 4 if block >= 32 else 2, 2)
    return TILES[block][role]
