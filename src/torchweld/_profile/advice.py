"""What in torchweld would replace an op, and which of `accelerate`'s options would shorten the step."""

import functools
import re
from collections.abc import Callable, Collection

import torch

from torchweld._core.cards import card_of
from torchweld._profile.attribution import Key, Tally, Totals
from torchweld._profile.marks import REPLAY
from torchweld._profile.prospects import Layer, Prospects

_OPTIMIZERS = {name: name for name in ("Adam", "AdamW", "SGD", "Adagrad", "Adafactor", "SparseAdam", "Muon")}
_OPTIMIZERS |= {"Lamb": "LAMB", "NvNovoGrad": "NovoGrad", "FusedAdam": "AdamW", "FusedLAMB": "LAMB", "FusedSGD": "SGD"}

# Patterns of op names, and the functions that replace them.
_OPS = {
    r"aten::native_layer_norm": "layer_norm",
    r"aten::_fused_rms_norm": "rms_norm",
    r"aten::(native|cudnn)_batch_norm": "batch_norm",
    r"aten::native_group_norm": "group_norm",
    r"aten::gelu": "bias_activation",
    r"aten::native_dropout": "dropout_add",
    r"aten::(_log_softmax|nll_loss(2d)?_(forward|backward))": "cross_entropy",
    r"aten::_softmax": "masked_softmax",
    r"aten::_embedding_bag": "embedding_bag",
    r"aten::embedding(_dense_backward)?$": "embedding",
    r"(?i)(?!torchweld::).*rnnt_?loss": "rnnt_loss",
}
# The functions for what a module writes out in small ops, by the kind of block that `accelerate` finds there.
_BLOCKS = {"RMSNorm": "rms_norm", "LayerNorm": "layer_norm", "rotary": "rotary"}
# What a converted layer still leaves to torch's libraries, and the copies that it may or may not save.
_KEPT = re.compile(r"aten::((add|b|badd)?b?mm$|.*(convolution|attention|embedding)|copy_|clone|contiguous|fill_|zero)")
_LEAVES_OF_PRODUCTS = re.compile(r"Linear|Conv(Transpose)?\d|Embedding$")
# The shares from which an option is named: of the wall time, of the positions, and of the GPU's time.
_HOST_BOUND, _PADDED, _WIDE = 0.2, 0.25, 0.3


def _stem(op: str) -> str:
    return re.sub(r"^aten::_?(native_|cudnn_)?|(_backward.*|_)$", "", op)


def _is_replaced(key: Key, layer: Layer) -> bool:
    path, op, program = layer.within(key.place.path), key.op, layer.program
    if not program.fused or not op.startswith("aten::"):
        return False
    if "convolution" in op:
        return "depthwise" in program.fused.get(path, "")
    if _KEPT.match(op) or _LEAVES_OF_PRODUCTS.search(key.place.kind):
        return False
    # Backward's ops have other names, so where some work is left to torch, only its known ops count as replaced.
    left = program.left.get(path, "").split(", ")
    return path not in program.left or (path in program.fused and key.phase == "forward" and _stem(op) not in left)


class Adviser:
    """
    Args:
        unrecorded_ns: The wall time of a step before the recording, if one was timed.
    """

    def __init__(self, totals: Totals, prospects: Prospects, steps: int, unrecorded_ns: float | None) -> None:
        self._totals, self._prospects = totals, prospects
        self._is_host_bound = _wait(totals.tallies.values()) > _HOST_BOUND * totals.span
        if unrecorded_ns and steps:  # The recording may itself be what holds the host back.
            self._is_host_bound &= totals.busy / steps < (1 - _HOST_BOUND) * unrecorded_ns
        try:
            self._padding = prospects.padding()
        except RuntimeError:  # The program left the card in a state of error.
            self._padding = 0.0
        self._layers = prospects.layers(self._is_host_bound or self._padding >= _PADDED)
        self._layer_of = functools.cache(lambda path: next((one for one in self._layers if one.holds(path)), None))

    def replacement(self, key: Key, neighbours: Collection[str]) -> str:
        """`neighbours` are the ops of the same module. Empty if torchweld has nothing better."""
        place = key.place
        if key.phase == "optimizer":
            return f"optim.{_OPTIMIZERS[place.kind]}" if place.kind in _OPTIMIZERS and not place.ours else ""
        if key.phase == "other" and "aten::_foreach_norm" in neighbours and key.op.startswith("aten::_foreach_"):
            return "optim.clip_grad_norm_"
        name = next((name for pattern, name in _OPS.items() if re.match(pattern, key.op)), "")
        if place.ours and name != "rnnt_loss":
            return ""
        if name == "cross_entropy" and self._prospects.would_fuse_loss(place.path):
            return "accelerate(model, fuse_loss=True)"
        layer = self._layer_of(place.path)
        if layer is None or layer.has is not None or not _is_replaced(key, layer):
            return name and f"functional.{name}"
        kinds = layer.program.fused.get(layer.within(place.path), "")
        name = name or next((name for kind, name in _BLOCKS.items() if kinds.startswith(kind)), "")
        return "accelerate(model)" + (name and f", or functional.{name}")

    def options(self) -> list[str]:
        """A sentence for each thing that holds back the step as a whole."""
        return [line for line in (self._for_the_host(), self._for_padding(), self._for_products()) if line]

    def _in(self, layers: list[Layer], counts: Callable[[Key], bool] = lambda _: True) -> list[Tally]:
        tallies = self._totals.tallies.items()
        return [tally for key, tally in tallies if counts(key) and any(one.holds(key.place.path) for one in layers)]

    def _for_the_host(self) -> str | None:
        if not self._is_host_bound:
            return None
        share = _wait(self._in([layer for layer in self._layers if layer.would_replay()])) / self._totals.span
        if share > _HOST_BOUND / 2:
            return (
                f"The GPU waited for the layers' launches for {share:.0%} of the time. "
                "torchweld.accelerate(model, graphs=True) would replay them from CUDA graphs."
            )
        if any(key.op == REPLAY for key in self._totals.tallies):
            return None
        return "The GPU often waited. If launches hold it back, and not data, use torchweld.CapturedStep."

    def _for_padding(self) -> str | None:
        if self._padding < _PADDED or not any(layer.would_pack() for layer in self._layers):
            return None
        return (
            f"Padding took {self._padding:.0%} of the batches. "
            "torchweld.accelerate(model, pack=True) would run the layers on the real tokens only."
        )

    def _for_products(self) -> str | None:
        tallies, device = self._totals.tallies, self._totals.device

        def is_product(key: Key) -> bool:
            has_flops = any(flops for *_, flops in tallies[key].known)
            return has_flops and not re.search("attention|convolution|bmm|scaled_mm", key.op)

        least = _WIDE * _time(tallies.values())
        if device is None or self._is_host_bound or _time([tallies[key] for key in tallies if is_product(key)]) < least:
            return None
        if not card_of(torch.device("cuda", device)).has_fp8:
            return None
        layers = [layer for layer in self._prospects.layers(True, fp8=True) if not (layer.has and layer.has.fp8)]
        layers = [layer for layer in layers if any("FP8" in kinds for kinds in layer.program.fused.values())]
        if (taken := _time(self._in(layers, is_product))) < least:
            return None
        return (
            f"The products of wide layers took {taken / _time(tallies.values()):.0%} of the time. "
            "torchweld.accelerate(model, fp8=True) would run them in FP8, which rounds more coarsely."
        )


def _wait(tallies: Collection[Tally]) -> int:
    return sum(tally.wait for tally in tallies)


def _time(tallies: Collection[Tally]) -> int:
    return sum(tally.time for tally in tallies)
