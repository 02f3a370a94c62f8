"""Embedding tables dealt out whole to the ranks, each of which has a batch of its own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.checks import check_boundaries
from torchweld._core.collectives import Group, check_rank_sizes, place_in, stacked_over_ranks
from torchweld._distributed.all_to_all import all_to_all, scatter
from torchweld._engine.optimizer import FusedOptimizer
from torchweld._ops.embedding.lookup.tables import EmbeddingTables, batch_of, marked, table_mismatch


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


class ShardedEmbeddingTables(torch.nn.Module):
    """`EmbeddingTables`, with its arguments, where a rank holds only some tables. Keep it out of DDP and FSDP2.

    Its state dict has a key `tables.N` for each table on this rank. It also loads the state of whole `EmbeddingTables`.

    Args:
        process_group: The ranks that share the tables; by default, all.
        placement: Each table's rank in the group; by default `place_tables`.
        average_gradients: Divide the tables' gradients by the count of ranks, as DDP does with all the others.

    Attributes:
        local: This rank's tables. A rank with none has one unused row, so that it can still make an optimizer.
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int,
        *args: Any,
        process_group: Group = None,
        placement: Sequence[int] | None = None,
        average_gradients: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self._rank, self._ranks = place_in(process_group)
        self.num_embeddings, self.embedding_dim = tuple(map(int, num_embeddings)), embedding_dim
        self.process_group = process_group
        if min(self.num_embeddings, default=0) < 1:
            raise ValueError(f"there must be tables, with rows, got {self.num_embeddings}")
        self.placement = tuple(place_tables(self.num_embeddings, self._ranks) if placement is None else placement)
        if len(self.placement) != len(self.num_embeddings) or not set(self.placement) <= set(range(self._ranks)):
            raise ValueError(
                f"placement must give all {len(self.num_embeddings)} tables a rank below {self._ranks}, got {placement}"
            )
        self._held = [
            [table for table, owner in enumerate(self.placement) if owner == rank] for rank in range(self._ranks)
        ]
        self._own, self._divisor = self._held[self._rank], self._ranks if average_gradients else 1
        self.local = EmbeddingTables(
            [self.num_embeddings[table] for table in self._own] or [1], embedding_dim, *args, **kwargs
        )
        vars(self.local.weight)["_torchweld_own_tables"] = self._own  # So that it is not averaged with other tables.
        self.register_state_dict_post_hook(_save_by_table)
        self.register_load_state_dict_pre_hook(_load_by_table)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """As `EmbeddingTables`, for this rank's batch. Giving every rank's `batch_sizes` saves a host sync."""
        batch = batch_of(input, offsets, per_sample_weights, len(self.placement), self.local)
        if batch_sizes is None:
            batch_sizes = stacked_over_ranks(input.new_full((), batch, dtype=torch.int64), self.process_group).tolist()
        check_rank_sizes("batch_sizes", batch_sizes, batch, self.process_group)
        if offsets is not None:
            ids, offsets, scales = self._ragged_to_owners(input, offsets, per_sample_weights, batch_sizes)
        else:
            ids = self._to_owners(input, batch_sizes)
            scales = None if per_sample_weights is None else self._to_owners(per_sample_weights, batch_sizes)
        if self._own:
            vectors = self.local(ids, offsets, scales)
        else:
            dtype = self.local.out_dtype or self.local.weight.dtype
            vectors = ids.to(dtype) if scales is None else scales.to(dtype)
        if torch.is_grad_enabled() and not vectors.requires_grad:  # Backward's all-to-all needs every rank.
            vectors = vectors.detach().requires_grad_()
        return self._from_owners(vectors, batch_sizes)

    def _to_owners(self, values: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        """From `[batch, tables, ...]` to `[all batches, own tables, ...]`. The gradient comes back undivided."""
        columns, rest = values.unbind(1), values.shape[2:]
        pieces = [torch.stack([columns[table] for table in held], 1) if held else values[:, :0] for held in self._held]
        shapes = [(size, len(self._own), *rest) for size in batch_sizes]
        return scatter(pieces, shapes, self.process_group, self._divisor).view(sum(batch_sizes), len(self._own), *rest)

    def _ragged_to_owners(
        self, ids: Tensor, offsets: Tensor, scales: Tensor | None, batch_sizes: Sequence[int]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        check_boundaries("offsets", offsets, ids)
        lengths = offsets.diff().long().view(len(self.placement), batch_sizes[self._rank])
        own_lengths = self._to_owners(lengths.T, batch_sizes)
        sent = lengths.sum(1).tolist()
        received = torch.stack([part.sum(0) for part in own_lengths.split(list(batch_sizes))]).tolist()

        def send(values: Tensor) -> Tensor:
            by_table = values[: sum(sent)].split(sent)
            pieces = [torch.cat([values[:0], *(by_table[table] for table in held)]) for held in self._held]
            flat = scatter(pieces, [(sum(counts),) for counts in received], self.process_group, self._divisor)
            parts, tables = flat.split(list(itertools.chain(*received))) if self._own else (), len(self._own)
            return torch.cat([flat[:0], *(part for table in range(tables) for part in parts[table::tables])])

        own_offsets = torch.nn.functional.pad(own_lengths.T.flatten().cumsum(0), (1, 0))
        return send(ids), own_offsets, None if scales is None else send(scales)

    def _from_owners(self, vectors: Tensor, batch_sizes: Sequence[int]) -> Tensor:
        shapes = [(batch_sizes[self._rank], len(held), self.embedding_dim) for held in self._held]
        sent = [size * len(self._own) * self.embedding_dim for size in batch_sizes]
        flat = all_to_all(vectors.reshape(-1), sent, shapes, self.process_group, 1 / self._divisor)
        columns: dict[int, Tensor] = {}
        for held, shape, piece in zip(self._held, shapes, flat.split(list(map(math.prod, shapes))), strict=True):
            columns.update(zip(held, piece.view(shape).unbind(1), strict=True))
        return torch.stack([columns[table] for table in range(len(columns))], 1)

    def _by_table(self, rows: Tensor) -> dict[int, Tensor]:
        return dict(zip(self._own, rows.split(self.local.num_embeddings), strict=False))

    def optimizer_state(self, optimizer: FusedOptimizer) -> dict[str, Tensor]:
        """Views of one of our optimizers' state, by table, for torch.distributed.checkpoint to save or to load into."""
        weight = self.local.weight
        groups = [group for group in optimizer.param_groups if any(param is weight for param in group["params"])]
        if not isinstance(optimizer, FusedOptimizer) or not groups:
            raise ValueError("optimizer must be one of torchweld.optim's, and hold these tables")
        return {
            f"{table}.{name}": part
            for name, value in optimizer._complete_state(weight, groups[0]).items()
            for table, part in (self._by_table(value) if value.dim() else dict.fromkeys(self._own, value)).items()
        }

    def whole_weight(self) -> Tensor:
        """On the CPU, the `weight` of the same `EmbeddingTables`. Every rank must call it."""
        own, tables = self._by_table(self.local.weight.detach()), []
        for table, (rows, owner) in enumerate(zip(self.num_embeddings, self.placement, strict=True)):
            values = own[table] if table in own else self.local.weight.new_empty(rows, self.embedding_dim)
            dist.broadcast(values, group=self.process_group, group_src=owner)
            tables.append(values.cpu())
        return marked(torch.cat(tables), self.num_embeddings)

    def extra_repr(self) -> str:
        return f"{list(self.num_embeddings)}, placement={list(self.placement)}"


def _save_by_table(module: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for table, rows in module._by_table(state.pop(prefix + "local.weight")).items():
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
    keys, sizes = [f"{prefix}tables.{table}" for table in range(len(module.placement))], module.num_embeddings
    if error := table_mismatch(prefix + "weight", state.get(prefix + "weight"), sizes):
        errors.append(error)
    elif prefix + "weight" in state and len(state[prefix + "weight"]) == sum(sizes):
        state.update(zip(keys, state.pop(prefix + "weight").split(sizes), strict=True))
    saved = {table: state.pop(key) for table, key in enumerate(keys) if key in state}
    weight = module.local.weight.detach()
    tables = module._by_table(weight)
    for table, rows in tables.items():
        if table not in saved:
            missing.append(keys[table])
        elif saved[table].shape != rows.shape:
            errors.append(f"{keys[table]} must have shape {tuple(rows.shape)}, got {tuple(saved[table].shape)}")
        else:
            tables[table] = saved[table].cpu() if weight.is_meta else saved[table].to(weight.device)
    state[prefix + "local.weight"] = torch.cat(list(tables.values())) if tables else weight
