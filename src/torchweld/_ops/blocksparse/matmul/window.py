"""Which position of a convolution's input each position of its output reads, for one tap.

`WINDOW` holds, for each axis from the last, the taps, stride, padding and dilation. `extents` holds, for the same axes,
the output's size and the input's. An inverse window is that of a transposed convolution.
"""

import triton
import triton.language as tl


@triton.jit
def coordinates(row: tl.tensor, extents: tl.tuple) -> tuple:
    """Rows of the output as their place on each axis, and then their sample."""
    places: tl.tuple = ()
    rest = row.to(tl.int32)
    for axis in tl.static_range(len(extents) // 2):
        places = places + (rest % extents[2 * axis],)
        rest = rest // extents[2 * axis]
    return places + (rest,)


@triton.jit
def source(places: tl.tuple, tap: tl.tensor, extents: tl.tuple, WINDOW: tl.constexpr, INVERSE: tl.constexpr) -> tuple:
    """The rows of the input, and whether they exist."""
    row, span, inside = places[0] * 0, 1, places[0] >= 0
    for axis in tl.static_range(len(extents) // 2):
        shift = tap % WINDOW[4 * axis] * WINDOW[4 * axis + 3] - WINDOW[4 * axis + 2]
        tap = tap // WINDOW[4 * axis]
        if INVERSE:
            reach = places[axis] - shift
            inside &= (reach >= 0) & (reach % WINDOW[4 * axis + 1] == 0)
            place = reach // WINDOW[4 * axis + 1]
        else:
            place = places[axis] * WINDOW[4 * axis + 1] + shift
        inside &= (place >= 0) & (place < extents[2 * axis + 1])
        row += place * span
        span *= extents[2 * axis + 1]
    return (row + places[len(extents) // 2] * span).to(tl.int64), inside
