"""The tile of a kernel that streams over the rows of a matrix."""

import functools
import math

from torchweld._core.launch import cdiv, next_power_of_2


@functools.cache
def tiling(width: int, widest: int, area: int, odd_warps: int = 16) -> dict[str, int]:
    """A tile of `area` elements, narrowed until few of its lanes fall past the end of a row."""
    block = min(max(next_power_of_2(width), 8), widest)
    while block > 64 and cdiv(width, block) * block > width + width // 16:
        block //= 2
    # In rows of odd width each element needs an address of its own, and a thread with many runs out of registers.
    warps = max(odd_warps // math.gcd(width, 4), 4)
    return {"WIDTH": width, "ROWS": area // block, "BLOCK": block, "num_warps": warps}
