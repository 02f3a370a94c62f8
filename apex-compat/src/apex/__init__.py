"""NVIDIA Apex's names, defaults and state layouts, on torchweld's kernels."""

import warnings

from apex._submodules import import_on_access

__getattr__ = import_on_access(__name__)


class DeprecatedFeatureWarning(FutureWarning):
    pass


def deprecated_warning(msg: str) -> None:
    warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)
