"""What `accelerate` did to a model."""

import collections
import dataclasses
import re

import torch
from torch.nn import Module

from torchweld._accelerate import fp8_selection, loss
from torchweld._accelerate.program import Program
from torchweld._accelerate.selection import LAYER, check_model, is_ours, kind_of
from torchweld._accelerate.unit import unit_of

_PLAIN_LEAVES = torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd


@dataclasses.dataclass(frozen=True)
class AccelerationReport:
    """What ran in each layer's last call, or before any call, what was converted. Print it for a summary.

    Attributes:
        fused: For each converted module's name, the kind of block.
        skipped: For each module that looked like a known block but was left alone, the reason.
        left: For each module in `fused` that is fused only in part, the operations that stayed torch's.
    """

    fused: dict[str, str]
    skipped: dict[str, str]
    _: dataclasses.KW_ONLY
    left: dict[str, str] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"left": {}} | state)  # Older pickles have no `left`.

    def __str__(self) -> str:
        lines = []
        sections = {"Fused": self.fused, "Skipped": self.skipped} | ({"Left to torch": self.left} if self.left else {})
        for title, entries in sections.items():
            lines.append(f"{title}: {len(entries)} modules")
            places = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)" for name in entries)
            for (place, note), count in collections.Counter(zip(places, entries.values(), strict=True)).items():
                lines.append(f"  {count:4} x {place}: {note}")
        return "\n".join(lines)


def acceleration_report(model: Module) -> AccelerationReport:
    """What `accelerate` fused in this model, and what it left to torch and why."""
    check_model(model)
    report = AccelerationReport({}, {})
    units = [unit for module in model.modules() if (unit := unit_of(module))]
    if units:
        _describe(report, model, "", any(unit.outcome is not None for unit in units), False)
    if any(unit.options.fp8 for unit in units):
        report.skipped.update(fp8_selection.unreached_layers(model))
    for name, reason in loss.status(model).items():
        if reason is None:
            report.fused[name] = loss.KIND
        else:
            report.skipped[name] = reason
    return report


def _joined(name: str, path: str) -> str:
    return f"{name}.{path}" if name and path else name or path


def _describe(report: AccelerationReport, module: Module, name: str, has_run: bool, in_layer: bool) -> None:
    unit = unit_of(module)
    if unit is None:
        if has_run and _is_unknown_leaf(module):
            report.skipped[name] = "no pattern covers it"
    elif isinstance(unit.outcome, Program):
        _describe_program(report, name, unit.outcome)
        for way, reason in unit.notes.items():
            entries = report.skipped if reason else report.fused
            entries[name] = ", ".join(filter(None, (entries.get(name), reason or way)))
        return
    elif has_run:
        report.skipped[name] = unit.outcome or "it has not been called"
        if unit.outcome is None and not any(getattr(unit_of(part), "outcome", None) for part in module.modules()):
            return
    elif (kind := kind_of(module) or LAYER) != LAYER or not in_layer:
        report.fused[name] = kind
    for path, child in module.named_children():
        _describe(report, child, _joined(name, path), has_run, in_layer or unit is not None)


def _is_unknown_leaf(module: Module) -> bool:
    if module._modules or not module._parameters or is_ours(module) or isinstance(module, _PLAIN_LEAVES):
        return False
    return isinstance(module, torch.nn.SyncBatchNorm) or not type(module).__module__.startswith("torch.")


def _describe_program(report: AccelerationReport, name: str, program: Program) -> None:
    if program.fused:
        report.fused.update({_joined(name, path): kind for path, kind in ({"": LAYER} | program.fused).items()})
    else:
        report.skipped[name] = "no pattern covers it"
    report.skipped.update({_joined(name, path): reason for path, reason in program.declined.items()})
    for path, names in program.left.items():
        if (whole := _joined(name, path)) in report.fused:
            report.left[whole] = names
        else:
            report.skipped[whole] = f"no pattern covers its {names}"
