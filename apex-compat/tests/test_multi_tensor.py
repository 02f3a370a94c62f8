"""`amp_C` and the other extensions that work on lists of tensors."""

import math
from unittest import mock

import oracles
import pytest
import torch
from oracles import assert_close, flag, scalar, tensors, wide
from support import DEVICE, assert_same, channels_last, randn

import amp_C
import apex_C
import distributed_adam_cuda
import distributed_lamb_cuda
import fused_adam_cuda
import fused_lamb_cuda
from apex.multi_tensor_apply import multi_tensor_applier as apply
from torchweld._engine import sorter

BETAS, EPS = (0.8, 0.95), 1e-3


def adam_lists():
    """Gradients, weights and both moments; and the same in float64."""
    lists = [tensors(), tensors(), tensors(), tensors(positive=True)]
    return lists, list(map(wide, lists))


def run_oracle(rule, exact, *options, gain=1.0, **named):
    for g, p, m, v in zip(*exact, strict=True):
        rule(p, g * gain, m, v, *options, **named)


def test_scale_crosses_dtypes_shapes_and_layouts_and_checks_only_its_input(backend):
    image, overflow = channels_last(randn(2, 3, 2, 2)), flag().view(1, 1)
    sources = [randn(6, dtype=torch.float16), randn(0), image, torch.full((2,), 1e5, device=DEVICE)]
    outs = [randn(2, 3), randn(0), randn(2, 3, 2, 2), randn(2, dtype=torch.float16)]
    apply(amp_C.multi_tensor_scale, overflow, [sources, outs], 2.0)
    assert_same(outs[:3], [2 * sources[0].float().view(2, 3), sources[1], 2 * image])
    assert outs[3].isinf().all() and overflow == 0
    sources[0][4] = math.nan
    apply(amp_C.multi_tensor_scale, overflow, [sources, sources], scalar(0.5))
    assert overflow == 1 and sources[3][0] == 5e4
    apply(amp_C.multi_tensor_scale, overflow, [[image], [image]], 1.0)
    assert overflow == 1


@pytest.mark.parametrize(("checked", "reported"), [(-1, 1), (0, 0), (1, 1)])
def test_axpby_in_place_over_a_state_dict(checked, reported, backend):
    x, y = ([*tensors(), torch.tensor(count, device=DEVICE)] for count in (4, 8))
    y[1][0], overflow = math.inf, flag()
    expected = [(0.5 * a + 0.25 * b).to(a.dtype) for a, b in zip(x, y, strict=True)]
    apply(amp_C.multi_tensor_axpby, overflow, [x, y, x], 0.5, 0.25, checked)
    assert_close(x, expected)
    assert overflow == reported


def test_the_norms(backend):
    values, overflow = [randn(5), randn(4, dtype=torch.float16), randn(3, 2), randn(0)], flag()
    each, total = torch.stack([value.double().norm() for value in values]), oracles.global_norm(values)[None]
    assert_close(apply(amp_C.multi_tensor_l2norm, overflow, [values], True), (total, each))
    assert_close(apply(amp_C.multi_tensor_l2norm_mp, overflow, [values], None), (total, each[:0]))
    assert_close(apply(amp_C.multi_tensor_unscale_l2norm, overflow, [values], scalar(0.5), True)[1], each / 2)
    outs = list(map(torch.empty_like, values))
    assert_close(apply(amp_C.multi_tensor_l2norm_scale, overflow, [values, outs], 2.0, False)[0], total)
    assert_same(outs, [2 * value for value in values])
    assert apply(amp_C.multi_tensor_l2norm, overflow, [[]], False)[0] == 0 and overflow == 0
    apply(amp_C.multi_tensor_l2norm, overflow, [[scalar(math.inf)]], False)
    assert overflow == 1 and apply(amp_C.multi_tensor_l2norm_mp, overflow, [values], False)[0] == 0


def test_lists_like_the_last_ones_may_have_moved_or_changed_their_layout(backend):
    first, memory = randn(3), randn(24)
    for second in (memory[:12], memory[12:], memory[::2], memory[1:13], memory[:12].half(), memory[:12]):
        outs = [randn(3), randn(12)]
        amp_C.multi_tensor_scale(0, flag(), [[first, second], outs], 2.0)
        assert_same(outs, [2 * first, 2 * second.float()])
    with pytest.raises(RuntimeError, match="must be dense"):
        amp_C.multi_tensor_scale(0, flag(), [[first, second.to_sparse()], outs], 2.0)


@pytest.mark.kernels
@pytest.mark.parametrize("compiled", [False, True])
def test_clipping_in_place_sorts_its_lists_only_once(compiled):
    def clip(grads):
        norm, _ = apply(amp_C.multi_tensor_l2norm, flag(), [grads], False)
        apply(amp_C.multi_tensor_scale, flag(), [grads, grads], 1 / norm)

    run = torch.compile(clip, backend="eager") if compiled else clip
    first, second = ([randn(7), randn(2, 9)] for _ in range(2))
    run(first)
    with mock.patch.object(sorter, "sort_into_buckets", side_effect=AssertionError):
        run(second)
    assert torch.cat([grad.flatten() for grad in second]).norm().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("lists", "message"),
    [([[3]], "lists target, copy"), ([[3], [3, 3]], "equally long"), ([[3, 3], [3, 4]], "tensor 1 .* 3 elements")],
)
def test_lists_that_do_not_pair_change_nothing(lists, message):
    lists = [[torch.ones(size, device=DEVICE) for size in sizes] for sizes in lists]
    with pytest.raises(ValueError, match=message):
        amp_C.multi_tensor_scale(0, flag(), lists, 2.0)
    assert lists[-1][0].eq(1).all()


@pytest.mark.parametrize(("mode", "corrects"), [(0, 1), (1, 0)])
def test_adam(mode, corrects, backend):
    lists, exact = adam_lists()
    apply(amp_C.multi_tensor_adam, flag(1), lists, 0.1, *BETAS, EPS, 3, mode, corrects, 0.2)
    run_oracle(oracles.adam, exact, 3, 0.1, BETAS, EPS, 0.2, decoupled=mode, corrects=corrects)
    assert_close(lists, exact)


def test_capturable_adam_with_masters_obeys_the_flag(backend):
    (g, masters, m, v), exact = adam_lists()
    narrow = tensors(torch.float16)
    for overflow in (1, 0):
        options = scalar(0.1), *BETAS, EPS, flag(3), 1, 1, 0.2, scalar(0.25)
        apply(amp_C.multi_tensor_adam_capturable_master, flag(overflow), [g, narrow, m, v, masters], *options)
    run_oracle(oracles.adam, exact, 3, 0.1, BETAS, EPS, 0.2, gain=0.25)
    assert_close([g, masters, m, v], exact)
    assert_same(narrow, [master.half() for master in masters])


@pytest.mark.parametrize(
    ("momentum", "nesterov", "first", "last"),
    [(0.9, True, False, False), (0.9, False, True, True), (0, False, False, False)],
)
def test_sgd(momentum, nesterov, first, last, backend):
    lists = [tensors(torch.float16), tensors(), tensors(), tensors(torch.float16)]
    exact = list(map(wide, lists[:3]))
    for overflow in (1, 0):
        apply(amp_C.multi_tensor_sgd, flag(overflow), lists, 0.2, momentum, 0.3, 0.1, nesterov, first, last, 0.5)
    for g, p, buffer in zip(*exact, strict=True):
        g = g / 2 + (0 if last else 0.2 * p)
        if momentum:
            buffer.copy_(g if first else momentum * buffer + 0.7 * g)
            g = g + momentum * buffer if nesterov else buffer
        p -= 0.1 * (g + (0.2 * p if last else 0))
    assert_close(lists[:3], exact)
    assert_same(lists[3], [p.half() for p in lists[1]])


def test_adagrad(backend):
    lists = [tensors(), tensors(), tensors(positive=True)]
    expected = [p - 0.1 * (g / ((s + g * g).sqrt() + EPS) + 0.2 * p) for g, p, s in zip(*lists, strict=True)]
    apply(amp_C.multi_tensor_adagrad, flag(), lists, 0.1, EPS, 1, 0.2)
    assert_close(lists[1], expected)


@pytest.mark.parametrize(("mode", "norm_type"), [(0, 2), (1, 0)])
def test_novograd(mode, norm_type, backend):
    lists, norms = [tensors(), tensors(), tensors()], randn(2).abs()
    exact = list(map(wide, lists))
    expected = [
        oracles.novograd(p, g, m, norm.double(), 3, 0.1, BETAS, EPS, 0.2, mode == 0, norm_type == 0)
        for g, p, m, norm in zip(*exact, norms, strict=True)
    ]
    apply(amp_C.multi_tensor_novograd, flag(), lists, norms, 0.1, *BETAS, EPS, 3, 1, 0.2, 1, mode, norm_type)
    assert_close([*lists, norms], [*exact, torch.stack(expected)])


@pytest.mark.parametrize(("decay", "limit", "gain"), [(0.2, 2.0, 0.25), (0.0, 0.0, 1.0)])
def test_lamb(decay, limit, gain, backend):
    lists, exact = adam_lists()
    apply(fused_lamb_cuda.lamb, flag(), lists, 0.1, *BETAS, EPS, 3, 1, decay, 0, 0, 8.0, limit)
    run_oracle(oracles.lamb, exact, 3, 0.1, BETAS, EPS, decay, gain=gain, decoupled=False, averages=False)
    assert_close(lists, exact)


def test_mixed_precision_lamb(backend):
    (lists, exact), narrow = adam_lists(), tensors(torch.float16)
    options = scalar(0.1), *BETAS, EPS, flag(3), 1, 0.0, 1, 1, scalar(8.0), scalar(4.0), True, scalar(0.0), scalar(0.5)
    for overflow in (1, 0):
        apply(amp_C.multi_tensor_lamb_mp, flag(overflow), [*lists, narrow], *options)
    run_oracle(oracles.lamb, exact, 3, 0.1, BETAS, EPS, 0.0, gain=0.25, nvlamb=True)
    assert_close(lists, exact)
    assert_same(narrow, [p.half() for p in lists[1]])


def _norms(values):
    return torch.stack([value.norm() for value in values])


def test_lamb_in_two_stages(backend):
    (lists, exact), updates, decays = adam_lists(), tensors(), torch.tensor([0.2, 0.1], device=DEVICE)
    apply(amp_C.multi_tensor_lamb_stage1_cuda, flag(), [*lists, updates], decays, 2, *BETAS, EPS, scalar(4.0), 1.0)
    apply(amp_C.multi_tensor_lamb_stage2_cuda, flag(), [lists[1], updates], _norms(lists[1]), _norms(updates), 0.1, 0.2)
    for g, p, m, v, decay in zip(*exact, decays.tolist(), strict=True):
        oracles.lamb(p, g / 4, m, v, 3, 0.1, BETAS, EPS, decay)
    assert_close(lists, exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2])
def test_distributed_lamb_takes_each_tensors_own_numbers(dtype, backend):
    (lists, exact), updates = adam_lists(), tensors()
    beta1, beta2, corrects, eps, decays = torch.tensor([[0.8, 0.7], [0.9, 0.95], [1, 0], [0.1, 0.01], [0.2, 0]]).to(
        DEVICE
    )
    numbers = beta1, beta2, 1 - beta1, corrects.int(), flag(3), eps, 0, decays, scalar(2.0), scalar(8.0), 1.0
    apply(distributed_lamb_cuda.multi_tensor_lamb_compute_update_term, flag(), [*lists, updates], *numbers)
    copies = [p.to(dtype).view(dtype if dtype.itemsize == 2 else torch.uint8) for p in updates]
    offsets = torch.tensor([1, 0], device=DEVICE)
    numbers = _norms(lists[1]), _norms(updates[::-1]), offsets, scalar(0.1), decays, scalar(8.0), False
    apply(distributed_lamb_cuda.multi_tensor_lamb_update_weights, flag(), [updates, lists[1], copies], *numbers)
    for i, (g, p, m, v) in enumerate(zip(*exact, strict=True)):
        oracles.lamb(
            p, g / 8, m, v, 3, 0.1, (beta1[i], beta2[i]), eps[i], decays[i], decoupled=False, corrects=corrects[i]
        )
    assert_close(lists, exact)
    assert_same([copy.view(dtype).float() for copy in copies], [p.to(dtype).float() for p in lists[1]])


@pytest.mark.parametrize("copy", ["none", "half", "same"])
def test_the_earlier_adam(copy, backend):
    lists, exact = adam_lists()
    for g, p, m, v in zip(*lists, strict=True):
        out = {"none": torch.tensor([]), "half": torch.empty_like(p).half(), "same": p}[copy]
        fused_adam_cuda.adam(p, out, m, v, g, 0.1, *BETAS, EPS, scalar(4.0)[0], 3, copy != "half", 1, 0.2)
        assert copy == "none" or torch.equal(out, p.to(out.dtype))
    run_oracle(oracles.early_adam, exact, 3, 0.1, BETAS, EPS, 0.2, gain=0.25, inside=copy == "half")
    assert_close(lists, exact)


def test_a_reversible_step_is_undone_after_an_overflow(backend):
    g, p, m, v = (column[0] for column in adam_lists()[0])
    before, copy, overflow = wide([p, m, v]), torch.empty_like(p).half(), flag(1)
    g[1, 2], options = math.inf, (0.1, *BETAS, EPS, 2.0, 3, 1, 1, 0.2)
    fused_adam_cuda.reversible_adam(p, copy, m, v, g, *options)
    assert (p != before[0]).sum() == p.numel() - 1
    fused_adam_cuda.strided_check_finite(overflow, p, 4, 1)
    fused_adam_cuda.maybe_adam_undo(overflow, p, m, v, g, *options)
    assert (p != before[0]).sum() == p.numel() - 1
    fused_adam_cuda.strided_check_finite(overflow, copy, copy.numel(), 0)
    fused_adam_cuda.maybe_adam_undo(overflow, p, m, v, g, *options)
    assert_close([p, m, v], before)


def test_casts_through_e5m2_obey_the_flag(backend):
    values = torch.tensor([1.0, -1.75, 0.3], device=DEVICE)
    packed, moved = torch.zeros(2, 3, dtype=torch.uint8, device=DEVICE)
    out = torch.zeros(3, dtype=torch.float16, device=DEVICE)
    fused_adam_cuda.maybe_cast(flag(1), values, packed)
    assert not packed.any()
    for source, destination in ((values, packed), (packed, moved), (moved, out)):
        apply(fused_adam_cuda.maybe_cast_mt, flag(), [[source], [destination]])
    assert out.tolist() == [1.0, -1.75, 0.3125]


def test_distributed_adam(backend):
    ((g, p, m, v), exact), outs = adam_lists(), tensors(torch.float16)
    options = scalar(0.5), 0.1, *BETAS, EPS, 3, 1, 1, 0.2
    apply(distributed_adam_cuda.multi_tensor_fused_adam, flag(1), [p, m, v, g, outs], *options)
    run_oracle(oracles.adam, exact, 3, 0.1, BETAS, EPS, 0.2, gain=0.5)
    assert_close([g, p, m, v], exact)
    assert_same(outs, [weight.half() for weight in p])


@pytest.mark.parametrize("inside", [False, True])
def test_distributed_adam_of_2020_takes_each_tensors_own_numbers(inside, backend):
    ((g, p, m, v), exact), outs = adam_lists(), tensors(torch.float16)
    vectors = torch.tensor([[0.8, 0.7], [0.9, 0.95], [1, 0], [0.1, 0.01], [0.2, 0]], device=DEVICE)
    numbers = *vectors[:2], vectors[2].int(), *vectors[3:], 0.1, 2.0, 3, int(not inside)
    apply(distributed_adam_cuda.multi_tensor_fused_adam, flag(), [p, m, v, g, outs][: 4 + inside], *numbers)
    for (beta1, beta2, corrects, eps, decay), grad, weight, first, second in zip(vectors.T, *exact, strict=True):
        first.lerp_(grad / 2, 1 - beta1.item()), second.lerp_(grad * grad / 4, 1 - beta2.item())
        mean, square = first / (1 - corrects * beta1**3), second / (1 - corrects * beta2**3)
        weight -= 0.1 * (mean / ((square + eps).sqrt() if inside else square.sqrt() + eps) + decay * weight)
    assert_close([g, p, m, v], exact)
    assert not inside or all(map(torch.equal, outs, map(torch.Tensor.half, p)))


@pytest.mark.parametrize("scaling", [(4.0,), (8.0, 2.0)])
def test_distributed_lamb_of_2020(scaling, reference):
    (lists, exact), updates, copies = adam_lists(), tensors(), tensors(torch.float16)
    beta1, beta2, eps, decays = (scalar(value).repeat(2) for value in (*BETAS, EPS, 0.2))
    numbers = beta1, beta2, 1 - beta1, flag(1).repeat(2), 3, eps, 1, decays, *scaling
    apply(distributed_lamb_cuda.multi_tensor_lamb_compute_update_term, flag(), [*lists, updates], *numbers)
    numbers = _norms(lists[1]), _norms(updates), 0.1, decays, False
    apply(distributed_lamb_cuda.multi_tensor_lamb_update_weights, flag(), [updates, lists[1], copies], *numbers)
    run_oracle(oracles.lamb, exact, 3, 0.1, BETAS, EPS, 0.2, gain=0.25)
    assert_close(lists, exact)


def test_distributed_adam_with_remainders(reference):
    (g, p, m, v), exact = adam_lists()
    low = [weight.view(torch.int32).short() for weight in p]
    high = [((w.view(torch.int32) >> 16) + (r < 0)).short().view(torch.bfloat16) for w, r in zip(p, low, strict=True)]
    outs, step = tensors(torch.bfloat16), distributed_adam_cuda.multi_tensor_fused_adam_with_param_remainders
    apply(step, flag(), [high, low, m, v, g, outs], scalar(1.0), 0.1, *BETAS, EPS, 3, 1, 1, 0.2)
    run_oracle(oracles.adam, exact, 3, 0.1, BETAS, EPS, 0.2)
    bits = [
        (out.view(torch.int16).int() - (r < 0).int() << 16) | (r.int() & 0xFFFF)
        for out, r in zip(outs, low, strict=True)
    ]
    assert_close([value.view(torch.float32) for value in bits], exact[1])


def test_hysteresis():
    scale, growth, hysteresis, seen = scalar(8.0), flag(), flag(2), []
    for overflow in (1, 1, 1, 0, 1, 0, 0, 0):
        seen.append(amp_C.update_scale_hysteresis(scale, growth, hysteresis, scalar(overflow), 2.0, 0.5, 2, 2).item())
    assert seen == [8, 4, 2, 2, 2, 2, 4, 4]
    assert amp_C.update_scale_hysteresis(scalar(3e38), growth, hysteresis, scalar(0), 2.0, 0.5, 2, 2).isfinite()


def test_unflatten_gives_views():
    values = tensors()
    flat = apex_C.flatten(values)
    views = apex_C.unflatten(flat, values)
    flat *= 2
    assert_same(list(views), [2 * value for value in values])
