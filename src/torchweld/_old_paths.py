"""Lets pickles of earlier releases load. They name each class by the private module that held it then.

Unpickling imports that module, and so `torchweld` first, which installs the finder below.
"""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Below `torchweld`. "module" stands for every name in a module, and "module:name" for one object, of any kind.
# The old module may still exist, as long as it does not give the old name to something else.
MOVED = {
    "_ops.block_layers.conv": "nn",
    "_ops.block_layers.edge_bias": "nn",
    "_ops.block_layers.linear": "nn",
    "_ops.block_matmul.layout": "blocksparse",
    "_ops.conv.bottleneck": "nn",
    "_ops.embedding.tables": "nn",
    "_ops.split_loss.api": "distributed",
    "optim._engine.masking:Masks": "_engine.masking:Masks",
    "_accelerate.api:acceleration_report": "_accelerate.report:acceleration_report",
    "_accelerate.swap:_blank": "_accelerate.released:blank",
    "_accelerate.loss:LossFusion": "_accelerate.released:LossFusion",
    **{
        f"_accelerate.{module}:{name}": "_accelerate.released:Fusion"
        for module, names in {
            "attention": "AttentionFusion ProjectionFusion", "blocks": "BlockFusion", "norms": "NormFusion",
            "channel_norms": "ChannelNormFusion", "norm_blocks": "NormBlockFusion _Chain", "pooling": "MaxPoolFusion",
            "steps": "Activate AddResidual Arithmetic Call Gate Input",
            "torch_layers": "AttentionFusion EncoderLayerFusion",
        }.items()
        for name in names.split()
    },
    **{
        f"_ops.{op}.api": "nn functional"
        for op in (
            "attention", "block_attention", "block_matmul", "block_rows", "channel_norm", "concrete", "conv", "dense",
            "embedding", "focal", "gated", "index_mul", "interaction", "joint", "joint_loss", "linear_loss", "loss",
            "lstm", "norm", "pointwise", "rotary", "segment_norm", "small_float", "softmax", "sync_norm", "top_k",
            "transducer",
        )
    },
}  # fmt: skip
_OLD_MODULES = {f"torchweld.{old.partition(':')[0]}" for old in MOVED}
_OLD_PACKAGES = {module.rsplit(".", depth)[0] for module in _OLD_MODULES for depth in range(1, module.count("."))}


def _moved(module: str, name: str) -> Any:
    old = module.removeprefix("torchweld.")
    if new := MOVED.get(f"{old}:{name}"):
        return pkgutil.resolve_name(f"torchweld.{new}")
    for new in MOVED.get(old, "").split() if not name.startswith("__") else ():
        if hasattr(home := pkgutil.resolve_name(f"torchweld.{new}:"), name):
            return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _OldPaths:
    """Makes an empty module for an old path that is gone. Any old module looks up in `MOVED` what it lacks."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES and name not in _OLD_PACKAGES:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self, is_package=name in _OLD_PACKAGES)  # type: ignore[arg-type]
        if name in _OLD_MODULES:
            spec.loader.create_module = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = lambda name: _moved(spec.name, name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code to run."""


sys.meta_path.insert(0, _OldPaths())
