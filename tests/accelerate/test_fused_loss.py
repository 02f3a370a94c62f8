"""The fused loss follows the model's own code: it is fused where that is a cross entropy, and right everywhere."""

import pytest
import torch
import torch.nn.functional as F
from fused_loss_support import (
    CLASSES,
    FAMILIES,
    Shapes,
    assert_close,
    assert_fused,
    assert_unfused,
    attached,
    batch,
    build,
    our_warnings,
    results,
    transformers,
    twins,
)
from support import DEVICE, HALF, no_sync
from torch.utils.checkpoint import checkpoint

from torchweld import functional
from torchweld._accelerate import loss


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_the_originals(family):
    models = twins(family)
    assert loss.status(models[0]) == {"": None}
    assert_fused(models, **batch(family))
    assert models[0](**batch(family)).logits is None


@pytest.mark.parametrize("family", ["capped", "bert", "bart"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_it_is_as_accurate_as_the_original(family, autocast):
    models = twins(family)
    exact, errors, dtypes = [value.clone() for value in results(models[1], **batch())], [], []
    for model in models:
        with torch.autocast(DEVICE.type, HALF, enabled=autocast):
            value = model.to(torch.float32 if autocast else HALF)(**batch()).loss
        model.zero_grad()
        value.backward()
        dtypes.append(value.dtype)
        errors.append(sum((p.grad - x).square().sum() for p, x in zip(model.parameters(), exact[1:], strict=True)))
    assert (dtypes[0], loss.status(models[0])) == (dtypes[1], {"": None})
    assert errors[0].sqrt() <= 2 * errors[1].sqrt()


@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "distilbert"])
def test_a_masked_lms_head_runs_on_the_labelled_rows(family):
    model = attached(build(family))
    with Shapes() as shapes:
        model(**batch(length=100))
    activation = [shape for name, shape in shapes.seen if name in ("gelu", "tanh")][-1]
    assert activation[0] == (5 if DEVICE.type == "cpu" else 64)


@pytest.mark.parametrize("mix", [lambda x: x - x.mean(1, keepdim=True), lambda x: F.layer_norm(x, x.shape[1:])])
def test_a_head_that_mixes_rows_runs_on_all_of_them(mix):
    models = twins("bert")
    for model in models:
        del model.cls.predictions.transform.transform_act_fn
        model.cls.predictions.transform.transform_act_fn = mix
    assert_fused(models, **batch())


def test_the_models_own_arguments_hold():
    models, inputs = twins(), batch()
    assert_fused(models, **inputs, num_items_in_batch=torch.tensor(31))
    assert_fused(models, **inputs, return_dict=False)
    assert_fused(models, **inputs, shift_labels=inputs["input_ids"].roll(-1))
    assert_fused(models, inputs["input_ids"], None, None, None, None, inputs["labels"])


def test_a_batch_with_no_label():
    inputs = batch() | {"labels": torch.full((2, 7), -100, device=DEVICE)}
    for family in ("llama", "bert"):
        actual, expected = (results(model, **inputs) for model in twins(family))
        torch.testing.assert_close(actual, expected, equal_nan=True)


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def with_loss(function, family="llama"):
    models = twins(family)
    for model in models:
        model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return models


def ramp():
    return torch.linspace(0.5, 2, CLASSES, device=DEVICE)


FUSED = {
    "shifted": lambda x, y: plain(x[..., :-1, :].contiguous(), y[:, 1:]),
    "sliced twice": lambda x, y: plain(x[:, 1:][1:], y[1:, 1:]),
    "masked": lambda x, y: F.cross_entropy(x[y > 0], y[y > 0]),
    "options": lambda x, y: plain(x, y, weight=ramp(), label_smoothing=0.1, reduction="sum"),
    "by row": lambda x, y: (plain(x, y, reduction="none") * torch.arange(14, device=DEVICE)).mean(),
    "other targets": lambda x, y: plain(x, y.clamp(min=1)),
    "another ignored label": lambda x, y: plain(x, y.clamp(min=0), ignore_index=0),
    "scaled, biased and capped": lambda x, y: plain(2 * torch.tanh((x * 1.5 + ramp()) / 4) * 3, y),
    "twice": lambda x, y: plain(x, y) + plain(x / 2, y.roll(1)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_custom_cross_entropy_is_fused(name):
    assert_fused(with_loss(FUSED[name]), **batch())


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * x).mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * grad * x / x.numel()  # Not the true one, so that only this code can give it.


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


def changes_a_view(x, y):
    flat, half = x.view(-1, CLASSES), x / 2
    flat[:, 3] = 4.0
    return plain(x, y) + plain(half, y)


def scales_in_place(x, y):
    x /= 2
    return plain(x, y)


def takes_accuracy_first(x, y):
    with torch.no_grad():
        right = (x.argmax(-1) == y).sum()
    return plain(x, y) + right


def hooks_the_gradient(x, y):
    x.register_hook(lambda grad: 2 * grad)
    return plain(x, y)


def gets_past_torch_function(x, y):
    with torch._C.DisableTorchFunctionSubclass():
        extra = x.sin().mean()
    return extra + plain(x, y)


UNFUSED = {
    "z-loss": lambda x, y: plain(x, y) + x.logsumexp(-1).square().mean(),
    "distillation": lambda x, y: plain(x, y) + F.kl_div(x.log_softmax(-1), ramp().softmax(0), reduction="sum"),
    "classes in the middle": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "soft targets": lambda x, y: F.cross_entropy(x.flatten(0, 1), ramp().softmax(0).expand(14, -1)),
    "some classes": lambda x, y: plain(x[..., :50], y.clamp(max=49)),
    "negated": lambda x, y: plain(x * -1, y),
    "bias after the cap": lambda x, y: plain(x.tanh() + ramp(), y),
    "a Function": lambda x, y: plain(x, y) + Square.apply((x / 2).tanh()[:, 1:]),
    "a Function in place": lambda x, y: plain(Doubled.apply(x), y),
    "our own op": lambda x, y: functional.cross_entropy(x.view(-1, CLASSES), y.flatten(), z_loss=0.1),
    "checkpoint": lambda x, y: checkpoint(plain, x, y, use_reentrant=False),
    "reentrant checkpoint": lambda x, y: checkpoint(plain, x, y, use_reentrant=True),
    **{each.__name__: each for each in (changes_a_view, scales_in_place, takes_accuracy_first, hooks_the_gradient)},
    "past torch function": gets_past_torch_function,
}


@pytest.mark.parametrize("name", UNFUSED)
def test_any_other_use_of_the_logits_is_right_and_said_once(name):
    models = with_loss(UNFUSED[name])
    assert_unfused(models, "cross entropy", **batch())
    logits = [model(**batch()).logits for model in models]
    assert type(logits[0]) is torch.Tensor
    assert_close(*logits)


def test_what_cannot_be_made_right_raises():
    def hooks_too_late(x, y):
        value = plain(x, y)
        x.retain_grad()
        return value

    def changes_and_gets_past(x, y):
        x.mul_(2)
        return Square.apply(x)

    for function, message in ((hooks_too_late, "came after the loss"), (changes_and_gets_past, "changed in place")):
        with our_warnings(), pytest.raises(RuntimeError, match=message):
            results(with_loss(function)[0], **batch())
    model = with_loss(lambda x, y: (torch.nn.init.zeros_(model.lm_head.weight), plain(x, y))[1])[0]
    with pytest.raises(RuntimeError, match="has since been changed"):
        model(**batch())


def test_an_activation_that_the_head_keeps_is_that_of_its_call():
    models, kept = twins("bert"), []
    for model in models:
        del model.cls.predictions.transform.transform_act_fn
        model.cls.predictions.transform.transform_act_fn = lambda x: kept.append(x) or x
    assert_fused(models, **batch(length=100))
    models[0].cls.predictions.transform.dense.weight.data.zero_()
    assert_close(kept[0].clone(), kept[1])


def test_hooks_that_leave_the_logits_alone_or_scale_them_keep_it_fused():
    def changes_its_input_afterwards(layer, args, out):
        assert isinstance(out, torch.Tensor)
        assert (out.shape, out.requires_grad) == ((2, 7, CLASSES), True)
        args[0].mul_(3)

    models = twins()
    for model in models:
        model.lm_head.requires_grad_(False)
        model.lm_head.register_forward_pre_hook(lambda layer, args: args[0] + 1)
        model.lm_head.register_forward_hook(changes_its_input_afterwards)
        model.lm_head.register_forward_hook(lambda layer, args, out: out * 0.5)
    assert_fused(models, **batch())


@pytest.mark.parametrize("place", ["cls", "cls.predictions.decoder"])
def test_a_hook_that_changes_the_logits(place):
    models = twins("bert")
    for model in models:
        model.get_submodule(place).register_forward_hook(lambda layer, args, out: out.clamp(max=1))
    assert_unfused(models, "`clamp`", **batch())


@pytest.mark.parametrize("by_hook", [False, True])
def test_logits_that_are_kept_stay_those_of_their_call(by_hook):
    kept, found = [], []
    models = twins() if by_hook else with_loss(lambda x, y: kept.append(x) or plain(x, y))
    for model in models if by_hook else ():
        model.lm_head.register_forward_hook(lambda layer, args, out: kept.append(out))
    assert_fused(models, **batch())
    for model, logits in zip(models, kept, strict=True):
        model.lm_head.weight.data.zero_()
        found.append(plain(logits, batch()["labels"]))
    assert_close(*found)
    for model in models:  # A loss that is added after the call has its gradients too.
        model.zero_grad()
        (model(**batch()).loss + kept[-1].exp().mean()).backward()
    assert_close(*(model.lm_head.weight.grad for model in models))


def test_a_backward_hook_gets_its_gradient():
    models = twins()
    for model in models:
        model.lm_head.register_full_backward_pre_hook(lambda layer, grads: (2 * grads[0],))
    assert_unfused(models, "backward hook", **batch())


def test_an_output_layer_inside_a_checkpoint():
    models = twins("bert")
    for model in models:
        head = model.cls.predictions
        model.cls.forward = lambda hidden, head=head: checkpoint(head, hidden, use_reentrant=False)
    assert_unfused(models, "inside a checkpoint", **batch())


def test_the_status_follows_the_last_call():
    model = attached(build())
    handle = model.lm_head.register_forward_hook(lambda layer, args, out: out.abs())
    with pytest.warns(UserWarning, match="`abs`"):
        model(**batch())
    with torch.no_grad():
        model(**batch())
    assert "`abs`" in loss.status(model)[""]
    handle.remove()
    model(**batch())
    assert loss.status(model) == {"": None}


def test_a_model_with_no_such_loss_warns_at_once():
    with pytest.warns(UserWarning, match="not a Hugging Face language model"):
        assert loss.status(attached(torch.nn.Linear(2, 2))) == {}
    model = build()
    model.lm_head = torch.nn.Identity()
    with pytest.warns(UserWarning, match="its output layer is a Identity"):
        assert "Identity" in loss.status(attached(model))[""]


@pytest.mark.gpu
def test_the_host_waits_for_no_kernel_of_the_forward():
    model, inputs = attached(build("bert")), batch(length=100)
    hidden = torch.randn(2, 100, 32, device=DEVICE, requires_grad=True)
    model.bert.forward = lambda *args, **kwargs: transformers.modeling_outputs.BaseModelOutput(last_hidden_state=hidden)
    results(model, **inputs)
    with no_sync():
        results(model, **inputs)
