"""What the two `FP16_Optimizer` classes share."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex._masters import copy_into

Groups = Sequence[Sequence[Tensor]]


def flat(groups: Groups) -> list[Tensor]:
    return list(itertools.chain.from_iterable(groups))


class OptimizerWrapper:
    optimizer: Any

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: Any) -> None:
        self.optimizer.param_groups = value

    def _load(self, optimizer_state: dict[str, Any], masters: Groups, saved: Groups) -> None:
        ours, theirs = ([[tuple(tensor.shape) for tensor in group] for group in groups] for groups in (masters, saved))
        if ours != theirs:
            raise ValueError("the state's master weights do not have the shapes of this optimizer's")
        self.optimizer.load_state_dict(optimizer_state)
        copy_into(flat(masters), [new.to(old.device) for new, old in zip(flat(saved), flat(masters), strict=True)])
