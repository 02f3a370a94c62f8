"""What `accelerate` did to a model."""

import collections
import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class AccelerationReport:
    """What `accelerate` did to a model. Print it for a summary.

    Attributes:
        fused: For each converted module's name, the kind of block.
        skipped: For each module that looked like a known block but was left alone, the reason.
    """

    fused: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Fused", self.fused), ("Skipped", self.skipped)):
            lines.append(f"{title}: {len(entries)} modules")
            places = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)" for name in entries)
            for (place, note), count in collections.Counter(zip(places, entries.values(), strict=True)).items():
                lines.append(f"  {count:4} x {place}: {note}")
        return "\n".join(lines)
