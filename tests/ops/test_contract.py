"""What every op promises, tested once over all the case records.

The quick run checks every case's results, and tries each of the other clauses on a sample of the cases.
"""

import inspect
import itertools
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import DEVICE, HALF, OperatorCalls, assert_same, maker
from torch.utils.checkpoint import checkpoint

from torchweld import functional
from torchweld._bench.accuracy import SEED, check_case, evaluate
from torchweld._bench.cases import CASES
from torchweld._core.case import as_tuple, leaves, map_tensors

WITH_GRADIENT = {name: case for name, case in CASES.items() if case.gradient}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_case_with_a_gradient = pytest.mark.parametrize("case", WITH_GRADIENT.values(), ids=WITH_GRADIENT)
LARGE_BATCH = 41 if DEVICE.type == "cuda" else 11  # The interpreter takes one program at a time.


def small_inputs(case, dtype=torch.float32, batch=None):
    first, *rest = case.shapes[0]
    return case.inputs(maker(dtype), first if batch is None else batch, *rest)


def spaced(tensor):
    """Every other element of a larger buffer."""
    buffer = tensor.new_zeros(*tensor.shape, 2)
    return buffer[..., 1].copy_(tensor)


def padded(tensor):
    """Rows with gaps between them, starting off a 16-byte boundary."""
    if tensor.dim() == 0:
        return tensor
    buffer = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)
    return buffer[..., 1:-2].copy_(tensor)


def transposed(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def test_every_public_function_has_a_case(monkeypatch):
    """A function that a case reaches only through another public one does not count."""
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    functions = [inspect.unwrap(getattr(functional, name)) for name in functional.__all__]
    names = {function.__code__: function.__name__ for function in functions if inspect.isfunction(function)}

    def first_called(case):
        inputs, called = small_inputs(case), []
        sys.setprofile(lambda frame, *_: called.append(names.get(frame.f_code)))
        try:
            case.ours(**inputs)
        finally:
            sys.setprofile(None)
        return next(filter(None, called), None)

    assert set(names.values()) - set(map(first_called, CASES.values())) == set()


@every_case
@pytest.mark.kernels
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float32, marks=pytest.mark.sampled(one_in=3)),
        torch.float16,
        pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_kernels_are_as_accurate_as_torch(case, dtype, poison):
    for shape in case.shapes:
        check_case(case, case.inputs(maker(dtype), *shape))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reference_is_as_accurate_as_torch(case, dtype, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    if dtype == torch.bfloat16 and case.name.startswith("conv3d"):  # With oneDNN, torch's own gradient may be NaN.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for shape in case.shapes[:3]:
        check_case(case, case.inputs(maker(dtype), *shape))


@every_case
def test_float64_equals_the_formula_and_passes_gradcheck(case):
    inputs = map_tensors(lambda value: value.double() if value.is_floating_point() else value, small_inputs(case))
    results, upstream = evaluate(case.ours, inputs)
    torch.testing.assert_close(results, evaluate(case.oracle, inputs, upstream)[0], rtol=1e-9, atol=1e-11)

    def seeded(*values):
        torch.manual_seed(0)
        return case.ours(**inputs | dict(zip(leaves(inputs), values, strict=True)))

    if case.gradient == "exact":
        assert torch.autograd.gradcheck(seeded, tuple(leaves(inputs).values()), fast_mode=True, nondet_tol=1e-12)


@every_case
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0.0), (1.0, 300.0), (40.0, 0.0)])
@pytest.mark.sampled(one_in=5)
def test_ill_conditioned_data(case, scale, offset, poison):
    inputs = small_inputs(case, HALF)
    name, first = next(iter(inputs.items()))
    check_case(case, inputs | map_tensors(lambda value: value * scale + offset, {name: first}))


@every_case
@pytest.mark.parametrize("layout", [spaced, padded, transposed])
@pytest.mark.sampled(one_in=4)
def test_any_strides_and_offset(case, layout, poison):
    inputs = case.inputs(maker(HALF), *case.shapes[min(1, len(case.shapes) - 1)])
    _, upstream = evaluate(case.oracle, inputs)
    check_case(case, map_tensors(layout, inputs), upstream=[layout(grad) for grad in upstream])


@every_case
@settings(max_examples=3 if DEVICE.type == "cuda" else 2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(batch=st.integers(1, LARGE_BATCH), layout=st.sampled_from([torch.clone, spaced, padded]))
@pytest.mark.sampled(one_in=5)
def test_any_batch_size(case, poison, batch, layout):
    torch.manual_seed(batch)
    check_case(case, map_tensors(layout, small_inputs(case, HALF, batch)))


@every_case_with_a_gradient
@pytest.mark.sampled(one_in=4)
def test_upstream_gradient_of_stride_zero(case, poison):
    inputs = small_inputs(case, HALF)
    expanded = [out.new_ones(()).expand(out.shape) for out in as_tuple(case.ours(**inputs))]
    # Not against float64: under a constant gradient a bare norm's is exactly zero, and every error is noise.
    expected, _ = evaluate(case.ours, inputs, [grad.contiguous() for grad in expanded])
    torch.testing.assert_close(evaluate(case.ours, inputs, expanded)[0], expected)


@every_case
def test_empty_batch(case, backend, poison):
    inputs = small_inputs(case, batch=0)
    results, upstream = evaluate(case.ours, inputs)
    assert_same(results, evaluate(case.oracle, inputs, upstream)[0])


@every_case_with_a_gradient
@pytest.mark.sampled(one_in=4)
def test_inputs_and_upstream_gradients_stay_intact_through_repeated_backward(case):
    inputs = small_inputs(case, HALF)
    outputs = as_tuple(case.ours(**inputs))
    upstream = [torch.randn_like(out) for out in outputs]
    watched = [*(value for value in inputs.values() if isinstance(value, torch.Tensor)), *upstream, *outputs]
    before = [tensor.detach().clone() for tensor in watched]
    first, second = (
        torch.autograd.grad(outputs, list(leaves(inputs).values()), upstream, retain_graph=True) for _ in "12"
    )
    assert_same(watched, before)
    torch.testing.assert_close(first, second)


@every_case_with_a_gradient
@pytest.mark.sampled(one_in=4)
def test_any_mix_of_requires_grad(case, poison):
    inputs = small_inputs(case)
    expected, upstream = evaluate(case.ours, inputs)
    names = list(leaves(inputs))
    for wanted in [[], *itertools.islice(([name] for name in names), 0, None, 1 + len(names) // 6), names[1:]]:
        mixed = inputs | {name: inputs[name].detach().requires_grad_(name in wanted) for name in names}
        results, _ = evaluate(case.ours, mixed, upstream)
        torch.testing.assert_close(results, {name: expected[name] for name in results})


@every_case_with_a_gradient
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.sampled(one_in=6)
def test_without_autograd(case, mode):
    inputs = small_inputs(case)
    torch.manual_seed(SEED)
    expected = as_tuple(case.ours(**inputs))[0].detach()
    torch.manual_seed(SEED)
    with mode():
        out = as_tuple(case.ours(**inputs))[0]
    assert not out.requires_grad
    torch.testing.assert_close(out, expected)


@every_case_with_a_gradient
@pytest.mark.kernels
def test_double_backward_is_right_or_raises(case):
    inputs = small_inputs(case)
    wanted = list(leaves(inputs).values())

    def penalty_gradients(function):
        loss = sum(out.sin().sum() for out in as_tuple(function(**inputs)))
        grads = torch.autograd.grad(loss, wanted, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), wanted)

    if case.double_backward:
        torch.testing.assert_close(penalty_gradients(case.ours), penalty_gradients(case.oracle), rtol=1e-4, atol=1e-4)
    else:
        with pytest.raises(RuntimeError, match="no double backward"):
            penalty_gradients(case.ours)


@every_case_with_a_gradient
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.sampled(one_in=4)
def test_activation_checkpointing(case, reentrant):
    inputs = small_inputs(case)
    expected, upstream = evaluate(case.ours, inputs)
    wanted = leaves(inputs)

    def run(*values):
        return case.ours(**inputs | dict(zip(wanted, values, strict=True)))

    torch.manual_seed(SEED)
    torch.autograd.backward(as_tuple(checkpoint(run, *wanted.values(), use_reentrant=reentrant)), upstream)
    for name, leaf in wanted.items():
        torch.testing.assert_close(leaf.grad, expected[f"gradient of {name}"])


@every_case
@pytest.mark.sampled(one_in=3)
def test_autocast_gives_the_dtypes_and_values_of_torch(case, backend):
    inputs = small_inputs(case)

    def under_autocast(function):
        return torch.autocast(DEVICE.type, HALF)(lambda **values: function(**values))

    results, upstream = evaluate(under_autocast(case.ours), inputs)
    plain, _ = evaluate(under_autocast(case.oracle), inputs, upstream)
    exact, _ = evaluate(case.oracle, inputs, upstream)
    for name, result in results.items():
        assert result.dtype == plain[name].dtype, name
        allowed = 2 * (plain[name] - exact[name]).norm() + torch.finfo(HALF).eps * exact[name].norm()
        assert (result - exact[name]).norm() <= allowed, name


@pytest.mark.parametrize("name", ["embedding", "embedding_bag", "filter_gradient", "quantize"])
def test_a_reference_with_its_own_backward_compiles(name, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    torch.compiler.reset()
    case, inputs = CASES[name], small_inputs(CASES[name])
    expected, upstream = evaluate(case.ours, inputs)
    torch.testing.assert_close(evaluate(torch.compile(case.ours, backend="aot_eager"), inputs, upstream)[0], expected)


@every_case
@pytest.mark.kernels
@pytest.mark.sampled(one_in=10)
def test_compiles_to_one_graph_for_all_batch_sizes(case):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = small_inputs(case, batch=11)
    check = {"rtol": 1e-5, "atol": 1e-5}
    expected, upstream = evaluate(case.ours, inputs)
    torch.testing.assert_close(evaluate(compiled, inputs, upstream)[0], expected, **check)
    if not case.batched:
        return
    larger = small_inputs(case, batch=13)
    inputs |= {name: value for name, value in larger.items() if isinstance(value, torch.Tensor)}
    expected, upstream = evaluate(case.ours, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(evaluate(compiled, inputs, upstream)[0], expected, **check)


@every_case
@pytest.mark.kernels
@pytest.mark.sampled(one_in=2)
def test_operators_match_their_schemas_and_fakes(case):
    inputs = small_inputs(case)  # An operator names a block layout by a key, so the layout must stay alive.
    with OperatorCalls() as seen:
        evaluate(case.ours, inputs)
    assert seen.calls
    for operator, arguments in seen.calls.items():
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@every_case
def test_an_operand_that_does_not_fit_is_refused_before_any_launch(case, backend):
    inputs = small_inputs(case)
    names = [name for name, value in inputs.items() if isinstance(value, torch.Tensor) and "." not in name]
    spoiled = [(names[0], inputs[names[0]].detach().long())]
    if case.name != "embedding":  # Its ids may have any shape.
        spoiled += [(name, torch.stack([inputs[name]] * 7, -1)) for name in names[1:]]
    spoiled += [(name, inputs[name].to("meta")) for name in names[1:]]
    for name, value in spoiled:
        with OperatorCalls() as seen, pytest.raises((TypeError, ValueError), match="must"):
            case.ours(**inputs | {name: value})
        assert not seen.calls, name
