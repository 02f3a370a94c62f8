"""The accuracy contract: against float64, our error is at most twice plain torch's, plus one rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.case import Case, Inputs, as_tuple, leaves, map_tensors

SEED = 271828


def evaluate(
    function: Callable[..., Any], inputs: Inputs, upstream: Sequence[Tensor] | None = None
) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
    """The outputs and gradients by name, and the upstream gradients: random ones unless given."""
    torch.manual_seed(SEED)
    outputs = as_tuple(function(**inputs))
    if upstream is None:
        generator = torch.Generator(outputs[0].device).manual_seed(SEED + 1)
        upstream = [out.new_empty(out.shape).normal_(generator=generator) for out in outputs]
    results = {f"output {index}": out.detach() for index, out in enumerate(outputs)}
    if wanted := leaves(inputs):
        pairs = [(out, grad.to(out.dtype)) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
        grads = torch.autograd.grad([out for out, _ in pairs], list(wanted.values()), [grad for _, grad in pairs])
        results.update({f"gradient of {name}": grad for name, grad in zip(wanted, grads, strict=True)})
    return results, upstream


def check_error(name: str, ours: Tensor, plain: Tensor, exact: Tensor) -> None:
    if ours.shape != exact.shape:
        raise AssertionError(f"{name} has shape {tuple(ours.shape)}, not {tuple(exact.shape)}")
    if exact.numel() == 0:
        return
    if not torch.equal(ours.isfinite(), exact.to(ours.dtype).isfinite()):
        raise AssertionError(f"{name} is not finite where the float64 result is, or the reverse")
    finite = ours.isfinite()
    error, allowed = (torch.where(finite, values.double() - exact, 0).nan_to_num(0, 0, 0) for values in (ours, plain))
    dtype = torch.finfo(ours.dtype)
    rounding = dtype.eps * torch.where(finite, exact, 0).abs().clamp(min=dtype.smallest_normal)
    for order in (2, torch.inf):
        got, theirs, one = (torch.linalg.vector_norm(values, order).item() for values in (error, allowed, rounding))
        if not got <= 2 * theirs + one:
            raise AssertionError(f"{name} has L{order} error {got:.3g}; torch's is {theirs:.3g}, a rounding {one:.3g}")


def check_case(
    case: Case, inputs: Inputs, ours: Callable[..., Any] | None = None, upstream: Sequence[Tensor] | None = None
) -> dict[str, Tensor]:
    """Raises AssertionError unless every output and gradient keeps the contract. Returns ours."""
    results, upstream = evaluate(ours or case.ours, inputs, upstream)
    plain, _ = evaluate(case.oracle, inputs, upstream)
    wide = map_tensors(lambda value: value.double() if value.is_floating_point() else value, inputs)
    exact, _ = evaluate(case.oracle, wide, upstream)
    for name, result in results.items():
        if result.dtype != plain[name].dtype:
            raise AssertionError(f"{name} of {case.name} is {result.dtype}, not {plain[name].dtype}")
        check_error(f"{name} of {case.name}", result, plain[name], exact[name])
    return results


def check_model_gradients(ours: Any, plain: Any, exact: Any) -> None:
    """Against an fp32 model's, our gradients may be twice as far off as the plain model's."""
    errors = [
        torch.stack(
            [torch.dist(a.grad.float(), b.grad) for a, b in zip(model.parameters(), exact.parameters(), strict=True)]
        ).norm()
        for model in (ours, plain)
    ]
    if not errors[0] <= 2 * errors[1]:
        raise AssertionError(f"the gradients' error is {errors[0]:.3g}; the plain model's is {errors[1]:.3g}")
