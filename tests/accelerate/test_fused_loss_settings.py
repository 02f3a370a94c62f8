"""The fused loss stays on wherever users put a model, and the model stays what other tools take it for."""

import copy
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_loss_support import (
    CLASSES,
    Shapes,
    assert_close,
    assert_fused,
    attached,
    batch,
    build,
    our_warnings,
    results,
    transformers,
    twins,
)
from rank_support import mesh_of, on_ranks, whole
from support import DEVICE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torchweld._accelerate import loss

ADAPTERS = {
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "lora": {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 5},
}


def adapted(model, kind):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **ADAPTERS[kind])
    return peft.get_peft_model(model, config)


def test_it_runs_nothing_changes_no_layer_and_can_be_undone():
    model = build()
    classes, signature = [type(module) for module in model.modules()], inspect.signature(model.forward)
    with Shapes() as shapes:
        attached(attached(model))
    assert not shapes.seen
    assert [type(module) for module in model.modules()][1:] == classes[1:]
    assert inspect.signature(model.forward) == signature
    loss.detach(model)
    assert ([type(module) for module in model.modules()], loss.status(model)) == (classes, {})
    assert not model.lm_head._forward_pre_hooks
    assert model(**batch()).logits.shape == (2, 7, CLASSES)


def test_copies_and_saved_models_are_fused_and_independent():
    (model, original), file = twins("bert"), io.BytesIO()
    results(model, **batch())
    torch.save(model, file)
    file.seek(0)
    clones = copy.deepcopy(model), torch.load(file, weights_only=False)
    torch.nn.init.zeros_(model.cls.predictions.decoder.weight)
    for clone in clones:
        assert_fused([clone, original], **batch())


def test_a_model_made_on_the_meta_device():
    original = build()
    with torch.device("meta"), our_warnings() as warned:
        model = attached(type(original)(original.config))
    assert (warned, loss.status(model)) == ([], {"": None})
    model.to_empty(device=DEVICE).load_state_dict(original.state_dict())
    model.model.rotary_emb = original.model.rotary_emb
    assert_fused([model, original], **batch())


def test_a_pretrained_model_left_in_eval_mode(tmp_path):
    model, original = twins()
    model.save_pretrained(tmp_path)
    model = attached(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE))
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert_fused([model, original.eval()], **batch())
    expected = original(**batch()).logits
    with our_warnings() as warned:
        read, unread = model(**batch()).logits, model(**batch()).logits
        assert_close(read.clone(), expected)
        with torch.no_grad():
            assert type(model(**batch()).logits) is torch.Tensor
        tokens = [each.generate(batch()["input_ids"], max_new_tokens=2, do_sample=False) for each in (model, original)]
    assert not warned
    assert_close(*tokens)
    model.lm_head.weight.data.zero_()
    assert_close(unread.clone(), expected)


def test_another_thread_gets_its_logits_during_a_step():
    (model, original), found = twins(), []

    def evaluate(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(torch.no_grad()(model), **batch()).result().logits)

    handle = model.model.norm.register_forward_hook(evaluate)
    assert model(**batch()).logits is None
    assert type(found[0]) is torch.Tensor
    assert_close(found[0], original(**batch()).logits)


def test_a_replica_uses_its_own_weights():
    model, original = twins()
    replica = model._replicate_for_data_parallel()
    replica.lm_head = model.lm_head._replicate_for_data_parallel()
    replica.lm_head.weight, replica.lm_head.bias = 2 * model.lm_head.weight, None
    original.lm_head.weight.data *= 2
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(replica, **batch()).result()
    assert output.logits is None
    assert_close(output.loss, original(**batch()).loss)


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("attached_first", [False, True])
def test_peft_on_the_output_layer(kind, attached_first):
    model, original = twins()
    model = adapted(model, kind) if attached_first else attached(adapted(copy.deepcopy(original), kind))
    models = model, adapted(original, kind)
    assert_fused(models, **batch())
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_close(*(each(**batch()).loss for each in models))


@pytest.mark.parametrize("attached_first", [False, True])
def test_dispatch_hooks(attached_first):
    hooks = pytest.importorskip("accelerate.hooks")
    original = build()
    model = attached(copy.deepcopy(original)) if attached_first else copy.deepcopy(original)
    for module in (model, model.lm_head):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(DEVICE, io_same_device=module is model))
    assert_fused([attached(model), original], **batch())
    hooks.remove_hook_from_module(model, recurse=True)
    assert_fused([model, original], **batch())


@pytest.mark.parametrize("attached_first", [False, True])
def test_the_wrapper_of_mixed_precision(attached_first):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = attached(accelerator.prepare(attached(build()) if attached_first else build()))
    assert "labels" in inspect.signature(model.forward).parameters
    assert model(**batch()).logits is None
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch()).logits is None


def test_trainers_label_smoothing_takes_the_logits_and_is_said(tmp_path):
    pytest.importorskip("accelerate")
    options = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, report_to=[])
    with our_warnings() as warned:
        assert_close(*(transformers.Trainer(model, options).compute_loss(model, batch()) for model in twins()))
    assert len(warned) == 1
    assert "with no labels" in warned[0]


def compiled_results(model, lengths=(7,), backend=None, **options):
    """The results at the last length, and whether any graph holds a product as wide as the logits."""
    wide = []

    def watching(graph, inputs):
        linears = [
            node.meta["example_value"] for node in graph.graph.nodes if node.target is torch.nn.functional.linear
        ]
        wide.extend(each.dim() == 3 and each.shape[-1] == CLASSES for each in linears)
        return graph if backend is None else torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=watching, **options)
    found = [results(compiled, **batch(length=length)) for length in lengths]
    assert wide
    return found[-1], any(wide)


@pytest.mark.parametrize(
    ("family", "lengths", "compiler"),
    [
        ("lora", (7,), None),
        pytest.param("capped", (7, 9), "aot_eager", marks=pytest.mark.full),
        pytest.param("saved", (7,), None, marks=pytest.mark.full),
        pytest.param("tied", (7, 9), "inductor", marks=pytest.mark.gpu),
    ],
)
def test_torch_compile_takes_it_in_one_graph(family, lengths, compiler):
    models = [adapted(model, family) for model in twins()] if family in ADAPTERS else twins(family)
    with our_warnings() as warned:
        actual, has_logits = compiled_results(models[0], lengths, compiler, fullgraph=True)
    assert (warned, has_logits, set(loss.status(models[0]).values())) == ([], False, {None})
    assert_close(actual, results(models[1], **batch(length=lengths[-1])))


@pytest.mark.parametrize(
    ("family", "fullgraph"),
    [
        ("bert", False),
        pytest.param("bert", True, marks=pytest.mark.full),
        pytest.param("bart", False, marks=pytest.mark.full),
        pytest.param("llama", False, marks=pytest.mark.full),
        pytest.param("llama", True, marks=pytest.mark.full),
    ],
)
def test_torch_compile_where_it_takes_a_graph_break(family, fullgraph):
    models = twins(family)
    for model in models if family == "llama" else ():
        model.lm_head.register_forward_hook(lambda layer, args, out: out / 2 if torch.is_tensor(out) else out)
    with our_warnings() as warned:
        actual, has_logits = compiled_results(models[0], fullgraph=fullgraph)
    assert (len(warned), has_logits) == (fullgraph, fullgraph), warned
    assert (loss.status(models[0])[""] is None) != fullgraph
    assert_close(actual, results(models[1], **batch()))


@pytest.mark.full
def test_torch_compile_in_eval_mode_and_of_the_loss_alone():
    model, original = twins()
    expected = results(original, **batch())
    with our_warnings() as warned:
        actual, has_logits = compiled_results(model.eval())
        model.train().loss_function = torch.compile(model.loss_function, backend="eager")
        assert_close([actual, results(model, **batch())], [expected, expected])
    assert (warned, has_logits) == ([], False)


def sharded(model, mesh, tail, reshard, **options):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    fully_shard([model.get_submodule(name) for name in tail], mesh=mesh, reshard_after_forward=reshard, **options)
    return fully_shard(model, mesh=mesh, **options)


@on_ranks(2, pytest.param(1, marks=pytest.mark.gpu))
def test_ddp_and_fsdp2(group):
    mesh = mesh_of(group)
    model, original = twins()
    replicated = torch.nn.parallel.DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    assert_fused([replicated, original], **batch())
    for family, tail, reshard, training in (
        ("llama", ["lm_head"], True, True),
        ("llama", ["model.norm", "lm_head"], True, False),
        ("llama", ["model.norm", "lm_head"], False, True),
        ("tied", ["model.norm", "model.embed_tokens", "lm_head"], False, True),
    ):
        original = build(family)
        model = copy.deepcopy(original).train(training)
        model = attached(sharded(model if reshard else attached(model), mesh, tail, reshard))
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, original)]
        for _ in range(2):
            with our_warnings() as warned:
                actual = results(model, **batch())
            assert (warned, loss.status(model)) == ([], {"": None})
            assert_close([whole(each) for each in actual], results(original, **batch()))
            for optimizer in optimizers:
                optimizer.step()

    # Logits that are needed after all are computed once the weight has been resharded.
    models = [
        sharded(model, mesh, ["lm_head"], True, mp_policy=MixedPrecisionPolicy(torch.float16)) for model in twins()
    ]
    assert models[0](**batch()).logits is None
    for model in models:
        model.loss_function = lambda logits, **_: logits.float().square().mean()
    with our_warnings() as warned:
        assert_close(*([whole(each) for each in results(model, **batch())] for model in models))
    assert len(warned) == 1
