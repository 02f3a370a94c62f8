"""Warns when another library's converter is about to drop what one of our batch norms does besides normalizing."""

import sys
import warnings
from typing import Any, NoReturn


class ConversionWarning:
    """Stands in for a missing `qconfig`. Torch's and timm's converters ask each batch norm for it as they replace it.

    That question is the only sign of a conversion that reaches the old module.
    """

    def __get__(self, norm: Any, owner: type | None = None) -> NoReturn:
        if norm is not None and sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            dropped = [f"activation={norm.activation!r}"] * (norm.activation != "identity")
            dropped += ["channel_last=True"] * bool(getattr(norm, "channel_last", False))
            if dropped:
                warnings.warn(
                    f"this converter drops {' and '.join(dropped)} of {type(norm).__name__}, which changes the model. "
                    "Convert with torchweld.nn.SyncBatchNorm.convert_sync_batchnorm instead",
                    stacklevel=2,
                )
        raise AttributeError("qconfig")
