"""timm, transformers and megatron-core train on the adapters as they do with no Apex installed."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import programs
import pytest
import torch
from processes import CONTEXT

import apex

SOURCE = Path(apex.__file__).parents[1]
EXTENSIONS = [file.stem for file in SOURCE.glob("*.py") if file.stem.endswith(("_C", "_cuda"))]


def _run_all(with_apex):
    """The curves, and for each program the functions of the adapters that it called."""
    os.environ.update(TORCHWELD_BACKEND="auto", HF_HUB_OFFLINE="1", USE_FLAX="0", USE_TF="0")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch.autograd.set_multithreading_enabled(False)  # So that the trace function sees backward too.
    if not with_apex:
        sys.modules.update(dict.fromkeys(["apex", *EXTENSIONS]))
    curves, reached = {}, {}
    for program in programs.PROGRAMS:
        codes = set()
        sys.settrace((lambda frame, *_, seen=codes: seen.add(frame.f_code)) if with_apex else None)
        curves |= program(with_apex)
        sys.settrace(None)
        ours = [code for code in codes if code.co_filename.startswith(str(SOURCE))]
        reached[program.__name__] = {f"{Path(code.co_filename).stem}.{code.co_qualname}" for code in ours}
    return curves, reached


@pytest.fixture(scope="module")
def runs():
    with ProcessPoolExecutor(2, CONTEXT, max_tasks_per_child=1) as pool:
        return list(pool.map(_run_all, (True, False)))


# fp32 runs differ by rounding alone. The 16-bit ones get a few of their own roundings.
@pytest.mark.parametrize(
    ("name", "plain", "tolerance"),
    [
        *((name, name, 1e-4) for name in (*programs.TIMM_RUNS, "t5", "gpt-fp32", "gpt-fp32-norms")),
        ("t5-resumed", "t5", 1e-4),
        ("t5-O1", "t5", 4 * 2**-11),
        ("t5-O2", "t5", 4 * 2**-11),
        *((name, name, 2**-8) for name in ("gpt-bf16", "gpt-wide")),
        ("gpt-wide-norms", "gpt-wide-norms", 4 * 2**-8),
    ],
)
def test_the_curve_is_that_of_a_run_with_no_apex(name, plain, tolerance, runs):
    actual, expected = runs[0][0][name], runs[1][0][plain]
    assert len(actual) >= 3 and actual == pytest.approx(expected[: len(actual)], rel=tolerance)
    assert name.endswith("norms") or actual[-1] < 0.95 * actual[0]


REACHED = {
    "timm_models": [
        "fused_layer_norm.fused_layer_norm_affine",
        "fused_layer_norm.fused_rms_norm_affine",
        "fused_adam.FusedAdam.step",
        "fused_sgd.FusedSGD.step",
        "fused_lamb.FusedLAMB.step",
        "fused_novograd.FusedNovoGrad.step",
    ],
    "t5_trainer": [
        "fused_layer_norm.FusedRMSNorm.forward",
        "fused_adam.FusedAdam.step",
        "_base.ListOptimizer.load_state_dict",
        "handle.scale_loss",
        "_masters.swap_in_master",
    ],
    "megatron_gpt": [
        "scaled_upper_triang_masked_softmax_cuda.forward",
        "scaled_softmax_cuda.backward",
        "fused_layer_norm.FusedLayerNormAffineFunction.forward",
        "layer_norm.FastLayerNormFN.forward",
        "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32",
        "fused_adam.FusedAdam.step",
        "amp_C.multi_tensor_l2norm",
        "amp_C.multi_tensor_scale",
    ],
}


@pytest.mark.parametrize("program", REACHED)
def test_the_program_really_took_apexs_paths(program, runs):
    assert set(REACHED[program]) - runs[0][1][program] == set()
