"""Embedding tables dealt out whole to the ranks, each of which has a batch of its own."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_boundaries
from torchweld._core.collectives import Group, check_rank_sizes, place_in, stacked_over_ranks
from torchweld._distributed.all_to_all import all_to_all, scatter
from torchweld._engine.optimizer import FusedOptimizer
from torchweld._ops.embedding.lookup.layout import Group as WidthGroup
from torchweld._ops.embedding.lookup.layout import one_or_each, plan_of
from torchweld._ops.embedding.lookup.tables import EmbeddingTables, batch_of, marked, table_mismatches


def place_tables(num_embeddings: Sequence[int], ranks: int) -> list[int]:
    """Each table's rank. The largest goes first, to the rank with the fewest rows that has room for another table.

    Lookups and traffic grow with a rank's count of tables, so none gets more than `ceil(tables / ranks)`.

    Args:
        num_embeddings: Each table's rows.
        ranks: How many ranks share them.
    """
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, got {ranks}")
    owners, rows = [0] * len(num_embeddings), [0] * ranks
    room = [-(-len(num_embeddings) // ranks)] * ranks
    for table in sorted(range(len(owners)), key=lambda table: -num_embeddings[table]):
        owner = owners[table] = min((rank for rank in range(ranks) if room[rank]), key=rows.__getitem__)
        rows[owner] += num_embeddings[table]
        room[owner] -= 1
    return owners


class _Counts(NamedTuple):
    """Of the ids in ragged bags."""

    sent: list[int]  # For each feature.
    received: list[list[int]]  # From each rank, for each feature of this one.


def _transposed(values: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
    """Parts that lie row by row of `sizes`, column by column instead."""
    if not (flat := [*itertools.chain(*sizes)]):
        return values
    parts, columns = values.split(flat), len(sizes[0])
    return torch.cat([part for column in range(columns) for part in parts[column::columns]])


class ShardedEmbeddingTables(torch.nn.Module):
    """`EmbeddingTables`, with its arguments, where a rank holds only some tables. Keep it out of DDP and FSDP2.

    Its state dict has a key `tables.N` for each table on this rank. It also loads the state of whole `EmbeddingTables`.

    Args:
        process_group: The ranks that share the tables; by default, all.
        placement: Each table's rank in the group; by default `place_tables`, which then counts weights and not rows.
        average_gradients: Divide the tables' gradients by the count of ranks, as DDP does with all the others.

    Attributes:
        local: This rank's tables. A rank with none has one unused row, so that it can still make an optimizer.
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int | Sequence[int],
        *args: Any,
        process_group: Group = None,
        placement: Sequence[int] | None = None,
        average_gradients: bool = True,
        feature_tables: Sequence[int] | None = None,
        padding_idx: int | Sequence[int | None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._rank, self._ranks = place_in(process_group)
        self.num_embeddings, self.embedding_dim = tuple(map(int, num_embeddings)), one_or_each(embedding_dim)
        self.feature_tables, self.padding_idx = one_or_each(feature_tables), one_or_each(padding_idx)
        self.process_group = process_group
        if min(self.num_embeddings, default=0) < 1:
            raise ValueError(f"there must be tables, with rows, got {self.num_embeddings}")
        plan = self._plan = plan_of(self.num_embeddings, self.embedding_dim, self.feature_tables, self.padding_idx)
        weights = [rows * width for rows, width in zip(plan.sizes, plan.widths, strict=True)]
        self.placement = tuple(place_tables(weights, self._ranks) if placement is None else placement)
        if len(self.placement) != len(self.num_embeddings) or not set(self.placement) <= set(range(self._ranks)):
            raise ValueError(
                f"placement must give all {len(self.num_embeddings)} tables a rank below {self._ranks}, got {placement}"
            )
        owners = [self.placement[table] for table in plan.feature_tables]
        # The features of each rank, and the tables of this one.
        self._held = [[feature for feature, owner in enumerate(owners) if owner == rank] for rank in range(self._ranks)]
        self._own = [table for table, owner in enumerate(self.placement) if owner == self._rank]
        self._divisor = self._ranks if average_gradients else 1
        self.local = self._local_tables(args, kwargs)
        for weight in self.local.parameters():
            vars(weight)["_torchweld_own_tables"] = self._own  # So that it is not averaged with other tables.
        self.register_state_dict_post_hook(_save_by_table)
        self.register_load_state_dict_pre_hook(_load_by_table)

    def _local_tables(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EmbeddingTables:
        plan, own = self._plan, self._own
        if not own:
            return EmbeddingTables([1], plan.widths[0], *args, **kwargs)
        local = EmbeddingTables(
            [plan.sizes[table] for table in own],
            [plan.widths[table] for table in own] if isinstance(self.embedding_dim, tuple) else self.embedding_dim,
            *args,
            feature_tables=[own.index(plan.feature_tables[feature]) for feature in self._held[self._rank]],
            padding_idx=None if self.padding_idx is None else [plan.paddings[table] for table in own],
            **kwargs,
        )
        local._table_numbers = tuple(own)
        local._place_starts()
        return local

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"feature_tables": None, "padding_idx": None} | state)
        self._plan = plan_of(self.num_embeddings, self.embedding_dim, self.feature_tables, self.padding_idx)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """As `EmbeddingTables`, for this rank's batch. Giving every rank's `batch_sizes` saves a host sync."""
        local, weight = self.local, self.local._weights()[0]
        batch = batch_of(input, offsets, per_sample_weights, self._plan, weight, local.mode)
        if batch_sizes is None:
            batch_sizes = stacked_over_ranks(input.new_full((), batch, dtype=torch.int64), self.process_group).tolist()
        check_rank_sizes("batch_sizes", batch_sizes, batch, self.process_group)
        counts = None
        if offsets is not None:
            offsets, counts = self._exchange_lengths(input, offsets, batch_sizes)
        send = functools.partial(self._to_owners, batch_sizes=batch_sizes)
        if counts is not None:
            send = functools.partial(self._ragged_to_owners, counts=counts)
        ids, scales = send(input), None if per_sample_weights is None else send(per_sample_weights)
        if self._own:
            vectors = local(ids, offsets, scales)
        else:
            vectors = (ids if scales is None else scales).to(local.out_dtype or weight.dtype)
        if torch.is_grad_enabled() and not vectors.requires_grad:  # Backward's all-to-all needs every rank.
            vectors = vectors.detach().requires_grad_()
        if local.mode == "none" and counts is not None:
            return self._ragged_from_owners(vectors, counts, len(input))
        return self._from_owners(vectors, batch_sizes, input.shape[2:] if local.mode == "none" else ())

    def _to_owners(self, values: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        """From `[batch, features, ...]` to `[all batches, own features, ...]`. The gradient comes back undivided."""
        columns, rest = values.unbind(1), (len(self._held[self._rank]), *values.shape[2:])
        pieces = [torch.stack([columns[one] for one in held], 1) if held else values[:, :0] for held in self._held]
        shapes = [(size, *rest) for size in batch_sizes]
        return scatter(pieces, shapes, self.process_group, self._divisor).view(sum(batch_sizes), *rest)

    def _exchange_lengths(self, ids: Tensor, offsets: Tensor, batch_sizes: Sequence[int]) -> tuple[Tensor, _Counts]:
        """The offsets of this rank's features over all batches."""
        check_boundaries("offsets", offsets, ids)
        lengths = offsets.diff().long().view(len(self._plan.feature_tables), batch_sizes[self._rank])
        own_lengths = self._to_owners(lengths.T, batch_sizes)
        received = torch.stack([part.sum(0) for part in own_lengths.split(list(batch_sizes))]).tolist()
        return F.pad(own_lengths.T.flatten().cumsum(0), (1, 0)), _Counts(lengths.sum(1).tolist(), received)

    def _ragged_to_owners(self, values: Tensor, counts: _Counts) -> Tensor:
        by_feature = values[: sum(counts.sent)].split(counts.sent)
        pieces = [torch.cat([values[:0], *(by_feature[feature] for feature in held)]) for held in self._held]
        flat = scatter(pieces, [(sum(row),) for row in counts.received], self.process_group, self._divisor)
        return _transposed(flat, counts.received)

    def _ragged_from_owners(self, vectors: Tensor, counts: _Counts, ids: int) -> Tensor:
        """A vector for each id that this rank sent, and zeros for any after its last bag."""
        width, features = self._plan.widths[0], [*itertools.chain(*self._held)]
        by_rank = _transposed(vectors, [*zip(*counts.received, strict=True)]).reshape(-1)
        shapes = [(sum(counts.sent[feature] for feature in held), width) for held in self._held]
        sent = [sum(row) * width for row in counts.received]
        flat = all_to_all(by_rank, sent, shapes, self.process_group, 1 / self._divisor).view(-1, width)
        parts = dict(zip(features, flat.split([counts.sent[feature] for feature in features]), strict=True))
        return torch.cat([*(parts[feature] for feature in range(len(parts))), flat.new_zeros(ids - len(flat), width)])

    def _from_owners(self, vectors: Tensor, batch_sizes: Sequence[int], length: Sequence[int]) -> Tensor:
        """`length` holds that of unpooled bags."""
        widths = [[self._plan.feature_widths[feature] for feature in held] for held in self._held]
        batch, side_by_side = batch_sizes[self._rank], isinstance(self.embedding_dim, tuple)
        shapes = [
            (batch, *length, sum(own)) if side_by_side else (batch, len(own), *length, self.embedding_dim)
            for own in widths
        ]
        sent = [size * math.prod(length) * sum(widths[self._rank]) for size in batch_sizes]
        flat = all_to_all(vectors.reshape(-1), sent, shapes, self.process_group, 1 / self._divisor)
        columns: dict[int, Tensor] = {}
        for held, own, shape, piece in zip(
            self._held, widths, shapes, flat.split([*map(math.prod, shapes)]), strict=True
        ):
            parts = piece.view(shape).split(own, -1) if side_by_side else piece.view(shape).unbind(1)
            columns.update(zip(held, parts, strict=True))
        ordered = [columns[feature] for feature in range(len(columns))]
        return torch.cat(ordered, -1) if side_by_side else torch.stack(ordered, 1)

    def _by_table(self, group: WidthGroup, rows: Tensor) -> dict[int, Tensor]:
        """Splits a tensor that has the rows of one of the local weights."""
        if not self._own:
            return {}
        return {self._own[table]: part for table, part in zip(group.tables, rows.split(group.sizes), strict=True)}

    def optimizer_state(self, optimizer: FusedOptimizer) -> dict[str, Tensor]:
        """Views of one of our optimizers' state, by table, for torch.distributed.checkpoint to save or to load into."""
        state = {}
        for group, weight in zip(self.local._plan.groups, self.local._weights(), strict=True):
            options = [one for one in optimizer.param_groups if any(param is weight for param in one["params"])]
            if not isinstance(optimizer, FusedOptimizer) or not options:
                raise ValueError("optimizer must be one of torchweld.optim's, and hold these tables")
            if options[0].get("state_dtype") == torch.int8:
                raise ValueError("8-bit moments cannot be viewed by table: use another state_dtype for the tables")
            for name, value in optimizer._complete_state(weight, options[0]).items():
                parts = (
                    self._by_table(group, value) if value.dim() else dict.fromkeys(self._by_table(group, weight), value)
                )
                state.update({f"{table}.{name}": part for table, part in parts.items()})
        return state

    def whole_state_dict(self) -> dict[str, Tensor]:
        """On the CPU, the state dict of the same `EmbeddingTables`. Every rank must call it."""
        own, like, tables = dict(zip(self._own, self.local.tables, strict=False)), self.local._weights()[0], []
        for table, (rows, width) in enumerate(zip(self._plan.sizes, self._plan.widths, strict=True)):
            values = own[table] if table in own else like.new_empty(rows, width)
            dist.broadcast(values, group=self.process_group, group_src=self.placement[table])
            tables.append(values.cpu())
        return {
            group.name: marked(torch.cat([tables[table] for table in group.tables]), group.sizes)
            for group in self._plan.groups
        }

    def whole_weight(self) -> Tensor:
        """The `weight` in `whole_state_dict`, for tables of one width."""
        if len(self._plan.groups) > 1:
            raise ValueError("tables of several widths have a weight for each: call whole_state_dict")
        return self.whole_state_dict()["weight"]

    def extra_repr(self) -> str:
        return f"{list(self.num_embeddings)}, placement={list(self.placement)}"


def _save_by_table(module: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for group in module.local._plan.groups:
        for table, rows in module._by_table(group, state.pop(f"{prefix}local.{group.name}")).items():
            state[f"{prefix}tables.{table}"] = rows


def _load_by_table(
    module: Any,
    state: dict[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    keys = [f"{prefix}tables.{table}" for table in range(len(module.placement))]
    errors.extend(mismatches := table_mismatches(state, prefix, module._plan))
    for group in () if mismatches else module._plan.groups:
        if prefix + group.name in state and len(state[prefix + group.name]) == sum(group.sizes):
            whole = state.pop(prefix + group.name).split(group.sizes)
            state.update({keys[table]: rows for table, rows in zip(group.tables, whole, strict=True)})
    saved = {table: state.pop(key) for table, key in enumerate(keys) if key in state}
    for group, weight in zip(module.local._plan.groups, module.local._weights(), strict=True):
        tables = module._by_table(group, weight.detach())
        for table, rows in tables.items():
            if table not in saved:
                missing.append(keys[table])
            elif saved[table].shape != rows.shape:
                errors.append(f"{keys[table]} must have shape {tuple(rows.shape)}, got {tuple(saved[table].shape)}")
            else:
                tables[table] = saved[table].cpu() if weight.is_meta else saved[table].to(weight.device)
        state[f"{prefix}local.{group.name}"] = torch.cat(list(tables.values())) if tables else weight.detach()
