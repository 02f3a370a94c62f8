"""All that worked on a model goes on working after `accelerate`."""

import copy
import inspect
import io

import pytest
import torch
from accelerate_support import VOCABULARY, assert_twins_agree, batch, build, loss_and_gradients, transformers, twins
from rank_support import mesh_of, on_ranks, place
from support import DEVICE, OperatorCalls, assert_same
from torch.distributed.fsdp import fully_shard

import torchweld
from torchweld._core.backend import requested_backend


def test_parameters_keys_and_random_state_stay_and_it_can_be_undone():
    model = build("llama")
    params, keys, classes = list(model.parameters()), list(model.state_dict()), [type(m) for m in model.modules()]
    signature, expected, state = inspect.signature(model.forward), model(**batch("llama")).loss, torch.get_rng_state()
    assert torchweld.accelerate(model, fuse_loss=True) is model
    report = torchweld.acceleration_report(model)
    assert torchweld.acceleration_report(torchweld.accelerate(model, fuse_loss=True)) == report
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert torch.equal(torch.get_rng_state(), state)
    assert [type(module) for module in torchweld.decelerate(model).modules()] == classes
    assert_same(model(**batch("llama")).loss, expected)


def test_other_instances_are_untouched():
    _, original = twins(build("llama"), fuse_loss=True)
    with OperatorCalls() as seen:
        original(**batch("llama"))
    assert not seen.calls


def test_copies_and_pickles_are_converted_and_independent():
    model, original = twins(build("bert"), fuse_loss=True)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    clones = copy.deepcopy(model), torch.load(file, weights_only=False)
    for param in model.parameters():
        torch.nn.init.zeros_(param)
    for clone in clones:
        assert torchweld.acceleration_report(clone) == torchweld.acceleration_report(model)
        assert_twins_agree([clone, original], **batch("bert"))


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_save_pretrained_and_generate(family, tmp_path):
    model, original = (model.eval() for model in twins(build(family), fuse_loss=True))
    model.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path).to(DEVICE)
    assert loaded.config.architectures == [type(original).__name__]
    prompt = batch(family)["input_ids"]
    assert_same(*(m.generate(prompt, max_new_tokens=3, do_sample=False) for m in (model, loaded)))


@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "mlp.up_proj", "self_attn.q_proj", "input_layernorm"])
def test_hooks_fire_and_take_effect(name):
    models = twins(build("llama"), fuse_loss=True)
    for model in models:
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, __, out: out * 0.5)
    assert_twins_agree(models, **batch("llama"))


def test_hidden_states_are_returned_and_differentiable():
    results = []
    for model in twins(build("bert", num_hidden_layers=2), fuse_loss=True):
        output = model(**batch("bert"), output_hidden_states=True)
        results.append([output.hidden_states, torch.autograd.grad(output.loss, output.hidden_states)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    models = twins(build("qwen3", use_cache=False), fuse_loss=True)
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_twins_agree(models, **batch("qwen3"))


def test_a_model_converted_on_the_meta_device():
    original = build("llama")
    with torch.device("meta"):
        model = torchweld.accelerate(type(original)(original.config), fuse_loss=True)
    assert torchweld.acceleration_report(model) == torchweld.acceleration_report(twins(original, fuse_loss=True)[0])


def test_torch_compile_takes_it_whole():
    torch.compiler.reset()
    model, original = twins(build("llama"), fuse_loss=True)
    inputs = {name: batch("llama")[name] for name in ("input_ids", "labels")}
    loss = torch.compile(model, fullgraph=True, backend="eager")(**inputs, use_cache=False).loss
    torch.testing.assert_close(loss, original(**inputs).loss)


@pytest.mark.parametrize(
    "extra", [{"num_items_in_batch": torch.tensor(31)}, {"return_dict": False}, {"shift_labels": None}]
)
def test_the_fused_loss_follows_the_models_own_loss_code(extra, backend):
    inputs = batch("llama") | extra
    if "shift_labels" in extra:
        inputs["shift_labels"] = inputs["input_ids"].roll(-1)
    assert_twins_agree(twins(build("llama"), fuse_loss=True), **inputs)


def test_logits_are_left_out_only_in_training_with_labels():
    model, inputs = twins(build("gpt2"), fuse_loss=True)[0], batch("gpt2")
    assert model(**inputs).logits is None
    assert model(inputs["input_ids"]).logits.shape == (2, 7, VOCABULARY)
    assert model.eval()(**inputs).logits.shape == (2, 7, VOCABULARY)


def test_a_resized_vocabulary_and_a_custom_loss_set_later():
    models = twins(build("llama"), fuse_loss=True)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False)
    assert_twins_agree(models, **batch("llama"))
    for model in models:
        model.loss_function = lambda logits, **_: (logits.float() + 1).logsumexp(-1).mean()
    assert_twins_agree(models, **batch("llama"))


def test_a_loss_that_cannot_be_fused_is_reported():
    model = torchweld.accelerate(build("llama"), fuse_loss=True)
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(UserWarning, match="not a cross entropy"):
        model(**batch("llama"))
    assert "not a cross entropy" in torchweld.acceleration_report(model).skipped[""]


def test_trainer_with_gradient_accumulation_follows_the_original(tmp_path):
    pytest.importorskip("accelerate")
    inputs, histories = batch("llama"), []
    rows = [{name: value[index % 2].cpu() for name, value in inputs.items()} for index in range(6)]
    for model in twins(build("llama"), fuse_loss=True):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=3, learning_rate=0.01,
            logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        histories.append([float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry])
    assert histories[0] == pytest.approx(histories[1], abs=2e-3)
    assert histories[0][-1] < histories[0][0]


@on_ranks(2)
def test_ddp_and_fsdp2(group):
    mesh, rank = mesh_of(group), place(group)[0]
    model, original = twins(build("llama"), fuse_loss=True)
    expected = loss_and_gradients(original, **batch("llama"))
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=group)
    actual = loss_and_gradients(replicated, **batch("llama"))
    torch.testing.assert_close(list(actual.values()), list(expected.values()), rtol=2e-4, atol=2e-5)
    for sharded in (model, copy.deepcopy(original)):
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh)
        torchweld.accelerate(sharded, fuse_loss=True)
        with OperatorCalls() as seen:
            actual = loss_and_gradients(sharded, **batch("llama"))
        if requested_backend() == "triton":
            assert {"gated_forward", "norm_forward", "linear_cross_entropy"} <= {call._opname for call in seen.calls}
        for name, _ in original.named_parameters():
            torch.testing.assert_close(actual[name].to_local(), expected[name].chunk(2)[rank], rtol=2e-4, atol=2e-5)
