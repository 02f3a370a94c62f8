"""Compiles the adapters' update rules for an H100 that need not be present, and prints their names."""

import offline_compiler
import torch

from apex import _rules, _updates
from apex._lists import Lists

built = set()
offline_compiler.compile_instead_of_launching(90, lambda _, constants, compiled: built.add(constants.get("RULE")))
one, full, half = torch.ones(1), [torch.ones(8)], [torch.ones(8, dtype=torch.bfloat16)]
lists = dict.fromkeys(("target", "exp_avg", "exp_avg_sq", "momentum_buffer", "sum", "weight"), full)
lists |= {"grad": half, "copy": half}
group = _updates.group_of(0.1, 0.9, 0.9, 0.1, 1, True, one)
group |= {"momentum": 0.9, "dampening": 0, "nesterov": True, "norm_type": 2}
for rule in (_rules.scale, _rules.axpby, _rules.squares_and_scale):
    Lists(lists, dict.fromkeys(("gain", "a", "b", "checks_x", "checks_y"), 1.0)).measure(rule, ["copy"])
Lists(lists, {"gain": 1.0}).update(_rules.copy)
_updates.adam(lists, group, True, skip=one.int())
for rule in (_rules.reversible_adam, _rules.undo_adam):
    _updates.early_adam(lists, group, 0, 1.0, rule, one.bool())
_updates.adam_by_tensor(lists, group, 0, 1.0)
_updates.sgd(lists, group, True, False)
_updates.adagrad(lists, group, True)
_updates.novograd(lists, group, True, one.clone())
_updates.lamb(lists, group, True, False, 1.0)
_updates.lamb_direction(lists, group, False)
_updates.lamb_descent(lists, (one, one), 0.1, 0.1, False, None)
print(*(rule.__name__ for rule in built if rule is not None))
