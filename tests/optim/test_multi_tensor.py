"""The multi-tensor primitives, gradient clipping and the weight average."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from optimizer_support import assert_follows, copies, give_gradients, parameters
from support import DEVICE, assert_same, randn

from torchweld import optim
from torchweld._engine import sorter
from torchweld.optim import multi_tensor
from torchweld.optim._lists import checked_buckets


def mixed():
    return [
        randn(9000), randn(3, 5, dtype=torch.float16), randn(0), randn(4100, dtype=torch.bfloat16)[1:],
        randn(6, 4).t(), randn(5, 8)[:, ::2], randn(2, dtype=torch.float64), randn(),
    ]  # fmt: skip


@pytest.mark.parametrize("factor", [0.25, torch.tensor(0.25), torch.tensor([0.25], device=DEVICE)])
def test_scale(factor, backend, poison):
    tensors = mixed()
    expected = [tensor * 0.25 for tensor in tensors]
    assert_same(multi_tensor.scale(tensors, factor), expected)
    multi_tensor.scale(tensors, factor, out=tensors)
    assert_same(tensors, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_copy_rounds_as_torch_does(dtype, backend, poison):
    tensors = [*mixed(), torch.tensor([math.inf, math.nan, -0.0, 1e-40, 3.4e38, 1.00390625], device=DEVICE)]
    out = [torch.empty(tensor.shape, dtype=dtype, device=DEVICE) for tensor in tensors]
    multi_tensor.copy_(out, tensors)
    assert_same(out, [tensor.to(dtype) for tensor in tensors])


def test_axpby(backend, poison):
    x, y = mixed(), [tensor.float() for tensor in mixed()]
    expected = [(0.3 * u.double() - 2 * v.double()).to(torch.result_type(u, v)) for u, v in zip(x, y, strict=True)]
    torch.testing.assert_close(multi_tensor.axpby(0.3, x, torch.tensor(-2.0, device=DEVICE), y), expected)
    multi_tensor.axpby(0.3, x, -2, y, out=y)
    torch.testing.assert_close(y, [tensor.float() for tensor in expected])


@pytest.mark.parametrize("order", [2, math.inf])
def test_norms(order, backend, poison):
    tensors = mixed()
    each = torch.stack([torch.cat([t.flatten().double(), t.new_zeros(1).double()]).norm(order) for t in tensors])
    assert_follows([multi_tensor.norms(tensors, order), multi_tensor.norm(tensors, order)], [each, each.norm(order)])
    assert multi_tensor.norm([], order) == 0
    assert multi_tensor.norms([], order).shape == (0,)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, -math.nan])
@pytest.mark.parametrize("index", [0, -1])
def test_all_finite(bad, index, backend):
    tensors = [*mixed(), torch.full((3,), 3e38, device=DEVICE)]
    assert multi_tensor.all_finite(tensors)
    tensors[0][index] = bad
    assert not multi_tensor.all_finite(tensors)
    assert_same(multi_tensor.norm(tensors, math.inf).item(), abs(bad))


def test_flatten_and_unflatten(backend, poison):
    tensors = mixed()
    flat = multi_tensor.flatten(tensors)
    assert_same(flat, torch.cat([tensor.flatten().float() for tensor in tensors]))
    views = multi_tensor.unflatten(flat, tensors)
    assert_same(views, [tensor.float() for tensor in tensors])
    assert views[0].data_ptr() == flat.data_ptr()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: multi_tensor.copy_(out, [randn(3)]), ValueError, "out must hold 1 tensors"),
        (lambda out: multi_tensor.copy_(out, [randn(3), randn(4)]), ValueError, r"out\[1\] must have shape"),
        (lambda out: multi_tensor.copy_(out, [randn(3), randn(3).long()]), TypeError, r"tensors\[1\] must be float"),
        (lambda out: multi_tensor.copy_(out, [randn(3), randn(3).to_sparse()]), TypeError, "must be dense"),
        (lambda out: multi_tensor.copy_([out[0], out[1][:1].expand(3)], [randn(3)] * 2), ValueError, "overlap"),
        (lambda out: multi_tensor.copy_(out, [randn(3), None]), TypeError, r"tensors\[1\] must be a [Tt]ensor"),
        (lambda out: multi_tensor.norm(out, 1), ValueError, "ord"),
        (lambda out: multi_tensor.unflatten(randn(5), out), ValueError, "flat must have shape"),
        (lambda out: multi_tensor.flatten([]), ValueError, "empty"),
    ],
)
def test_bad_lists_are_refused_before_any_write(call, error, message):
    out = [torch.zeros(3, device=DEVICE) for _ in range(2)]
    multi_tensor.scale(out, 2.0, out=out)  # Good lists of the same sizes, which are remembered.
    with pytest.raises(error, match=message):
        call(out)
    assert not any(tensor.any() for tensor in out)


def test_lists_like_the_last_ones_may_have_moved_or_changed_their_layout(backend, poison):
    first, memory = randn(3), randn(6, 4)
    moved = [memory[:3], memory[3:], memory.view(-1)[1:13].view(3, 4)]
    changed = [memory[::2], memory[:3].view(4, 3).t(), torch._neg_view(memory[:3]), memory[:3].half()]
    for second in [*moved, *(tensor for other in changed for tensor in (other, moved[0]))]:
        out = [randn(3), randn(3, 4)]
        multi_tensor.scale([first, second], 2.0, out=out)
        assert_same(out, [2 * first, 2 * second.float()])


@pytest.mark.kernels
def test_lists_like_the_last_ones_are_not_sorted_again_also_in_place():
    steps = [[randn(7), randn(2, 9)] for _ in range(3)]
    multi_tensor.scale(steps[0], multi_tensor.norm(steps[0]), out=steps[0])
    with mock.patch.object(sorter, "sort_into_buckets", side_effect=AssertionError):
        for tensors in steps[1:]:
            multi_tensor.scale(tensors, 1 / multi_tensor.norm(tensors), out=tensors)
            assert torch.cat([tensor.flatten() for tensor in tensors]).norm().item() == pytest.approx(1)


@pytest.mark.kernels
def test_threads_share_no_buckets():
    tensors = [randn(5)]
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(checked_buckets, tensors=tensors).result()
    assert checked_buckets(tensors=tensors)[0] is checked_buckets(tensors=tensors)[0] is not theirs[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_clipping_step_after_step_equals_torch(compiled, backend):
    ours, theirs = parameters(), parameters()

    def clip(max_norm):
        return optim.clip_grad_norm_(ours, max_norm), multi_tensor.norm([param.grad for param in ours])

    for step, max_norm in enumerate([0.5, 1e6, 0.25, 0.25]):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        before, after = (torch.compile(clip, backend="eager") if compiled else clip)(max_norm)
        torch.testing.assert_close(before, torch.nn.utils.clip_grad_norm_(theirs, max_norm))
        torch.testing.assert_close(after, before.clamp(max=max_norm))
        torch.testing.assert_close(*([param.grad for param in params] for params in (ours, theirs)))


@pytest.mark.parametrize("norm_type", [2, math.inf, "inf", 1.0])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clip_grad_norm_equals_torch(norm_type, max_norm, backend):
    results = []
    for clip in (optim.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        params = parameters()
        give_gradients(params[:-1], 0)
        results.append([clip(iter(params), max_norm, norm_type), *(param.grad for param in params[:-1])])
    torch.testing.assert_close(*results)


def test_clip_grad_norm_on_odd_input(backend):
    params = parameters(dtype=torch.float16)
    assert optim.clip_grad_norm_(params, 1.0) == 0
    give_gradients(params, 0, scale=4096.0)
    assert optim.clip_grad_norm_(params[0], 1.0) > torch.finfo(torch.float16).max
    assert params[0].grad.float().norm().item() == pytest.approx(1, rel=1e-3)
    params[1].grad[0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert params[2].grad.isfinite().all()


def drift(params, ema, steps):
    for _ in range(steps):
        with torch.no_grad():
            for param in params:
                param.add_(0.5)
        ema.update()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ema_follows_the_formula(dtype, backend):
    params = parameters(dtype=dtype)
    ema, expected = optim.EMA(params, 0.9), [param.detach().double() for param in params]
    for decay in (0.9, 0.9, 0.5):
        ema.decay = decay
        drift(params, ema, 1)
        expected = [
            decay * average + (1 - decay) * param.double() for average, param in zip(expected, params, strict=True)
        ]
    assert_follows(ema.averages, expected)


def test_a_bf16_ema_moves_and_resumes_bit_for_bit(backend):
    params = [torch.ones(5000, device=DEVICE)]
    ema = optim.EMA(params, 0.999, dtype=torch.bfloat16)
    drift(params, ema, 3)
    assert ema.averages[0].float().mean().item() == pytest.approx(1.003, abs=3e-4)
    twins = copies(params)
    resumed = optim.EMA(twins, dtype=torch.bfloat16, decay=0.5)
    resumed.load_state_dict(ema.state_dict())
    drift(params, ema, 2)
    drift(twins, resumed, 2)
    assert_same(resumed.averages, ema.averages)
    with pytest.raises(ValueError, match="shapes"):
        optim.EMA(parameters()).load_state_dict(ema.state_dict())


def test_ema_is_applied_inside_the_block_alone():
    module = torch.nn.Linear(3, 2, device=DEVICE)
    params, ema = list(module.parameters()), optim.EMA(module, 0.5)
    drift(params, ema, 2)
    before = copies(params)
    with ema.applied():
        assert_same(params, ema.averages)
    assert_same(params, before)
