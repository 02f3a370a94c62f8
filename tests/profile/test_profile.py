"""`torchweld.profile` and `torchweld profile`."""

import collections
import contextlib
import csv
import gzip
import json
import sys
from unittest.mock import Mock

import pytest
import torch
from command_support import assert_one_line_error, invoke
from support import DEVICE
from torch import nn
from torch.autograd import DeviceType
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchweld
from torchweld._profile.attribution import attribute
from torchweld._profile.events import Call, DeviceWork, read_calls
from torchweld._profile.marks import Marks


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, n * width), nn.GELU()) for n in (1, 2))
        self.norm = nn.LayerNorm(2 * width)

    def forward(self, x):
        return self.norm(self.blocks[1](self.blocks[0](x)))


def train(model, optimizer, steps, shape=(4, 8)):
    x = torch.ones(shape, device=DEVICE, dtype=next(model.parameters()).dtype)
    for _ in range(steps):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def rows_of(profile, **wanted):
    return [row for row in profile.rows if all(getattr(row, name) == value for name, value in wanted.items())]


def total(profile, column, **wanted):
    return sum(getattr(row, column) or 0 for row in rows_of(profile, **wanted))


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_backward_goes_to_the_module_whose_forward_made_it():
    model = Net().to(DEVICE)
    with torchweld.profile() as profile:
        train(model, torch.optim.AdamW(model.parameters()), 2)
    first, second = 2 * 4 * 8 * 8, 2 * 4 * 8 * 16
    assert {(row.module, row.phase): row.flops for row in profile.rows if row.flops} == {
        ("Net.blocks.0.0", "forward"): 2 * first,
        ("Net.blocks.0.0", "backward"): 2 * first,  # The input wants no gradient.
        ("Net.blocks.1.0", "forward"): 2 * second,
        ("Net.blocks.1.0", "backward"): 4 * second,
    }
    [gelu] = rows_of(profile, module="Net.blocks.1.1", op="aten::gelu_backward")
    assert (gelu.module_type, gelu.phase, gelu.calls, gelu.bytes) == ("GELU", "backward", 2, 2 * 3 * 4 * 16 * 4)
    assert {row.module for row in rows_of(profile, phase="optimizer")} == {"AdamW"}
    assert "over 2 optimizer steps" in str(profile)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_and_accumulating_count_as_the_modules_backward(reentrant):
    layer = nn.Linear(8, 8, bias=False).to(DEVICE)
    model, x = nn.Sequential(layer, nn.Tanh()), torch.ones(4, 8, device=DEVICE, requires_grad=True)
    layer.weight.grad = torch.zeros_like(layer.weight)
    with torchweld.profile() as profile:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert total(profile, "flops", module="Sequential.0", phase="backward") == 3 * 2 * 4 * 8 * 8
    assert total(profile, "bytes", module="Sequential.0", op="aten::add_") == 3 * layer.weight.nbytes


def test_two_models_of_a_class_are_told_apart_and_passing_modules_are_not():
    class Caller(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)

    models, x = [nn.Linear(8, 8).to(DEVICE) for _ in range(2)], torch.ones(4, 8, device=DEVICE)
    with torchweld.profile() as profile:
        for model in models * 2:
            Caller()(model(x))
    assert {row.module for row in profile.rows} == {"Linear", "Linear#2", "Caller"}


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=2), nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1)],
    ids=["plain", "transposed"],
)
def test_a_convolutions_cost(layer):
    layer, x = layer.to(DEVICE), torch.randn(2, 4, 9, 8, device=DEVICE, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    with torchweld.profile() as profile:
        (out := layer(x)).sum().backward()
    assert total(profile, "flops") == counter.get_total_flops()
    assert total(profile, "bytes", op="aten::convolution") == x.nbytes + layer.weight.nbytes + out.nbytes


def test_causal_attention_counts_the_pairs_that_it_sees():
    query = torch.randn(2, 3, 16, 8, device=DEVICE, requires_grad=True)
    with torchweld.profile() as profile:
        nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    product = 2 * (2 * 3) * (16 * 17 // 2) * 8
    assert [total(profile, "flops", phase=phase) for phase in ("forward", "backward")] == [2 * product, 5 * product]


def test_bytes_of_broadcasts_casts_and_long_lists():
    x, row = torch.ones(4, 8, device=DEVICE), torch.ones(8, device=DEVICE)
    tensors = [x.clone() for _ in range(40)]
    with torchweld.profile() as profile:
        x * row.expand(4, 8), x + x, x.half(), x > 0, torch._foreach_sqrt_(tensors)
    sizes = {op: total(profile, "bytes", op=f"aten::{op}") for op in ("mul", "add", "copy_", "gt", "_foreach_sqrt_")}
    assert sizes == {"mul": 128 + 32 + 128, "add": 256, "copy_": 128 + 64, "gt": 128 + 32, "_foreach_sqrt_": 40 * 256}


def test_a_sparse_gradient_is_no_obstacle():
    table = nn.Embedding(10, 4, sparse=True).to(DEVICE)
    with torchweld.profile() as profile:
        table(torch.tensor([1, 2], device=DEVICE)).sum().backward()
        torch.optim.SparseAdam(table.parameters()).step()
    assert {row.replacement for row in rows_of(profile, phase="optimizer")} - {""} == {"optim.SparseAdam"}


@pytest.mark.kernels
def test_our_ops_and_optimizers_show_with_their_bytes_and_only_in_our_profile():
    model = nn.Sequential(torchweld.nn.SwiGLU())
    x = torch.randn(4, 16, device=DEVICE, requires_grad=True)
    optimizer = torchweld.optim.AdamW([x], max_grad_norm=1.0)

    def step():
        model(x).backward(torch.ones(4, 8, device=DEVICE))
        optimizer.step()

    with torchweld.profile() as profile:
        step()
    ours = {(row.module, row.phase, row.op): row.bytes for row in profile.rows if row.op.startswith("torchweld::")}
    assert ours == {
        ("Sequential.0", "forward", "torchweld::gated_forward"): 1.5 * x.nbytes,
        ("Sequential.0", "backward", "torchweld::gated_backward"): 2.5 * x.nbytes,
        ("AdamW", "optimizer", "torchweld::square_gradient"): x.nbytes,
        ("AdamW", "optimizer", "torchweld::count_step"): 8,
        ("AdamW", "optimizer", "torchweld::adam"): 7 * x.nbytes,
    }
    assert not any(row.replacement for row in profile.rows)
    with torch.autograd.profiler.profile(use_kineto=True) as plain:
        step()
    assert not [event.name for event in plain.function_events if event.name.startswith(("torchweld::", "Sequential"))]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "passes"),
    [("SGD", 3), ("Adagrad", 5), ("LAMB", 10), ("NovoGrad", 6), ("Adafactor", None), ("SparseSGD", None)],
)
def test_every_kind_of_optimizer_kernel_has_its_bytes(name, passes):
    param = torch.randn(32, 32, device=DEVICE, requires_grad=True)
    param.grad = torch.randn_like(param).to_sparse(1) if name == "SparseSGD" else torch.randn_like(param)
    with torchweld.profile() as profile:
        getattr(torchweld.optim, name)([param]).step()
    sizes = [row.bytes for row in profile.rows if row.op.startswith("torchweld::")]
    assert all(sizes)
    assert sum(sizes) // param.nbytes == passes if passes else sum(sizes) >= 3 * param.nbytes


@pytest.mark.kernels
def test_products_inside_our_ops_are_counted_once():
    x, weight = (torch.randn(rows, 16, device=DEVICE, requires_grad=True) for rows in (9, 64))
    with torchweld.profile() as profile:
        torchweld.functional.linear_cross_entropy(x, weight, torch.arange(9, device=DEVICE)).backward()
    assert total(profile, "flops") == total(profile, "flops", op="torchweld::linear_cross_entropy") == 6 * 9 * 16 * 64


@pytest.mark.kernels
def test_advice_and_that_profiling_leaves_a_model_fused():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8)).to(DEVICE)
    with torchweld.profile() as before:
        train(model, torch.optim.SGD(model.parameters()), 1)
    assert {row.replacement for row in before.rows} == {
        "",
        "accelerate(model), or functional.bias_activation",
        "accelerate(model), or functional.layer_norm",
        "optim.SGD",
    }
    torchweld.accelerate(model)
    with torchweld.profile() as after:
        train(model, torchweld.optim.SGD(model.parameters()), 1)
    assert {"torchweld::pointwise_forward", "torchweld::norm_backward"} <= {row.op for row in after.rows}
    assert not any(row.replacement for row in after.rows)


def test_skip_and_steps_count_whole_steps_of_several_optimizers():
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()

    model = Net().to(DEVICE)
    optimizers = (
        torch.optim.SGD(model.norm.parameters(), foreach=False),
        Twice(model.blocks.parameters(), foreach=False),
    )
    with torchweld.profile(skip=2, steps=3) as profile:
        for rows in range(1, 8):
            model(torch.ones(rows, 8, device=DEVICE)).sum().backward()
            for optimizer in reversed(optimizers):
                optimizer.step()
    assert total(profile, "flops", module="Net.blocks.0.0", phase="forward") == (3 + 4 + 5) * 2 * 8 * 8
    updates = {name: total(profile, "calls", module=name, op="aten::add_") for name in ("SGD", "Twice")}
    assert updates == {"SGD": 3 * 2, "Twice": 3 * 4}


def test_a_block_that_ends_before_the_recording_says_so():
    with torchweld.profile(skip=3) as profile:
        torch.ones(3)
    assert profile.rows == []
    assert "after 3 optimizer steps, and there were 0" in str(profile)


@pytest.mark.parametrize(("form", "inside"), [("wrapper", True), ("in place", False), ("function", False)])
def test_compiled_code_is_neither_broken_nor_compiled_again(form, inside, recwarn):
    graphs, model = [], Net().to(DEVICE)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    if form == "in place":
        model.compile(backend=backend, fullgraph=True)
        run = model
    else:
        run = torch.compile(model if form == "wrapper" else lambda x: model(x), backend=backend, fullgraph=True)
    x = torch.ones(4, 8, device=DEVICE)
    for profiled in (inside, not inside, True):
        with torchweld.profile() if profiled else contextlib.nullcontext() as profile:
            run(x).sum().backward()
    assert len(graphs) == 1
    assert form != "wrapper" or {row.module for row in profile.rows if row.flops} == {"Net"}
    assert total(profile, "flops", phase="forward") == 2 * 4 * 8 * 24
    assert not [warning for warning in recwarn if "hook" in str(warning.message)]


def test_an_exception_keeps_the_results_and_leaves_torch_as_it_was(tmp_path):
    model = Net().to(DEVICE)
    with pytest.raises(KeyboardInterrupt), torchweld.profile(trace=tmp_path / "trace.json.gz") as profile:
        model(torch.ones(4, 8, device=DEVICE))
        raise KeyboardInterrupt
    assert rows_of(profile, module="Net.norm")
    trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
    assert "Net.norm" in {event["name"] for event in trace["traceEvents"]}
    assert nn.Module._compiled_call_impl is None
    assert not torch.autograd._profiler_enabled()


def test_names_stay_text(tmp_path):
    names = ["=1+1", "-2", "@SUM(A1)", "1e5", "007", "Dec1", "TRUE", '[bold]a",b:smile:\x1b[2J\né', "Decoder1"]
    with torchweld.profile(csv=tmp_path / "rows.csv", trace=tmp_path / "trace.json") as profile:
        for name in names:
            type(name, (nn.Tanh,), {})()(torch.ones(2, device=DEVICE))
    written = {row["module"] for row in read_csv(tmp_path / "rows.csv")} - {""}
    assert written == {f"'{name}" for name in names[:-1]} | {"Decoder1"}
    assert r'[bold]a",b:smile:\x1b[2J\né' in str(profile)
    assert json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]


def test_misuse_is_refused(tmp_path):
    with pytest.raises(ValueError, match="steps must be at least 1"):
        torchweld.profile(steps=0)
    with pytest.raises(TypeError, match="skip must be an int"):
        torchweld.profile(skip=1.5)
    with pytest.raises(ValueError, match="a file each"):
        torchweld.profile(csv=tmp_path / "out", trace=tmp_path / "out")
    with torchweld.profile() as profile:
        with pytest.raises(RuntimeError, match="already running"), torchweld.profile():
            pass
        with pytest.raises(RuntimeError, match="no results until"):
            _ = profile.rows
    with pytest.raises(RuntimeError, match="records once"), profile:
        pass
    assert not list(tmp_path.iterdir())


def test_ranks_write_files_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with torchweld.profile(csv=tmp_path / "rows.csv"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["rows.rank3.csv"]


def test_only_a_gap_before_a_late_launch_is_a_wait():
    def launch(name, launched, start, end):
        return Call(name, launched - 1, launched, work=[DeviceWork("kernel", start, end, 0, launched)])

    calls = [launch("first", 5, 10, 20), launch("queued", 8, 22, 40), launch("beside", 9, 30, 35)]
    totals = attribute([*calls, launch("late", 60, 65, 70)], Marks(), set())
    times = {key.op: (tally.time, tally.wait) for key, tally in totals.tallies.items()}
    assert times == {"first": (10, 0), "queued": (18, 0), "beside": (5, 0), "late": (5, 25)}
    assert (totals.span, totals.busy) == (60, 33)


def test_a_kernel_with_no_link_goes_to_the_op_of_its_launch():
    def event(name, device, linked):
        answers = {"name": name, "device_type": device, "linked_correlation_id": linked, "correlation_id": -1}
        answers |= {"start_ns": 1, "end_ns": 2, "is_user_annotation": False}
        return Mock(**{f"{method}.return_value": answer for method, answer in answers.items()})

    with torch.autograd.profiler.profile(use_kineto=True) as plain:
        torch.empty(1)
    [op] = (recorded for recorded in plain.kineto_results.events() if recorded.name() == "aten::empty")
    added = event("cudaLaunchKernel", DeviceType.CPU, op.correlation_id()), event("kernel", DeviceType.CUDA, 0)
    results = Mock(events=lambda: [op, *added], experimental_event_tree=plain.kineto_results.experimental_event_tree)
    assert [(call.name, len(call.work)) for call in read_calls(results)] == [("aten::empty", 1)]


def test_calls_that_the_tree_lacks_keep_their_nesting():
    with torch.autograd.profiler.profile(use_kineto=True) as plain:
        torch.ones(1), torch.ones(1)
    whole = read_calls(plain.kineto_results)
    flat = read_calls(Mock(events=plain.kineto_results.events, experimental_event_tree=list))
    nestings = [[(call.name, call.parent and call.parent.start) for call in calls] for calls in (whole, flat)]
    assert nestings[0] == nestings[1]
    assert any(call.parent for call in flat)


TRAINING = f"""
import torch
model = torch.nn.Linear(8, 8, device="{DEVICE}")
optimizer = torch.optim.SGD(model.parameters())
def train(steps):
    for step in range(steps):
        try:
            model(torch.ones(4, 8, device="{DEVICE}")).sum().backward()
            optimizer.step()
        except Exception:
            pass
"""


def profile_script(tmp_path, ending, *options, arguments=()):
    (script := tmp_path / "my script.py").write_text(TRAINING + ending, encoding="utf-8-sig", newline="\r\n")
    result = invoke("profile", "--csv", tmp_path / "rows.csv", *options, script, *arguments)
    return result, sum(int(row["calls"]) for row in read_csv(tmp_path / "rows.csv") if row["op"] == "aten::addmm")


def test_a_script_runs_as_under_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "beside_the_script.py").write_text("")
    ending = """
import beside_the_script, os, pickle, sys
print(__name__, sys.argv[1:], os.path.basename(__file__), pickle.loads(pickle.dumps(train)) is train)
os.chdir("..")
train(1)
"""
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    result, calls = profile_script(tmp_path, ending, "--trace", "t.json", arguments=["--steps", "a b", "--", "--help"])
    assert (result.exit_code, calls) == (0, 1)
    assert "__main__ ['--steps', 'a b', '--', '--help'] my script.py True" in result.stdout
    assert ("these are CPU times" in result.stdout) == (DEVICE.type == "cpu")
    assert (tmp_path / "t.json").exists()
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("raise SystemExit(7)", 7, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("from signal import *\ntry: raise_signal(SIGTERM)\nfinally: raise_signal(SIGINT)", 143, ""),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 143, ""),
    ],
)
def test_the_report_outlives_any_end_of_the_script(tmp_path, ending, code, message):
    result, calls = profile_script(tmp_path, f"train(3)\n{ending}")
    assert (result.exit_code, calls) == (code, 2)
    assert "Linear" in result.stdout
    assert message in result.stderr
    assert "_profile/script.py" not in result.stderr


@pytest.mark.parametrize(
    ("options", "recorded", "ran_on"),
    [([], 10, True), (["--steps", 2], 2, False), (["--skip", 0, "--steps", 3], 3, False), (["--skip", 12], 3, True)],
)
def test_a_long_script_is_recorded_in_part(tmp_path, options, recorded, ran_on):
    result, calls = profile_script(tmp_path, "train(15); print('ran on')", *options)
    assert (result.exit_code, calls, "ran on" in result.stdout) == (0, recorded, ran_on)
    assert result.stdout.count("Module ") == 1


def test_bad_paths_are_refused_before_the_script_runs(tmp_path):
    (script := tmp_path / "script.py").write_text(source := "print('ran')")
    for arguments, message in [
        ([tmp_path / "missing.py"], "cannot read the script"),
        (["--csv", tmp_path / "missing" / "rows.csv", script], "folder that exists"),
        (["--trace", tmp_path, script], "folder that exists"),
        (["--trace", tmp_path / ("x" * 300), script], "too long"),
        (["--csv", script, script], "overwrite the script"),
    ]:
        result = invoke("profile", *arguments)
        assert_one_line_error(result, message)
        assert not result.stdout
    assert script.read_text() == source


@pytest.mark.gpu
def test_every_kernel_is_charged_once_and_rated(tmp_path):
    model = torchweld.accelerate(Net(1024).to("cuda", torch.bfloat16))
    optimizer = torchweld.optim.AdamW(model.parameters())
    with torchweld.profile(skip=1, trace=tmp_path / "trace.json") as profile:
        train(model, optimizer, 3, (8192, 1024))
    durations = collections.Counter()
    for event in json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]:
        durations[event.get("cat")] += event.get("dur", 0)
    on_gpu = durations["kernel"] + durations["gpu_memcpy"] + durations["gpu_memset"]
    assert total(profile, "time_us") == pytest.approx(on_gpu, rel=1e-3)
    for op, module in (("norm_forward", "Net"), ("norm_backward", "Net"), ("adam", "AdamW")):
        [row] = rows_of(profile, op=f"torchweld::{op}")
        assert (row.module, row.calls) == (module, 2)
        assert row.time_us > 0 and row.share_of_limit > 0
    assert "TFLOP/s in bfloat16" in str(profile)


@pytest.mark.gpu
def test_replays_of_a_captured_step_count_as_steps():
    model = Net().cuda()
    optimizer = torchweld.optim.AdamW(model.parameters())
    step = torchweld.CapturedStep(lambda: train(model, optimizer, 1))
    with torchweld.profile(skip=3, steps=2) as profile:
        for _ in range(7):
            step()
    [row] = rows_of(profile, op="CUDA graph replay")
    assert row.calls == 2 and row.time_us > 0
