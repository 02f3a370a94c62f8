"""Trains a small language model on the source of Python's standard library, with 32-bit and with 8-bit moments.

Usage: python int8_moments.py [STEPS [WIDTH]]
"""

import sys
import sysconfig
from pathlib import Path

import torch
from torch import nn

import torchweld
from torchweld import optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIMIZERS = {
    "AdamW": lambda model, **options: optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1, **options),
    "Muon": lambda model, **options: optim.Muon(
        optim.muon_param_groups(model), lr=2e-3, adjust_lr_fn="match_rms_adamw", **options
    ),
}


class ByteModel(nn.Module):
    """Four transformer layers that predict the next byte. It reads half as many bytes as it is wide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(width // 2, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True) for _ in range(4)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(width // 2))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            hidden = self.bytes(text[:, :-1]) + self.positions
            for layer in self.layers:
                hidden = layer(hidden, self.causal, is_causal=True)
            return nn.functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), text[:, 1:].flatten())


def train(name: str, state_dtype: torch.dtype, steps: int, width: int, seed: int = 0) -> float:
    """The final loss on passages that were held out."""
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    passages = torch.frombuffer(bytearray(source), dtype=torch.uint8).unfold(0, width // 2 + 1, width // 2 + 1)
    held_out, passages = passages[::128].to(DEVICE), passages[torch.arange(len(passages)) % 128 != 0].to(DEVICE)
    torch.manual_seed(seed)
    model = ByteModel(width).to(DEVICE)
    optimizer = OPTIMIZERS[name](model, max_grad_norm=1.0, state_dtype=state_dtype)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / steps))

    @torchweld.CapturedStep
    def step(text: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(text).backward()
        optimizer.step()

    for rows in torch.randint(len(passages), (steps, 32), device=DEVICE):
        step(passages[rows].long())
        schedule.step()
    with torch.no_grad():
        return model(held_out.long()).item()


if __name__ == "__main__":
    steps, width = (
        int(sys.argv[index]) if len(sys.argv) > index else default for index, default in [(1, 1000), (2, 256)]
    )
    for name in OPTIMIZERS:
        for state_dtype in (torch.float32, torch.int8):
            print(f"{name:6} {state_dtype!s:14} loss {train(name, state_dtype, steps, width):.4f}")
