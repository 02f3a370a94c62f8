"""Halo exchange and the spatially split bottleneck, against the whole image."""

import pytest
import torch
import torch.nn.functional as F
from rank_support import Traffic, on_ranks, place, summed, uneven
from support import DEVICE, assert_same, channels_last, full, randn
from torch.testing import assert_close

from torchweld import nn
from torchweld.distributed import HaloExchange, SpatialBottleneck


@pytest.mark.parametrize("method", ["send", "all_gather"])
@on_ranks()
def test_halos_and_their_gradients(group, method):
    check_halos(group, method)


@pytest.mark.gpu
@on_ranks(3, 1)  # Torch 2.11's symmetric memory hangs on groups that partly overlap.
def test_halos_through_peer_memory(group):
    check_halos(group, "peer")


def check_halos(group, method):
    (rank, ranks), exchange = place(group), HaloExchange(group, method)
    for dim, halo, sizes in [
        (2, (1, 1), None),
        (2, (3, 2), uneven(group, 8)[0]),
        (-1, (0, 2), None),
        (2, (0, 0), None),
    ]:
        rows = sizes or [2 + other for other in range(ranks)]
        image = randn(2, 3, sum(rows), sum(rows), grad=True)
        padded = F.pad(image.movedim(dim, -1), halo).movedim(-1, dim)
        windows = [padded.narrow(dim, sum(rows[:other]), rows[other] + sum(halo)) for other in range(ranks)]
        upstreams = [torch.randn_like(window) for window in windows]
        torch.autograd.backward(windows, upstreams)
        part = channels_last(image.detach().split(rows, dim)[rank]).requires_grad_()
        out = exchange(part, halo, dim, sizes=sizes)
        out.backward(upstreams[rank])
        assert_same(out, windows[rank])
        assert_close(part.grad, image.grad.split(rows, dim)[rank])
        assert sizes or out.is_contiguous(memory_format=torch.channels_last)


@on_ranks(3, 4)
def test_bytes(group):
    (rank, ranks), part = place(group), randn(2, 3, 4, 5, grad=True)
    edge, neighbours = 2 * 3 * 2 * 5 * 4, (rank > 0) + (rank < ranks - 1)
    for method, each_way in [("send", neighbours * edge), ("all_gather", 2 * edge * (ranks - 1))]:
        with Traffic(group) as traffic:
            HaloExchange(group, method)(part, 2).sum().backward()
        assert traffic.bytes == 2 * each_way


@pytest.mark.parametrize(
    "options", [{"dilation": 2, "groups": 2}, full({"stride": 2}), {"stride": 2, "stride_first": True}], ids=str
)
@on_ranks()
def test_bottleneck_equals_one_process(group, options):
    rank, ranks = place(group)
    plain = nn.FrozenBottleneck(4, 2, 4, **options).to(DEVICE)
    for buffer in plain.buffers():
        buffer.uniform_(0.2, 1.0)
    ours = SpatialBottleneck(4, 2, 4, exchange=HaloExchange(group), **options).to(DEVICE)
    ours.load_state_dict(plain.state_dict())
    for rows, given in [(uneven(group, 7)[0], True), ([4] * (ranks - 1) + [3], False)]:
        image = randn(1, 4, sum(rows), 3, grad=True)
        expected = plain(image)
        upstream, out_rows = torch.randn_like(expected), ours.output_heights(rows)
        part = image.detach().split(rows, 2)[rank].requires_grad_()
        out = ours(part, heights=rows if given else None)
        image_grad, *grads = torch.autograd.grad(expected, [image, *plain.parameters()], upstream)
        part_grad, *own_grads = torch.autograd.grad(out, [part, *ours.parameters()], upstream.split(out_rows, 2)[rank])
        assert_close([out, part_grad], [expected.split(out_rows, 2)[rank], image_grad.split(rows, 2)[rank]])
        assert_close([summed(grad, group) for grad in own_grads], grads)


@on_ranks(2)
def test_bad_input(group):
    exchange, part = HaloExchange(group), randn(1, 4, 1, 3)
    for arguments, message in [
        ({"halo": 2}, "fewer than the halo"),
        ({"halo": -1}, "negative"),
        ({"dim": 4}, "dim"),
        ({"sizes": [2, 2]}, "sizes must"),
    ]:
        with pytest.raises(ValueError, match=message):
            exchange(part, **arguments)
    with pytest.raises(ValueError, match="needs GPU tensors"):
        HaloExchange(group, "peer")(part.cpu())
    if place(group)[0] == 0:
        with pytest.raises(ValueError, match="no multiple of the stride"):
            SpatialBottleneck(4, 2, 4, 2, exchange=exchange).to(DEVICE)(part)
