"""The kernels around the experts' products: the sort by expert, the plan of tiles, and the sums over rows.

A slot is one choice of one token, in the tokens' order. A row is a slot's place once they are sorted by expert.
"""

import triton
import triton.language as tl

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel


@triton.jit
def _chunk_of_ids(ids: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr, CHUNK: tl.constexpr) -> tuple:
    """This program's slots and their experts. Where there is no slot, or its id is bad, the expert is `EXPERTS`."""
    slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + slot, mask=slot < slots, other=EXPERTS)
    valid = (expert >= 0) & (expert <= EXPERTS)
    tl.device_assert(valid, "an expert id is out of bounds")
    return slot, tl.where(valid, expert, EXPERTS).to(tl.int32)


@Kernel
def routed_mlp_forward_count_kernel(
    ids: tl.tensor, counts: tl.tensor, slots: tl.int64, EXPERTS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """Counts each expert's slots in each chunk. The running sum of `counts` then says where each chunk's rows go."""
    _, expert = _chunk_of_ids(ids, slots, EXPERTS, CHUNK)
    for first in range(0, EXPERTS, 32):
        counted = first + tl.arange(0, 32)
        count = tl.sum((expert[None, :] == counted[:, None]).to(tl.int32), 1)
        tl.store(counts + counted.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), count, mask=counted < EXPERTS)


@Kernel
def routed_mlp_forward_sort_kernel(
    ids: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    slots: tl.int64,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The last step of a counting sort. It is stable and has no atomics, so every later sum has a fixed order."""
    slot, expert = _chunk_of_ids(ids, slots, EXPERTS, CHUNK)
    routed, chunks = expert < EXPERTS, tl.num_programs(0).to(tl.int64)
    from_here_on = (expert[None, :] == expert[:, None]) & (slot[None, :] >= slot[:, None])
    end = tl.load(ends + expert * chunks + tl.program_id(0), mask=routed, other=0)
    row = end - tl.sum(from_here_on.to(tl.int32), 1)
    tl.store(rows + slot, tl.where(routed, row, -1), mask=slot < slots)
    tl.store(tokens + row, slot // TOP_K, mask=routed)
    tl.store(scales + row, load(weights + slot, routed), mask=routed)
    if tl.program_id(0) == 0:
        for first in range(0, EXPERTS, CHUNK):
            each = first + tl.arange(0, CHUNK)
            tl.store(offsets + each, tl.load(ends + (each + 1) * chunks - 1, mask=each < EXPERTS), mask=each < EXPERTS)


@Kernel
def grouped_linear_forward_plan_kernel(
    offsets: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    rows: tl.int64,
    capacity: tl.int64,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the products' work on the device, so that the host never learns a group's size.

    An entry is a group, its first row and its number of rows. `tiles` has their count and then one entry for each tile
    of rows. `groups` has one for each group, the largest first, so that no long sum starts last.
    """
    group, each = tl.program_id(0), tl.arange(0, BLOCK)
    ends = tl.load(offsets + each, mask=each < GROUPS, other=0)
    starts = tl.load(offsets + each - 1, mask=(each > 0) & (each < GROUPS), other=0)
    valid = (starts >= 0) & (starts <= ends) & (ends <= rows)
    tl.device_assert(valid, "offsets must rise from 0 to at most the number of rows")
    sizes = tl.where(valid, ends - starts, 0).to(tl.int32)
    start = tl.sum(tl.where((each == group) & valid, starts, 0)).to(tl.int32)
    size = tl.sum(tl.where(each == group, sizes, 0))
    rank = tl.sum(((sizes > size) | ((sizes == size) & (each < group))).to(tl.int32))
    first_tile = tl.sum(tl.where(each < group, tl.cdiv(sizes, ROWS), 0))
    tl.store(groups + 3 * rank, group)
    tl.store(groups + 3 * rank + 1, first_tile * ROWS if PADDED else start)
    tl.store(groups + 3 * rank + 2, size)
    for first in range(0, tl.cdiv(size, ROWS), 128):
        tile = first + tl.arange(0, 128)
        entry, mask = tiles + 1 + 3 * (first_tile + tile), (tile < tl.cdiv(size, ROWS)) & (first_tile + tile < capacity)
        tl.store(entry, group, mask=mask)
        tl.store(entry + 1, start + tile * ROWS, mask=mask)
        tl.store(entry + 2, tl.minimum(size - tile * ROWS, ROWS), mask=mask)
    if group == GROUPS - 1:
        tl.store(tiles, tl.minimum(first_tile + tl.cdiv(size, ROWS), capacity))


@Kernel.named(lambda DIRECTION: f"routed_mlp_{DIRECTION}_combine_kernel")
def combine_kernel(
    values: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    DIRECTION: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums each token's rows. Gathering them needs no atomics, and all of a token's loads are in flight at once."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        total += load(values + row * WIDTH + column, column < tl.where(row >= 0, WIDTH, 0))
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


@Kernel
def routed_mlp_backward_gather_kernel(
    values: tl.tensor, rows: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copies each token's values to its rows, and reads them only once. A weight's gradient sums over rows, and
    gathering them inside that product would cost more than this pass does.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(values + token * WIDTH + column, mask=column < WIDTH)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        tl.store(out + row * WIDTH + column, block, mask=column < tl.where(row >= 0, WIDTH, 0))


@Kernel
def routed_mlp_backward_weights_kernel(
    partials: tl.tensor, rows: tl.tensor, out: tl.tensor, slots: tl.int64, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Finishes the routing weights' gradient, of which each tile of columns left a part, in the slots' order."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + slot, mask=slot < slots, other=-1)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(PARTS):
        total += load(partials + part * slots + row, row >= 0)
    tl.store(out + slot, total, mask=slot < slots)


@Kernel
def grouped_linear_backward_bias_kernel(
    groups: tl.tensor, values: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sums each group's rows. Narrow blocks of columns spread even one large group over many programs."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    entry = groups + 3 * (tl.program_id(0) // blocks)
    group, start, size = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(0, size, ROWS, num_stages=3):
        row = first + tl.arange(0, ROWS)[:, None]
        sums += load(values + (start + row) * WIDTH + column[None, :], (row < size) & (column[None, :] < WIDTH))
    tl.store(out + group * WIDTH + column, tl.sum(sums, 0), mask=column < WIDTH)


@Kernel.named(lambda NAME: f"{NAME}_rest_kernel")
def clear_rest_kernel(
    out: tl.tensor,
    offsets: tl.tensor,
    groups: tl.int64,
    rows: tl.int64,
    NAME: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Zeroes the rows after the last group. Usually there are none, so this costs far less than zeroing them all."""
    start = tl.minimum(tl.maximum(tl.load(offsets + groups - 1).to(tl.int64), 0), rows) * WIDTH
    for first in range(start + tl.program_id(0) * BLOCK, rows * WIDTH, tl.num_programs(0) * BLOCK):
        index = first + tl.arange(0, BLOCK)
        tl.store(out + index, 0.0, mask=index < rows * WIDTH)
