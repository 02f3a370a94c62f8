"""The usual split of a model between Muon and AdamW."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# Tables and gains come in many classes, and some are bare parameters. Only their names tell them from linear maps.
_NOT_A_MAP_CLASS = re.compile("Embed|Norm|BlockSparse")
_NOT_A_MAP_NAME = re.compile("bias|embed|token|(^|_)pos")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Those that a model of transformers or timm names, or else the last layer with a matrix."""
    getters = (
        getattr(part, name, None) for part in model.modules() for name in ("get_output_embeddings", "get_classifier")
    )
    named = [layer for get in getters if callable(get) and isinstance(layer := get(), nn.Module)]
    layers = [part for part in model.modules() if any(param.dim() > 1 for param in part.parameters(recurse=False))]
    return [layer for layer in named if any(True for _ in layer.parameters())] or layers[-1:]


def _is_map(module: nn.Module, name: str, param: Tensor) -> bool:
    if param.is_complex() or param.dim() < 2 or len(param) == 1 or param.numel() == len(param):
        return False
    return not _NOT_A_MAP_NAME.search(name) and not any(
        _NOT_A_MAP_CLASS.search(kind.__name__) for kind in type(module).__mro__
    )


def muon_param_groups(
    model: nn.Module, *, exclude: Iterable[nn.Module | Tensor] = (), **adamw_options: Any
) -> list[dict[str, Any]]:
    """Parameter groups for `Muon`: the hidden layers' weights, and then all the rest with `use_muon=False`.

    Embeddings, the output layer, norms and biases take AdamW. The output layer is the one that the model's
    `get_output_embeddings` or `get_classifier` returns, or else its last layer with a matrix.

    Args:
        exclude: Further modules or parameters that take AdamW, such as a second output layer.
        adamw_options: The options of the AdamW group, such as `lr`, `betas` and `weight_decay`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, got {type(model).__name__}")
    owned = [(module, *entry) for module in model.modules() for entry in module.named_parameters(recurse=False)]
    for_adamw: set[Tensor] = {param for module, name, param in owned if not _is_map(module, name, param)}
    for part in (*_output_layers(model), *exclude):
        if not isinstance(part, nn.Module | Tensor):
            raise TypeError(f"exclude must hold modules or parameters, got {part!r}")
        for_adamw.update(part.parameters() if isinstance(part, nn.Module) else [part])
    convolutions = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]
    filters = {param for module in convolutions for param in module.parameters() if param.dim() == 3}
    hidden = [param for param in model.parameters() if param not in for_adamw]
    groups: list[dict[str, Any]] = [
        {"params": [param for param in hidden if param not in filters]},
        {"params": [param for param in hidden if param in filters], "stacked": False},
        {"params": [param for param in model.parameters() if param in for_adamw], **adamw_options, "use_muon": False},
    ]
    return [group for group in groups if group["params"]]
