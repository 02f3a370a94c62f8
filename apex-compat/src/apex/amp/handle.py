"""`scale_loss` and `disable_casts`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from apex.amp._amp_state import _amp_state
from apex.amp._process_optimizer import AmpOptimizerState


def _stash_of(optimizer: Any) -> AmpOptimizerState:
    if hasattr(optimizer, "_amp_stash"):
        return optimizer._amp_stash
    if not hasattr(optimizer, "optimizer"):  # A wrapper's name for what it wraps.
        raise RuntimeError("scale_loss got an optimizer that has not been through amp.initialize")
    return _stash_of(optimizer.optimizer)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    with _amp_state.handle._disable_casts():
        yield


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yields the scaled loss. On leaving, the gradients are unscaled, and after an overflow the next step is skipped.

    Args:
        loss_id: Which of `initialize`'s `num_losses` scales to use.
        delay_unscale: Leave the gradients scaled until a later call without it.
        delay_overflow_check: Unscale, but leave the scale and the step to the caller.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("call amp.initialize before amp.scale_loss")
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    if not 0 <= loss_id < len(_amp_state.loss_scalers):
        raise IndexError(f"loss_id must be below initialize's num_losses of {len(_amp_state.loss_scalers)}")
    scaler = _amp_state.loss_scalers[loss_id]
    if not (_amp_state.opt_properties.master_weights or scaler.dynamic or scaler.loss_scale() != 1):
        with disable_casts():
            yield loss.float()
        return
    stashes = list(map(_stash_of, optimizers if isinstance(optimizers, list | tuple) else [optimizers]))
    for stash in stashes:
        if not stash.params_have_scaled_gradients:
            stash.before_backward()
    try:
        with disable_casts():  # Backward's products must keep the dtypes that forward's had.
            yield loss.float() * scaler.loss_scale()
    except BaseException:  # A program may catch running out of memory, and go on with its earlier gradients.
        for stash in stashes:
            if not stash.params_have_scaled_gradients:
                stash.abandon_backward()
        raise
    for stash in stashes:
        stash.params_have_scaled_gradients = delay_unscale
    if delay_unscale:
        return
    scaler.clear_overflow_state()
    for stash in stashes:
        stash.after_backward(scaler)
    if not delay_overflow_check and scaler.update_scale():
        for stash in stashes:
            stash.skip_next_step(
                f"Gradient overflow: skipping a step, and loss scale {loss_id} is {scaler.loss_scale()}"
            )
