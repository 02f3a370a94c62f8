"""The settings of DeepSpeed's transformer layer."""

import json
import os
from pathlib import Path
from typing import Any, Self

_DEFAULTS: dict[str, Any] = {
    "batch_size": -1, "hidden_size": -1, "intermediate_size": -1, "heads": -1, "attn_dropout_ratio": -1,
    "hidden_dropout_ratio": -1, "num_hidden_layers": -1, "initializer_range": -1, "layer_norm_eps": 1e-12,
    "local_rank": -1, "seed": -1, "fp16": False, "pre_layer_norm": True, "normalize_invertible": False,
    "gelu_checkpoint": False, "adjust_init_range": True, "attn_dropout_checkpoint": False, "stochastic_mode": False,
    "return_tuple": False, "training": True, "max_seq_length": -1,
}  # fmt: skip
_NEW_ORDER = tuple(_DEFAULTS)[:-1]
_OLD_ORDER = ("batch_size", "max_seq_length", "hidden_size", *(name for name in _NEW_ORDER[3:-2] if "eps" not in name))


def _is_old_order(values: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """The two orders share only their first place, so this looks for what tells them apart."""
    if "hidden_size" in named or "intermediate_size" in named:
        return "hidden_size" in named
    if named.keys() & {"max_seq_length", "layer_norm_eps", "return_tuple", "training"} or len(values) > len(_OLD_ORDER):
        return False
    if len(values) > 8:  # The old rank, or the new epsilon.
        return isinstance(values[8], int)
    if len(values) < 3 or values[2] <= 0:
        return False
    raise TypeError(
        f"{values[1]} and {values[2]} could be max_seq_length and hidden_size, or hidden_size and intermediate_size: "
        "pass them by name"
    )


class DeepSpeedTransformerConfig:
    """The settings of `DeepSpeedTransformerLayer`, under DeepSpeed's names.

    It takes the arguments of either generation: by name, or by position where the values tell which it is.
    `batch_size`, `max_seq_length` and `seed` limit nothing, and `attn_dropout_checkpoint` and `stochastic_mode` are
    always met. `intermediate_size` is four times `hidden_size` unless it is positive.
    """

    def __init__(self, *values: Any, **named: Any) -> None:
        order = _OLD_ORDER if _is_old_order(values, named) else _NEW_ORDER
        if len(values) > len(order):
            raise TypeError(f"there are {len(order)} settings by position, got {len(values)}")
        placed = dict(zip(order, values, strict=False))
        if unknown := named.keys() - (_DEFAULTS.keys() - placed.keys()):
            raise TypeError(f"{min(unknown)!r} is not a setting, or is given twice")
        vars(self).update({**_DEFAULTS, **placed, **named})
        self.layer_id = -1
        self.intermediate_size: int = self.intermediate_size if self.intermediate_size > 0 else 4 * self.hidden_size

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is not a setting")

    @classmethod
    def from_dict(cls, json_object: dict[str, Any]) -> Self:
        """The settings in a dict. Keys that are not settings become attributes too."""
        config = cls(**{name: value for name, value in json_object.items() if name in _DEFAULTS})
        vars(config).update({name: value for name, value in json_object.items() if name not in _DEFAULTS})
        return config

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        """The settings in a JSON file, of UTF-8 or UTF-16."""
        settings = json.loads(Path(json_file).read_bytes())
        for name, value in settings.items():
            if name in _DEFAULTS and isinstance(value, str):  # "false" would count as true.
                raise ValueError(f"{json_file}: {name} must be a number, true or false, with no quotes, got {value!r}")
        return cls.from_dict(settings)
