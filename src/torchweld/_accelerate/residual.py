"""Lets a residual's gradient join a linear layer's inside that layer's product, although other modules lie between.

In a post-norm block one tensor feeds the first linear layers and, later, the norm. The branch carries those layers'
port (see `Projections`) to the norm, which takes it in the residual's place. The tensor still gets its whole gradient.
"""

import weakref
from typing import Any

from torch import Tensor

_OFFER = "_torchweld_port"


class _Offer:
    def __init__(self, source: Tensor, port: Tensor) -> None:
        self.source, self.version, self.port = weakref.ref(source), source._version, port

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # A saved tensor keeps its attributes, and must still load with `weights_only`.


def offer_port(branch: Tensor, source: Tensor, port: Tensor | None) -> None:
    if port is not None and source.requires_grad and port.requires_grad:
        vars(branch)[_OFFER] = _Offer(source, port)


def take_port(branch: Tensor, residual: Tensor) -> Tensor:
    """The residual, or its stand-in. Only for an op whose gradient for it is a new tensor that nothing else sees."""
    offer = vars(branch).pop(_OFFER, None)
    if not isinstance(offer, _Offer) or offer.source() is not residual or offer.version != residual._version:
        return residual
    offer.port.data = residual
    return offer.port
