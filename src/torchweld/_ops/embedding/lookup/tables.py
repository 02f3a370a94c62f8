"""Many embedding tables in one weight, looked up in one launch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_placed
from torchweld._core.portable import is_recording
from torchweld._ops.embedding.lookup import portable
from torchweld._ops.embedding.lookup.api import check_lookup, check_offsets, look_up
from torchweld._ops.embedding.lookup.reference import Options

_SIZES = "_torchweld_table_rows"


def marked(weight: Tensor, sizes: Sequence[int]) -> Tensor:
    """Notes on a saved weight where its tables end.

    An attribute, which `torch.save` keeps. With a new key, torch.distributed.checkpoint would refuse older checkpoints.
    """
    vars(weight)[_SIZES] = list(sizes)
    return weight


def table_mismatch(key: str, weight: Any, sizes: Sequence[int]) -> str | None:
    """The error, if the weight was saved from other tables. One without a mark is taken on trust."""
    saved = getattr(weight, _SIZES, list(sizes))
    return None if saved == list(sizes) else f"{key} holds tables of {saved} rows, but these have {list(sizes)}"


def batch_of(
    input: Tensor, offsets: Tensor | None, scales: Tensor | None, tables: int, module: "EmbeddingTables"
) -> int:
    """Checks a lookup in this many tables."""
    check_lookup(input, module.weight, scales, module.mode)
    if offsets is not None:
        check_offsets(offsets, input)
        if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % tables:
            raise ValueError(f"offsets must have {tables} * batch + 1 values, got {len(offsets)}")
    elif input.dim() not in (2, 3) or input.shape[1] != tables:
        raise ValueError(f"input must be [batch, {tables}] or [batch, {tables}, length], got {tuple(input.shape)}")
    return input.shape[0] if offsets is None else (offsets.shape[0] - 1) // tables


class EmbeddingTables(torch.nn.Module):
    """An embedding table for each categorical feature, all looked up in one launch.

    Args:
        num_embeddings: Each table's rows.
        embedding_dim: The width of every table.
        mode: How a bag of several ids is pooled: "sum" or "mean".
        sparse: Give `weight` a sparse gradient. An optimizer with `in_backward=True` leaves it none.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        hash_ids: Take each id modulo its table's rows. Otherwise an id outside its table is an error.
        out_dtype: The output's dtype; by default the weight's.

    Attributes:
        weight: The tables end to end, each drawn from ±1 / sqrt(its rows).
        starts: The row of `weight` at which each table begins, and where the last ends.
    """

    starts: Tensor
    __jit_unused_properties__ = ["tables"]  # noqa: RUF012

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int,
        mode: str = "sum",
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        hash_ids: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean"))
        self.num_embeddings = tuple(map(int, num_embeddings))
        if min(self.num_embeddings, default=0) < 1 or embedding_dim < 1:
            raise ValueError(
                f"there must be tables, with rows and a width, got {self.num_embeddings} x {embedding_dim}"
            )
        super().__init__()
        self.embedding_dim, self.mode, self.sparse = embedding_dim, mode, sparse
        self.hash_ids, self.out_dtype = hash_ids, out_dtype
        self.weight = torch.nn.Parameter(
            torch.empty(sum(self.num_embeddings), embedding_dim, device=device, dtype=dtype)
        )
        self._place_starts()
        self.reset_parameters()
        self.register_load_state_dict_post_hook(EmbeddingTables._place_starts)

    def _place_starts(self, *_: Any) -> None:
        """No buffer, so that `to_empty` and a load with `assign=True` cannot leave it wrong."""
        self.starts = torch.tensor([0, *itertools.accumulate(self.num_embeddings)], device=self.weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place_starts()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix + "weight" in destination:
            marked(destination[prefix + "weight"], self.num_embeddings)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        if error := table_mismatch(prefix + "weight", state_dict.get(prefix + "weight"), self.num_embeddings):
            reports[4].append(error)
        else:
            super()._load_from_state_dict(state_dict, prefix, *reports)

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """A view of each table, outside autograd."""
        return self.weight.detach().split(self.num_embeddings)

    def reset_parameters(self) -> None:
        for table in self.tables:
            table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Looks up a batch, and returns `[batch, tables, width]`.

        Args:
            input: `[batch, tables]` for one id a feature, `[batch, tables, length]` for bags of one length, or a vector
                of ids with `offsets`.
            offsets: Where each ragged bag starts, and where the last ends: all of the first table's bags, then all of
                the second's, and so on. That is `tables * batch + 1` values.
            per_sample_weights: A factor on each id, of the input's shape. The mode must be "sum".
        """
        if torch.jit.is_scripting() or is_recording():
            return portable.look_up_tables(
                input, offsets, per_sample_weights, self.weight, self.starts, self.mode, self.sparse, self.hash_ids,
                self.out_dtype,
            )  # fmt: skip
        tables, weight = len(self.num_embeddings), self.weight
        batch = batch_of(input, offsets, per_sample_weights, tables, self)
        check_placed("weight", weight, (sum(self.num_embeddings), weight.shape[1]), self.starts.device)
        options = Options(batch * tables, self.mode, -1, self.hash_ids, self.out_dtype or weight.dtype)
        out = look_up(weight, input, offsets, self.starts, per_sample_weights, options, self.sparse)
        return out.view(batch, tables, weight.shape[1])

    def extra_repr(self) -> str:
        return f"{list(self.num_embeddings)}, {self.embedding_dim}, mode={self.mode!r}, sparse={self.sparse}"
