"""Images that are split between ranks: peer memory, halos and the spatial bottleneck."""

import itertools

import pytest
import torch
import torch.distributed as dist
from four_ranks import RANKS, on_ranks
from oracles import assert_close
from support import DEVICE, assert_same, randn
from torch import nn

from apex import parallel
from apex.contrib import bottleneck, peer_memory


@on_ranks
def test_a_spatial_bottleneck_equals_the_whole_one(rank):
    row, group = [rank // 2 * 2, rank // 2 * 2 + 1], parallel.create_syncbn_process_group(2)
    for exchanger, rows in [
        (bottleneck.HaloExchangerSendRecv(range(RANKS), rank), 2),
        (bottleneck.HaloExchangerAllGather(row, rank % 2, group), 4),
        (bottleneck.HaloExchangerPeer(row, rank % 2, None, True), 4),
    ]:
        place, x = exchanger.rank_in_group, randn(2, 8, 4, 4, grad=True)
        arguments = exchanger.group_size, place, None, exchanger, 1, False
        whole = bottleneck.Bottleneck(4, 3, 6, 2, explicit_nhwc=True).to(DEVICE)
        split = bottleneck.SpatialBottleneck(4, 3, 6, 2, explicit_nhwc=True, spatial_parallel_args=arguments).to(DEVICE)
        split.load_state_dict(whole.state_dict())
        own = x.detach().split(rows, 1)[place].requires_grad_()
        out, expected = split(own), whole(x)
        for result in (out, expected):
            result.sin().sum().backward()
        assert_close([out, own.grad], [expected.split(rows // 2, 1)[place], x.grad.split(rows, 1)[place]])


@on_ranks
def test_peers_see_each_others_memory_and_fill_halos(rank):
    pool = peer_memory.PeerMemoryPool(256, 256, [rank // 2 * 2, rank // 2 * 2 + 1])
    tensors = pool.allocate_peer_tensors([1, 3, 2, 2], torch.float16, True, True)
    tensors[rank % 2].fill_(rank)
    torch.get_device_module(DEVICE).synchronize()
    dist.barrier()
    assert tensors[1 - rank % 2].eq(rank ^ 1).all() and tensors[0].is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(MemoryError, match="dynamic"):
        pool.allocate_peer_tensors([1], torch.int32, False, True)
    pool.reset()
    assert pool.allocate_peer_tensors([1], torch.int32, False, True)[0].data_ptr() == tensors[0].data_ptr()

    image = nn.functional.pad(randn(1, 2, 3, 8), (1, 1))
    expected = image[..., 2 * rank : 2 * rank + 4]
    own = nn.functional.pad(expected[..., 1:-1], (1, 1), value=9.0)
    exchanger = peer_memory.PeerHaloExchanger1d(range(RANKS), rank, pool, 1)
    exchanger(own, H_split=False)
    assert_same(own, expected)
    assert exchanger.peer_pool is pool and (exchanger.peer_rank, exchanger.low_zero) == (rank, rank == 0)

    peer = bottleneck.HaloExchangerPeer(range(RANKS), rank, pool, False)
    assert peer.peer_pool is pool and peer.left_rank == rank - 1
    for explicit_nhwc, H_split in itertools.product((False, True), repeat=2):
        padded = expected.movedim(3, (2 if H_split else 3) - explicit_nhwc)
        inner = expected[..., 1:-1].movedim(3, (2 if H_split else 3) - explicit_nhwc)
        assert_same(bottleneck.halo_exchangers.HaloPadder(peer)(inner, 1, explicit_nhwc, H_split), padded)
