"""Trains a small model in each precision mode. With plain bf16 weights, small updates are rounded away.

Usage: python bf16_weights.py [STEPS]
"""

import sys

import torch

import torchweld

MODES = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "bf16, master": (torch.bfloat16, {"precision": "master"}),
    "bf16, remainder": (torch.bfloat16, {"precision": "remainder"}),
    "bf16, remainder, bf16 moments": (torch.bfloat16, {"precision": "remainder", "state_dtype": torch.bfloat16}),
    "bf16, remainder, 8-bit moments": (torch.bfloat16, {"precision": "remainder", "state_dtype": torch.int8}),
    "bf16, stochastic": (torch.bfloat16, {"precision": "stochastic"}),
}


def train(dtype: torch.dtype, options: dict, steps: int) -> tuple[float, float]:
    """The final loss at imitating a random network, and the bytes of weights and state per parameter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    teacher, student = (torchweld.nn.MLP([16, 64, 16], activation="gelu").to(device) for _ in range(2))
    inputs = torch.randn(256, 16).to(device)
    targets = 5 * teacher(inputs).detach()
    params = list(student.to(dtype).parameters())
    optimizer = torchweld.optim.AdamW(params, lr=2e-4, weight_decay=0.0, **options)
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(student(inputs.to(dtype)).float(), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = [value for entry in optimizer.state.values() for value in entry.values() if value.dim()]
    return loss.item(), sum(tensor.nbytes for tensor in params + state) / sum(param.numel() for param in params)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for name, mode in MODES.items():
        final_loss, size = train(*mode, steps)
        print(f"{name:30} loss {final_loss:.4f}  {size:.3g} bytes a parameter")
