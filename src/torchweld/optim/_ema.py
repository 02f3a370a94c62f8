"""An exponential moving average of weights."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_float, check_float_dtype, check_probability
from torchweld._core.sharding import is_sharded, sharded_like
from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer
from torchweld._engine.settings import Group, Number
from torchweld.optim import multi_tensor


def _ema(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return p + h.lr * (g - p), ()


class _Follower(FusedOptimizer):
    """Steps the averages, with the weights in the place of gradients."""

    def __init__(self, averages: list[Tensor], weights: list[Tensor], rate: float) -> None:
        defaults = {"lr": rate, "weight_decay": 0.0, "max_grad_norm": None}
        super().__init__(averages, defaults, {"precision": "stochastic"})
        self.weights = weights

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "weights": self.weights}

    def _gradients(self, params: list[Tensor]) -> list[Any]:
        return self.weights

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {"lr": group["lr"]}

    def _update(self, bucket: Bucket) -> None:
        bucket.update(_ema, scalars=["step"])


class EMA:
    """An exponential moving average of weights: `average += (1 - decay) * (weight - average)`.

    Args:
        params: The tensors to follow, or a module for its parameters.
        decay: The share of the average that an update keeps.
        dtype: The averages' dtype. 16-bit averages are rounded stochastically, or they would never move.

    Attributes:
        averages: One tensor per weight. They start as copies of the weights.
    """

    # Pairs of functions of the EMA, to call before and after each update.
    _around_update: tuple[tuple[Callable[..., None], Callable[..., None]], ...] = ()

    def __init__(
        self, params: Iterable[Tensor] | torch.nn.Module, decay: float = 0.999, *, dtype: torch.dtype = torch.float32
    ) -> None:
        check_probability("decay", decay)
        check_float_dtype("dtype", dtype)
        self._weights = list(params.parameters() if isinstance(params, torch.nn.Module) else params)
        for weight in self._weights:
            check_float("each of params", weight)
        self.averages = [
            weight.detach().to(weight.dtype if weight.dtype == torch.float64 else dtype, copy=True)
            for weight in self._weights
        ]
        self._follower = _Follower(self.averages, self._weights, 1 - decay)
        self._decay = decay

    @property
    def decay(self) -> float:
        """It may be assigned between updates, also between the replays of a captured update."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        check_probability("decay", value)
        self._decay, self._follower.param_groups[0]["lr"] = value, 1 - value

    @torch.no_grad()
    def update(self) -> None:
        """Moves the averages towards the weights. Call it after each step of the optimizer."""
        for before, _ in self._around_update:
            before(self)
        self._follower._step()
        for _, after in self._around_update:
            after(self)

    def copy_to(self, params: Iterable[Tensor] | None = None) -> None:
        """Writes the averages into `params`; by default, into the weights that they follow."""
        multi_tensor.copy_(self._weights if params is None else list(params), self.averages)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the weights hold the averages, for evaluating or saving the model."""
        kept = [weight.detach().clone() for weight in self._weights]
        self.copy_to()
        try:
            yield
        finally:
            multi_tensor.copy_(self._weights, kept)

    def state_dict(self) -> dict[str, Any]:
        """The decay, the averages, and the counts that seed their rounding."""
        return {"decay": self.decay, "averages": list(self.averages), "counts": self._follower.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of an EMA over weights of the same shapes."""
        if missing := {"decay", "averages", "counts"} - state_dict.keys():
            raise ValueError(f"the state dict lacks {sorted(missing)}: is it an EMA's?")
        shapes = [average.shape for average in self.averages]
        if [average.shape for average in state_dict["averages"]] != shapes:
            raise ValueError(f"the state dict's averages must have the shapes of these {len(shapes)} weights")
        self._follower.load_state_dict(state_dict["counts"])
        self.decay = state_dict["decay"]
        for average, saved in zip(self.averages, state_dict["averages"], strict=True):
            average.copy_(saved if is_sharded(saved) else sharded_like(saved, average))
