"""The profiler advises only what would really happen."""

import gc
import weakref

import pytest
import torch
from support import DEVICE
from torch import nn

import torchweld
from torchweld._core import cards
from torchweld._profile.advice import Adviser
from torchweld._profile.attribution import Key, Tally, Totals
from torchweld._profile.marks import Marks, Place


def profiled(model, *args, **kwargs):
    with torchweld.profile() as profile:
        out = model(*args, **kwargs)
        getattr(out, "loss", out).sum().backward()
    return profile


def advised(profile):
    """The kinds of module for which it names `accelerate`."""
    return {row.module_type for row in profile.rows if "accelerate(model)" in row.replacement}


class OddLayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-5

    def forward(self, x):
        return x / (x.abs().mean(-1, keepdim=True) + self.eps) * self.weight


class Scaling(OddLayerNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def hooked(model):
    model[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 8), OddLayerNorm()), set()),
        (lambda: nn.Sequential(nn.Linear(8, 8), Scaling()), {"Scaling"}),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).double(), set()),
        (lambda: Branching(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)), {"LayerNorm"}),
        (lambda: hooked(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))), set()),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Softplus()), {"GELU"}),
    ],
    ids=["unknown formula", "norm by another name", "float64", "unreadable", "hooked", "in part"],
)
def test_accelerate_is_named_where_it_would_fuse(make, expected):
    model = make().to(DEVICE)
    input = torch.ones(4, 8).to(model[0].weight)
    state = torch.get_rng_state()
    assert advised(profiled(model, input)) == expected
    assert torch.equal(state, torch.get_rng_state())
    assert not torchweld.acceleration_report(model).fused


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).to(DEVICE)


def test_a_padded_language_model():
    tokens = torch.ones(2, 8, dtype=torch.int64, device=DEVICE)
    mask = (torch.arange(8) < torch.tensor([[8], [2]])).long().to(DEVICE)
    profile = profiled(llama(), tokens, attention_mask=mask, labels=tokens)
    assert {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"} <= advised(profile)
    assert {"accelerate(model, fuse_loss=True)", "accelerate(model), or functional.rms_norm"} <= {
        row.replacement for row in profile.rows
    }
    assert not any(row.replacement for row in profile.rows if row.flops)
    assert "Padding took 38% of the batches. torchweld.accelerate(model, pack=True)" in str(profile)


def test_another_librarys_transducer_loss():
    with torch.library._scoped_library("speech_library", "DEF") as library:
        library.define("rnnt_loss_forward(Tensor logits) -> Tensor")
        library.impl("rnnt_loss_forward", lambda logits: logits, "CompositeExplicitAutograd")
        with torchweld.profile() as profile:
            torch.ops.speech_library.rnnt_loss_forward(torch.ones(4))
    assert ("speech_library::rnnt_loss_forward", "functional.rnnt_loss") in {
        (r.op, r.replacement) for r in profile.rows
    }


def options_for(width, tallies, unrecorded=None, capability=90, **accelerated):
    """The advice for a made-up timeline of 100 ns on a GPU, and a real stack of layers."""
    blocks = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)) for _ in range(2))
    model, marks = nn.Sequential(*blocks).to(DEVICE), Marks()
    if accelerated:
        torchweld.accelerate(model, **accelerated)
    marks.prospects.note_model("Net", model)
    for index, block in enumerate(model):
        marks.prospects.note_call(block, f"Net.{index}", (torch.ones(1, 2, width, device=DEVICE),), {})
    rows = {Key(Place(path), "aten::mm", "forward"): tally for path, tally in tallies.items()}
    totals = Totals(rows, 0, 100, sum(tally.time for tally in rows.values()))
    with cards.standing_in(cards.KNOWN_CARDS[capability]):
        return " ".join(Adviser(totals, marks.prospects, 1, unrecorded).options())


def test_graphs_are_named_only_if_the_layers_launches_hold_the_gpu_back():
    in_layers, in_loader = ({path: Tally(1, 40, 60)} for path in ("Net.0.1", ""))
    assert "launches for 60% of the time. torchweld.accelerate(model, graphs=True)" in options_for(8, in_layers)
    assert "CapturedStep" in options_for(8, in_loader)
    assert "graphs=True" not in options_for(8, in_layers, graphs=True)
    assert not options_for(8, in_layers, unrecorded=42)


def test_fp8_is_named_only_for_wide_layers_on_a_card_that_has_it():
    products = {"Net.0.1": Tally(1, 100, 0, [(100, 1, {torch.bfloat16: 1})])}
    assert "took 100% of the time. torchweld.accelerate(model, fp8=True)" in options_for(4096, products)
    assert not options_for(4096, products, capability=80)
    assert not options_for(64, products)


def test_a_finished_profile_keeps_no_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(DEVICE)
    profile, weight = profiled(model, torch.ones(4, 8, device=DEVICE)), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert advised(profile)
    assert weight() is None
