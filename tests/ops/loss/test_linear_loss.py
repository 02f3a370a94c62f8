"""What is particular to linear cross entropy."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, HALF, maker, randn, run_python, saved_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case, check_error
from torchweld._bench.cases import CASES
from torchweld._ops.loss.linear_cross_entropy import reference

CLASSES = 301
FEW_ROWS = (1, 4)
few_rows_too = pytest.mark.parametrize("rows", [(3, 7), FEW_ROWS])


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(reference, "LOGIT_BYTES", 16 * CLASSES * 2)


def problem(dtype=torch.float32, rows=(3, 7)):
    target = torch.randint(CLASSES, rows, device=DEVICE)
    target[:, ::2] = -100
    tensors = randn(*rows, 8, dtype=dtype), 0.5 * randn(CLASSES, 8, dtype=dtype), randn(CLASSES, dtype=dtype)
    return [tensor.requires_grad_() for tensor in tensors], target


def ours(input, matrix, bias, target, **options):
    return functional.linear_cross_entropy(input, matrix, target, linear_bias=bias, **options)


def unfused(input, matrix, bias, target, max_targets=None, **options):
    return functional.cross_entropy(F.linear(input, matrix, bias).movedim(-1, 1), target, **options)


def results(function, tensors, target, **options):
    loss = function(*tensors, target, **options)
    upstream = torch.linspace(0.3, 2, loss.numel(), device=DEVICE).view_as(loss)
    return [loss, *torch.autograd.grad(loss, [tensor for tensor in tensors if tensor.requires_grad], upstream)]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("options", [{"max_targets": 9}, {"label_smoothing": 0.2, "softcap": 3.0, "z_loss": 0.01}])
@pytest.mark.combinations
def test_every_option_equals_the_unfused_loss(reduction, options, backend, poison):
    tensors, target = problem()
    options = {**options, "reduction": reduction, "weight": torch.rand(CLASSES, device=DEVICE)}
    torch.testing.assert_close(*(results(function, tensors, target, **options) for function in (ours, unfused)))


@pytest.mark.parametrize("trained", [0, 1, 2])
@few_rows_too
def test_any_one_tensor_may_need_a_gradient(trained, rows, backend, poison):
    tensors, target = problem(rows=rows)
    tensors = [tensor.detach().requires_grad_(index == trained) for index, tensor in enumerate(tensors)]
    torch.testing.assert_close(results(ours, tensors, target), results(unfused, tensors, target))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_with_few_rows_nothing_of_the_weights_size_waits_for_backward(dtype, poison):
    tensors, target = problem(dtype, FEW_ROWS)
    options = {"label_smoothing": 0.2, "softcap": 3.0, "out_dtype": torch.float32}
    with saved_tensors() as saved:
        loss = ours(*tensors, target, **options)
    assert max(tensor.numel() for tensor in saved) < tensors[1].numel()
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    plain, exact = (results(unfused, each, target, **options)[1:] for each in (tensors, wide))
    for keep in (True, False):
        grads = torch.autograd.grad(loss, tensors, torch.full_like(loss, 0.3), retain_graph=keep)
        for name, *three in zip(("input", "weight", "bias"), grads, plain, exact, strict=True):
            check_error(name, *three)


@few_rows_too
def test_every_label_ignored(rows, backend, poison):
    tensors, target = problem(rows=rows)
    loss, *grads = results(ours, tensors, torch.full_like(target, -100))
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.kernels
@pytest.mark.parametrize(("rows", "classes"), [(120, CLASSES), (3, 17000)])
@pytest.mark.sampled(one_in=2)
def test_16_bit_weight_gradients_are_summed_in_fp32_over_many_chunks(rows, classes, poison):
    case = CASES["linear_cross_entropy-unreduced"]
    check_case(case, case.inputs(maker(HALF), rows, 8, classes))


@pytest.mark.kernels
@few_rows_too
def test_fp16_keeps_small_gradients_until_the_loss_scale_arrives(rows):
    (input, matrix, bias), target = problem(torch.float16, rows)
    input = (input.detach() * 1e-4).requires_grad_()
    wide = matrix.detach().double().requires_grad_()
    (ours(input, matrix, bias, target, out_dtype=torch.float32) * 2.0**14).backward()
    (unfused(input.double(), wide, bias.double(), target) * 2.0**14).backward()
    assert ((matrix.grad - wide.grad).norm(dim=1) / wide.grad.norm(dim=1)).median() < 4e-3


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_reference_never_holds_all_the_logits(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    tensors, target = problem()
    with LargestTensor() as largest:
        results(ours, tensors, target.abs())
    assert largest.elements == tensors[1].numel() < target.numel() * CLASSES


def test_a_bound_that_is_too_low_is_reported():
    if DEVICE.type == "cpu":
        tensors, target = problem()
        with pytest.raises(ValueError, match="max_targets must be at least the 9"):
            ours(*tensors, target, max_targets=8)
        return
    tensors = "torch.ones(9, 8).cuda(), torch.ones(8, 8).cuda(), torch.ones(9).long().cuda()"
    script = f"import torch, torchweld; torchweld.functional.linear_cross_entropy({tensors}, max_targets=8).item()"
    assert "more targets count" in run_python("-c", script).stderr


def test_module(backend):
    module, (tensors, target) = nn.LinearCrossEntropyLoss(8, CLASSES, bias=True, device=DEVICE), problem()
    torch.testing.assert_close(module(tensors[0], target), F.cross_entropy(module.linear(tensors[0]).mT, target))


@pytest.mark.kernels
def test_every_option_on_rows_wide_enough_for_the_one_kernel_form(poison):
    case = CASES["linear_cross_entropy-unreduced"]
    check_case(case, case.inputs(maker(HALF), 3, 16, 33003))
