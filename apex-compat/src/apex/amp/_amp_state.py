"""What `initialize` set up, which programs read and change."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from apex.amp._casts import AmpHandle
from torchweld._interop import has_ranks, place_in


class AmpState:
    """It has `opt_properties` and `loss_scalers` only after `initialize`, and programs test for that."""

    opt_properties: Any
    loss_scalers: list[Any]

    def __init__(self) -> None:
        self.verbosity, self.handle = 1, AmpHandle()
        self.hard_override = self.allow_incoming_model_not_fp32 = False


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    if _amp_state.verbosity > 0 and not (rank0 and has_ranks() and place_in(None)[0]):
        print(msg)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """What the optimizer steps: under O2, the fp32 masters."""
    return (param for group in optimizer.param_groups for param in group["params"])
