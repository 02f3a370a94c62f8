"""Measures what each recompute option of `TransformerLayer` saves on a GPU, for one BERT-large layer."""

import sys

import torch

import torchweld

OPTIONS = [{}, {"recompute_norm": True}, {"recompute_activation": True}]


def kept_mebibytes(layer: torch.nn.Module) -> float:
    """What stays allocated after the forward of one more layer in a stack."""
    hidden = layer(torch.randn(16, 512, 1024, device="cuda", dtype=torch.float16, requires_grad=True))
    before = torch.cuda.memory_allocated()
    hidden = layer(hidden)
    return (torch.cuda.memory_allocated() - before) / 2**20


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This example measures GPU memory, and torch finds no GPU.")
    shape = {"d_model": 1024, "nhead": 16, "dim_feedforward": 4096, "activation": "gelu"}
    shape |= {"batch_first": True, "norm_first": True, "device": "cuda", "dtype": torch.float16}
    plain = torch.nn.TransformerEncoderLayer(**shape)
    plain.dropout.p = 0.0  # BERT has no dropout after the activation.
    print(f"torch: {kept_mebibytes(plain):.0f} MiB")
    for options in [*OPTIONS, OPTIONS[1] | OPTIONS[2]]:
        layer = torchweld.nn.TransformerLayer(**shape, activation_dropout=0.0, **options)
        print(f"torchweld {options}: {kept_mebibytes(layer):.0f} MiB")
