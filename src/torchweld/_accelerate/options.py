"""The arguments of `accelerate` that change how a layer runs."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    """Saved models name this class, and an older pickle gets the default of a field that it lacks."""

    pack: bool = False
    graphs: bool = False
    fp8: bool = False
    # With `fp8`, these two describe the module: it is in no repeated layer; FSDP gathers its weights.
    may_end_model: bool = False
    is_sharded: bool = False

    def __or__(self, other: "Options") -> "Options":
        return Options(**{name: on or getattr(other, name) for name, on in dataclasses.asdict(self).items()})
