"""Many embedding tables looked up in one launch."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_float_dtype, check_placed
from torchweld._core.portable import is_recording, refuse_scripting
from torchweld._ops.embedding.lookup import portable
from torchweld._ops.embedding.lookup.api import check_lookup, check_offsets, look_up, routed
from torchweld._ops.embedding.lookup.layout import FEATURE, Plan, layout_of, one_or_each, plan_of
from torchweld._ops.embedding.lookup.mixed import MixedLookup, Mixture
from torchweld._ops.embedding.lookup.reference import Options

_SIZES = "_torchweld_table_rows"


def marked(weight: Tensor, sizes: Sequence[int]) -> Tensor:
    """Notes on a saved weight where its tables end.

    An attribute, which `torch.save` keeps. With a new key, torch.distributed.checkpoint would refuse older checkpoints.
    """
    vars(weight)[_SIZES] = list(sizes)
    return weight


def table_mismatches(state: dict[str, Any], prefix: str, plan: Plan) -> list[str]:
    """An error for each weight that was saved from other tables. One without a mark is taken on trust."""
    return [
        f"{prefix}{group.name} holds tables of {saved} rows, but these have {list(group.sizes)}"
        for group in plan.groups
        if (saved := getattr(state.get(prefix + group.name), _SIZES, list(group.sizes))) != list(group.sizes)
    ]


def batch_of(
    input: Tensor, offsets: Tensor | None, scales: Tensor | None, plan: Plan, weight: Tensor, mode: str
) -> int:
    """Checks a lookup in such tables."""
    features = len(plan.feature_tables)
    check_lookup(input, weight, scales, mode)
    if offsets is not None:
        check_offsets(offsets, input)
        if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % features:
            raise ValueError(f"offsets must have {features} * batch + 1 values, got {len(offsets)}")
        if mode == "none" and len(plan.groups) > 1:
            raise ValueError(f"unpooled ids with offsets need tables of one width, got {list(plan.widths)}")
    elif input.dim() not in (2, 3) or input.shape[1] != features:
        raise ValueError(f"input must be [batch, {features}] or [batch, {features}, length], got {tuple(input.shape)}")
    return input.shape[0] if offsets is None else (offsets.shape[0] - 1) // features


class EmbeddingTables(torch.nn.Module):
    """Embedding tables for categorical features, all looked up in one launch.

    Args:
        num_embeddings: Each table's rows.
        embedding_dim: The width of every table, or a list of each one's. With a list, the output has the features'
            vectors side by side.
        mode: How a bag of several ids is pooled: "sum", "mean", or "none" for a vector for each id.
        sparse: Give the weights sparse gradients. An optimizer with `in_backward=True` leaves them none.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        feature_tables: Each feature's table, so that several features can share one. By default each has its own.
        padding_idx: A row of every table, or a list of each one's row or None. It starts as zeros, gets no gradient,
            and does not count in a bag.
        hash_ids: Take each id modulo its table's rows. Otherwise an id outside its table is an error.
        out_dtype: The output's dtype; by default the weight's.

    Attributes:
        weight: The tables end to end, each drawn from ±1 / sqrt(its rows). If the widths differ, there is such a
            parameter for each instead: `weight_16`, `weight_64` and so on.
        starts: For tables of one width, the row of `weight` at which each begins, and where the last ends.
    """

    starts: Tensor
    weight: torch.nn.Parameter
    __jit_unused_properties__ = ["tables"]  # noqa: RUF012

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int | Sequence[int],
        mode: str = "sum",
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        feature_tables: Sequence[int] | None = None,
        padding_idx: int | Sequence[int | None] | None = None,
        hash_ids: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean", "none"))
        super().__init__()
        self.num_embeddings, self.embedding_dim = tuple(map(int, num_embeddings)), one_or_each(embedding_dim)
        self.feature_tables, self.padding_idx = one_or_each(feature_tables), one_or_each(padding_idx)
        self.mode, self.sparse, self.hash_ids, self.out_dtype = mode, sparse, hash_ids, out_dtype
        self._table_numbers = tuple(range(len(self.num_embeddings)))  # A shard's tables keep theirs, for errors.
        self._make_plan()
        for group in self._plan.groups:
            rows = torch.empty(sum(group.sizes), group.width, device=device, dtype=dtype)
            self.register_parameter(group.name, torch.nn.Parameter(rows))
        self._place_starts()
        self.reset_parameters()
        self.register_load_state_dict_post_hook(EmbeddingTables._place_starts)

    def _make_plan(self) -> None:
        self._plan = plan_of(self.num_embeddings, self.embedding_dim, self.feature_tables, self.padding_idx)
        self._side_by_side = isinstance(self.embedding_dim, tuple)

    def _weights(self) -> list[Tensor]:
        return [getattr(self, group.name) for group in self._plan.groups]

    def _place_starts(self, *_: Any) -> None:
        """No buffers, so that `to_empty` and a load with `assign=True` cannot leave them wrong."""
        device = self._weights()[0].device
        self.starts = torch.tensor([0, *itertools.accumulate(self.num_embeddings)], device=device)
        self._layout = layout_of(self._plan, self._table_numbers, device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_plan", "_layout")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        numbers = tuple(range(len(state["num_embeddings"])))
        super().__setstate__({"feature_tables": None, "padding_idx": None, "_table_numbers": numbers} | state)
        self._make_plan()
        self._layout = layout_of(self._plan, self._table_numbers, self.starts.device)

    def __prepare_scriptable__(self) -> Self:
        return self if len(self._plan.groups) == 1 else refuse_scripting(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place_starts()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for group in self._plan.groups:
            if prefix + group.name in destination:
                marked(destination[prefix + group.name], group.sizes)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        if errors := table_mismatches(state_dict, prefix, self._plan):
            reports[4].extend(errors)
        else:
            super()._load_from_state_dict(state_dict, prefix, *reports)

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """A view of each table, outside autograd."""
        views: dict[int, Tensor] = {}
        for group, weight in zip(self._plan.groups, self._weights(), strict=True):
            views.update(zip(group.tables, weight.detach().split(group.sizes), strict=True))
        return tuple(views[table] for table in range(len(views)))

    def reset_parameters(self) -> None:
        for table, padding in zip(self.tables, self._plan.paddings, strict=True):
            table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)
            if padding is not None:
                table[padding] = 0

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Looks up a batch, and returns `[batch, features, width]`, or for a list of widths `[batch, their sum]`.

        With mode "none", bags of one length give `[batch, features, length, width]`, or for a list of widths
        `[batch, length, their sum]`. Ragged bags give `[ids, width]`, and need tables of one width.

        Args:
            input: `[batch, features]` for one id a feature, `[batch, features, length]` for bags of one length, or a
                vector of ids with `offsets`.
            offsets: Where each ragged bag starts, and where the last ends: all of the first feature's bags, then all of
                the second's, and so on. That is `features * batch + 1` values.
            per_sample_weights: A factor on each id, of the input's shape. The mode must be "sum".
        """
        if torch.jit.is_scripting():
            return portable.look_up_tables(
                input, offsets, per_sample_weights, self.weight, self._layout, self.mode, self.sparse, self.hash_ids,
                self._side_by_side, self.out_dtype,
            )  # fmt: skip
        return (self._recorded if is_recording() else self._look_up)(input, offsets, per_sample_weights)

    def _look_up(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
        plan, weights, features = self._plan, self._weights(), len(self._plan.feature_tables)
        batch = batch_of(input, offsets, per_sample_weights, plan, weights[0], self.mode)
        for group, weight in zip(plan.groups, weights, strict=True):
            width = weight.shape[1] if len(weights) == 1 else group.width
            check_placed(group.name, weight, (sum(group.sizes), width), self._layout.device)
        shape: Sequence[int] = batch, features
        if self.mode == "none" and self._side_by_side and input.dim() == 3:
            input = input.transpose(1, 2)
            shape = input.shape
        mode, bags = "take" if self.mode == "none" else self.mode, math.prod(shape)
        options = Options(bags, mode, -1, self.hash_ids, self.out_dtype or weights[0].dtype)
        if len(weights) > 1:
            out = self._look_up_mixed(weights, input, offsets, per_sample_weights, options)
            return out.view(*shape[:-1], out.shape[1])
        out = look_up(
            weights[0], input, offsets, self._layout, per_sample_weights, options, self.sparse,
            drops_gaps=self.padding_idx is not None,
        )  # fmt: skip
        out = out.view(*(input.shape if self.mode == "none" else shape), out.shape[1])
        return out.flatten(-2) if self._side_by_side and out.dim() > 2 else out

    def _look_up_mixed(
        self, weights: list[Tensor], input: Tensor, offsets: Tensor | None, scales: Tensor | None, options: Options
    ) -> Tensor:
        check_float_dtype("out_dtype", options.out_dtype)
        tensors, anchors, routes = zip(
            *(routed(weight, self.sparse, drops_gaps=True) for weight in weights), strict=True
        )
        scales, mixture = None if scales is None else scales.reshape(-1), Mixture(self._plan, options, routes)
        return MixedLookup.apply(scales, input.reshape(-1), offsets, self._layout, mixture, *tensors, *anchors)

    def _recorded(self, input: Tensor, offsets: Tensor | None, scales: Tensor | None) -> Tensor:
        """In plain torch. Of several widths, each looks up every feature, and keeps its own."""
        weights, options = self._weights(), (self.mode, self.sparse, self.hash_ids, self._side_by_side, self.out_dtype)
        if len(weights) == 1:
            return portable.look_up_tables(input, offsets, scales, weights[0], self._layout, *options)
        if self.mode == "none" and offsets is not None:
            raise ValueError("unpooled ids with offsets need tables of one width")
        vectors, features, first = {}, self._layout[:, FEATURE], 0
        for group, weight in zip(self._plan.groups, weights, strict=True):
            line = torch.arange(len(self._plan.feature_tables), device=features.device)[:, None]
            own = self._layout * ((line >= first) & (line < first + len(group.features)))
            out = portable.look_up_tables(input, offsets, scales, weight, own[features.argsort()], *options)
            vectors.update({feature: out.narrow(-1, feature * group.width, group.width) for feature in group.features})
            first += len(group.features)
        return torch.cat([vectors[feature] for feature in range(first)], -1)

    def extra_repr(self) -> str:
        extras = "".join(
            f", {name}={value}"
            for name in ("feature_tables", "padding_idx")
            if (value := getattr(self, name)) is not None
        )
        return f"{list(self.num_embeddings)}, {self.embedding_dim}, mode={self.mode!r}, sparse={self.sparse}{extras}"
