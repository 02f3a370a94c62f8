"""The search for an order of input channels under which a 2:4 mask keeps more.

A stripe is four adjacent channels. Each round scores every group of stripes under every arrangement that the strategy
allows, and rearranges the groups that gain most and share no stripe. Only the groups that changed are scored again.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchweld._core.checks import check_choice
from torchweld._ops.blocksparse.pruning.api import kept_sums
from torchweld.sparsity._masks import check_weight

_Arrangement = tuple[tuple[int, ...], ...]
_MOST_GROUPS = 2**24
_SCORES_AT_ONCE = 2**23


def _partitions(channels: tuple[int, ...]) -> Iterator[_Arrangement]:
    """Every split into stripes, starting with the present one. Order within and among stripes does not matter."""
    if not channels:
        yield ()
        return
    for others in itertools.combinations(channels[1:], 3):
        for rest in _partitions(tuple(channel for channel in channels[1:] if channel not in others)):
            yield (channels[0], *others), *rest


@functools.cache
def _arrangements(strategy: str, size: int) -> tuple[list[tuple[int, ...]], list[list[int]]]:
    """The distinct stripes that a group's channels may form, and each arrangement as indices into them."""
    arrangements = list(_partitions(tuple(range(size))))
    if strategy == "swap":
        arrangements = [stripes for stripes in arrangements if sum(channel < 4 for channel in stripes[0]) != 2]
    stripes = sorted({stripe for arrangement in arrangements for stripe in arrangement})
    return stripes, [list(map(stripes.index, arrangement)) for arrangement in arrangements]


class _Search:
    def __init__(self, columns: Tensor, strategy: str, size: int) -> None:
        device, count = columns.device, len(columns) // 4
        self.columns = columns
        self.candidates, self.arrangements = (
            torch.tensor(part, device=device) for part in _arrangements(strategy, size)
        )
        self.stripes = torch.arange(4 * count, device=device).view(count, 4)
        self.groups = torch.arange(count, device=device)[:, None]
        for _ in range(size // 4 - 1):
            shorter, last = (self.groups[:, -1:] < torch.arange(count, device=device)).nonzero().unbind(1)
            self.groups = torch.cat([self.groups[shorter], last[:, None]], 1)

    def total(self) -> float:
        return kept_sums(self.columns, self.stripes).double().sum().item()

    def _rate(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """What each group would gain from its best arrangement, and which that is."""
        gains, choices = [], []
        for part in groups.split(_SCORES_AT_ONCE // self.arrangements.numel()):
            quads = self.stripes[part].flatten(1).int()[:, self.candidates]
            totals = (
                kept_sums(self.columns, quads.view(-1, 4)).view(len(part), -1).double()[:, self.arrangements].sum(2)
            )
            best, choice = totals.max(1)
            gains.append(best - totals[:, 0] * (1 + 1e-7))  # Rounding is no gain, and must not keep the search going.
            choices.append(choice)
        return torch.cat(gains), torch.cat(choices)

    def _winners(self, gains: Tensor) -> tuple[Tensor, Tensor]:
        """The groups that taking the best first would take, found many at a time; and which stripes they use."""
        gaining = (gains > 0).nonzero()[:, 0]
        waiting = gaining[gains[gaining].argsort(descending=True, stable=True)]
        winners, used = waiting[:0], self.stripes.new_zeros(len(self.stripes), dtype=torch.bool)
        while len(waiting):
            members = self.groups[waiting]
            rank = torch.arange(len(waiting), device=gains.device)[:, None].expand_as(members)
            first = rank.new_full(used.shape, len(waiting)).scatter_reduce_(
                0, members.flatten(), rank.flatten(), "amin"
            )
            winners = torch.cat([winners, waiting[(first[members] == rank).all(1)]])
            used[self.groups[winners]] = True
            waiting = waiting[~used[members].any(1)]
        return winners, used

    def climb(self, changed: Tensor) -> None:
        """Rearranges until no group gains. A group with no `changed` stripe must have nothing to gain at the start."""
        gains = self.columns.new_zeros(len(self.groups), dtype=torch.float64)
        choices = torch.zeros_like(gains, dtype=torch.int64)
        while len(stale := changed[self.groups].any(1).nonzero()[:, 0]):
            gains[stale], choices[stale] = self._rate(self.groups[stale])
            winners, changed = self._winners(gains)
            members, places = self.groups[winners], self.candidates[self.arrangements[choices[winners]]]
            self.stripes[members] = self.stripes[members].flatten(1).gather(1, places.flatten(1)).view(places.shape)

    def try_escape(self, generator: torch.Generator) -> None:
        """Shuffles two random stripes and climbs from there. It goes back unless that ends higher."""
        before, total = self.stripes.clone(), self.total()
        pair = torch.randperm(len(before), generator=generator, device="cpu")[:2].to(before.device)
        shuffle = torch.randperm(8, generator=generator, device="cpu").to(before.device)
        self.stripes[pair] = before[pair].flatten()[shuffle].view(2, 4)
        changed = before.new_zeros(len(before), dtype=torch.bool).index_fill_(0, pair, True)
        self.climb(changed)
        if self.total() <= total:
            self.stripes = before


def check_search(channels: int, strategy: str, group_size: int, escapes: int) -> None:
    check_choice("strategy", strategy, ("exhaustive", "swap"))
    check_choice("group_size", group_size, (8, 12) if strategy == "exhaustive" else (8,))
    if escapes < 0:
        raise ValueError(f"escapes must not be negative, got {escapes}")
    if math.comb(channels // 4, group_size // 4) > _MOST_GROUPS:
        raise ValueError(f"{channels} channels make more than 2^24 groups of {group_size}, which is the search's limit")


@torch.no_grad()
def search_permutation(
    weight: Tensor, strategy: str = "exhaustive", *, group_size: int = 8, escapes: int = 0, seed: int = 0
) -> Tensor:
    """An order of input channels such that a 1-D 2:4 mask keeps at least as much of `weight[:, order]` as of `weight`.

    Args:
        weight: `[out, in, ...]`, with its input channels a multiple of 4.
        strategy: "exhaustive" ends when no `group_size` channels from whole stripes of four have a better arrangement.
            "swap" ends when no exchange of two channels gains.
        group_size: 8 or 12. The time grows with the channels' square, or their cube.
        escapes: How many times to disturb the result at random and search on.
        seed: That of the escapes.
    """
    check_weight(weight)
    channels = weight.shape[1]
    check_search(channels, strategy, group_size, escapes)
    if channels < 8 or weight.numel() == 0:
        return torch.arange(channels, device=weight.device)
    columns = weight.detach().transpose(0, 1).abs().float().reshape(channels, -1).contiguous()
    if not columns.isfinite().all():
        raise ValueError("weight must be finite")
    search = _Search(columns, strategy, min(group_size, channels))
    search.climb(columns.new_ones(channels // 4, dtype=torch.bool))
    generator = torch.Generator().manual_seed(seed)
    for _ in range(escapes):
        search.try_escape(generator)
    return search.stripes.flatten()
