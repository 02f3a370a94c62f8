"""Keeps a model's weights 2:4 sparse through training."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchweld._core.checks import check_choice
from torchweld._core.sharding import gathered, is_sharded, sharded_like
from torchweld._engine.masking import Masks, attach_masks, zero_masked_
from torchweld.sparsity import _linear
from torchweld.sparsity._masks import PATTERNS, Select, chosen_weights, mask_2_4


def _is_2_4(kept: Tensor, pattern: str = "1d") -> bool:
    """Whether at most two of every four input channels are True, and for "2d" of every four outputs too."""
    axes = (1,) if pattern == "1d" else (0, 1)
    return all(bool((kept.unflatten(axis, (-1, 4)).sum(axis + 1) <= 2).all()) for axis in axes)


class Pruner:
    """Holds the 2:4 masks of one model. The model's modules and `state_dict` keys stay as they are.

    Args:
        model: It stays dense until `prune` is called.
        pattern: "1d" or "2d", as `mask_2_4` takes it.
        select: Given the name and the weight of each linear, convolution and attention layer, whether to prune it. By
            default those that sparse tensor cores take: outputs in eights, and inputs in sixteens.
        keep_pruned: Keep the removed values on the CPU, so that `restore` and a later `prune` can use them.

    Attributes:
        names: The weights that it prunes.
    """

    def __init__(
        self, model: nn.Module, pattern: str = "1d", *, select: Select | None = None, keep_pruned: bool = False
    ) -> None:
        check_choice("pattern", pattern, PATTERNS)
        self.names = tuple(chosen_weights(model, select, pattern))
        if not self.names:
            raise ValueError("the model has no weight to prune; `select` chooses which are")
        self._model, self._pattern, self._keeps_pruned = model, pattern, keep_pruned
        self._masks, self._pruned = Masks(), dict[str, Tensor]()

    def _weights(self) -> dict[str, Tensor]:
        return {name: self._model.get_parameter(name) for name in self.names}

    @property
    def masks(self) -> dict[str, Tensor]:
        """By name, True where a weight is kept. Empty while the model is dense."""
        return {name: self._masks.of(weight) for name, weight in self._weights().items() if weight in self._masks}

    def _impose(self, masks: dict[str, Tensor]) -> None:
        weights = self._weights()
        self._masks.replace({weights[name]: sharded_like(mask, weights[name]) for name, mask in masks.items()})
        pruned = [weights[name] for name in masks]
        zero_masked_(pruned, list(map(self._masks.of, pruned)))

    @torch.no_grad()
    def prune(self) -> None:
        """Chooses the masks from the weights' magnitudes, and zeroes the rest."""
        self._bring_back()
        masks = {}
        for name, weight in self._weights().items():
            whole = gathered(weight)
            masks[name] = mask_2_4(whole, self._pattern)
            if self._keeps_pruned:
                self._pruned[name] = whole[~masks[name]].cpu()
        self._impose(masks)

    @torch.no_grad()
    def restore(self) -> None:
        """Lets every weight train again. With `keep_pruned`, the removed values come back."""
        self._bring_back()
        self._masks.replace({})

    def _bring_back(self) -> None:
        masks, weights = self.masks, self._weights()
        for name, values in self._pruned.items():
            whole = gathered(weights[name])
            weights[name].copy_(
                sharded_like(whole.masked_scatter(~gathered(masks[name]), values.to(whole)), weights[name])
            )
        self._pruned = {}

    def attach(self, optimizer: Optimizer) -> None:
        """While there are masks, each step ignores the pruned weights' gradients and leaves those weights at zero.

        Our optimizers do that inside their pass. Others, and Adafactor and LARC, get a hook on each side of the step.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        attach_masks(optimizer, self._masks)

    def state_dict(self) -> dict[str, Any]:
        """The masks, and with `keep_pruned` the removed values. For a sharded model, every rank must call it."""
        return {"masks": {name: gathered(mask) for name, mask in self.masks.items()}, "pruned": dict(self._pruned)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the masks, and zeroes the weights under them."""
        masks, pruned = state_dict["masks"], state_dict["pruned"]
        shapes = {name: weight.shape for name, weight in self._weights().items()}
        for name in sorted({*shapes, *masks}) if masks else ():
            if name not in masks or masks[name].shape != shapes.get(name) or masks[name].dtype != torch.bool:
                raise ValueError(
                    f"the state's masks must be booleans that match the pruned weights, but {name} differs"
                )
            if not _is_2_4(masks[name], self._pattern):
                raise ValueError(f"the state's mask for {name} does not have this pruner's pattern {self._pattern!r}")
        for name, values in pruned.items():
            if name not in masks or values.shape != (int((~masks[name]).sum()),):
                raise ValueError(f"the state's removed values for {name} do not match its mask")
        self._impose(masks)
        self._pruned = {name: values.cpu() for name, values in pruned.items()}

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The pruned linear layers' weights as torch's semi-structured tensors, by name.

        They need sparse tensor cores, and sizes and a dtype that torch's format takes, which has no convolution.
        A warning names each weight that is left out, and why. If torch refuses every linear layer, that is an error.
        """
        if not self.masks:
            raise RuntimeError("call prune before export")
        exported, refused, others = dict[str, Tensor](), list[str](), list[str]()
        for name, weight in self._weights().items():
            if not isinstance(self._model.get_submodule(name.rpartition(".")[0]), nn.Linear):
                others.append(name)
                continue
            whole = gathered(weight).detach().contiguous()
            if not _is_2_4(whole != 0):  # Torch would drop the surplus without a word.
                raise RuntimeError(f"{name} is no longer 2:4 sparse: attach its optimizer, or call prune again")
            try:
                exported[name] = torch.sparse.to_sparse_semi_structured(whole)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                refused.append(f"{name} cannot be exported: {error}")
        if refused and not exported:
            raise ValueError("\n".join(refused))
        if others:
            refused.append(f"{', '.join(others)} cannot be exported: only linear layers can")
        if refused:
            warnings.warn(
                "\n".join(["export leaves out some weights, which stay dense tensors:", *refused]), stacklevel=3
            )
        return exported

    @torch.no_grad()
    def compress(self, *, tokens: int = 8192, only_if_faster: bool = False) -> dict[str, float]:
        """Puts the exported weights into the model, in place. It can then infer, and no longer train.

        Each shape of layer is timed, to choose among cuSPARSELt's algorithms. A warning names the layers that stay
        dense, and those that became slower.

        Args:
            tokens: The rows that a layer's input usually has: the batch times the length. Any other count works too.
            only_if_faster: Leave a layer dense if it would be slower at that count.

        Returns:
            For each compressed weight's name, the dense layer's time over the sparse one's.
        """
        if tokens < 1:
            raise ValueError(f"tokens must be at least 1, got {tokens}")
        if any(map(is_sharded, self._weights().values())):
            raise ValueError("compress needs whole weights: load the pruned state into a model that is not sharded")
        exported, masks = self.export(), self.masks
        layers: dict[str, Any] = {name: self._model.get_submodule(name.rpartition(".")[0]) for name in exported}
        unsuited = [name for name, layer in layers.items() if type(layer) is not nn.Linear or self._is_in_ours(name)]
        ways, gains = dict[Any, Any](), dict[str, float]()
        for name, layer in layers.items():
            if name not in unsuited:
                if (kind := _kind(layer)) not in ways:
                    ways[kind] = _linear.fastest_way(layer, exported[name], tokens)
                gains[name] = ways[kind][1] / ways[kind][0].seconds
        slower = [name for name, gain in gains.items() if gain < 1]
        gains = {name: gain for name, gain in gains.items() if gain >= 1 or not only_if_faster}
        self.names = tuple(name for name in self.names if name not in gains)
        self._masks.replace({weight: masks[name] for name, weight in self._weights().items()})
        self._pruned = {name: values for name, values in self._pruned.items() if name not in gains}
        for name in gains:
            _linear.install(layers[name], exported[name], ways[_kind(layers[name])][0])
        _linear.leave_fast_paths(self._model)
        _warn_of(unsuited, "stay dense, since their layers do not multiply as a plain torch.nn.Linear does")
        outcome = "stay dense, since they would be" if only_if_faster else "are compressed, but"
        _warn_of(slower, f"{outcome} slower at {tokens} tokens")
        return gains

    def _is_in_ours(self, name: str) -> bool:
        """Our layers hand their children's weights to kernels."""
        parts = name.split(".")[:-1]
        holders = (self._model.get_submodule(".".join(parts[:end])) for end in range(len(parts)))
        return any(base.__module__.startswith("torchweld.") for holder in holders for base in type(holder).__mro__)


def _kind(layer: nn.Linear) -> tuple[Any, ...]:
    return layer.weight.shape, layer.weight.dtype, layer.weight.device, layer.bias is None


def _warn_of(names: list[str], fate: str) -> None:
    if names:
        listed = ", ".join(names[:4]) + ", …" * (len(names) > 4)
        warnings.warn(f"{len(names)} weights {fate}: {listed}", stacklevel=4)
