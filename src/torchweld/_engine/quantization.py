"""8-bit moments, in plain torch. `quantization_kernels.py` does the same inside the engine's pass.

Each group of 32 values, adjacent in this rank's memory, has its largest magnitude as a bf16 scale. A first moment is
`scale * (code / 127) ** 2` with the int8 code's sign, and a second moment is `scale * (code / 255) ** 4` with a uint8
code. The powers spend the codes finely near the scale, and still reach gradients 16,000 times smaller than the largest.

The largest value always takes the last code, and bf16 is finer than the codes. So moments that are read out in bf16 and
quantized again get the same codes and scales, and a state dict can hold plain moments.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.random import WORD, random_bits

CODE_DTYPES = (torch.int8, torch.uint8)
GROUP = 32
SCALE_DTYPE = torch.bfloat16
# The root of a second moment at this code is a first moment's smallest step, so no rounding can blow their ratio up.
LEAST_UNSIGNED_CODE = 2
# Below this scale, the smallest code would stand for a subnormal number.
LEAST_SCALE = 2.0**-90
NOISE_BITS = 10
NOISE_STREAM = 7
GOLDEN_RATIO = 0x9E3779B9


def scale_name(name: str) -> str:
    return f"{name}_scale"


def group_count(size: int) -> int:
    return -(-size // GROUP)


def _memory_order(codes: Tensor) -> list[int]:
    return sorted(range(codes.dim()), key=codes.stride, reverse=True)


def _grouped(values: Tensor, codes: Tensor) -> Tensor:
    flat = values.permute(_memory_order(codes)).flatten().float()
    return F.pad(flat, (0, -len(flat) % GROUP)).view(-1, GROUP)


def _ungrouped(groups: Tensor, codes: Tensor) -> Tensor:
    order = _memory_order(codes)
    values = groups.flatten()[: codes.numel()].view([codes.shape[axis] for axis in order])
    return values.permute([order.index(axis) for axis in range(codes.dim())])


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 moments."""
    groups, scale = _grouped(codes, codes), scales.float()[:, None]
    if codes.dtype == torch.int8:
        return _ungrouped(groups.mul_(groups.abs()).mul_(scale * (1 / 127**2)), codes)
    return _ungrouped(groups.square_().square_().mul_(scale * (1 / 255**4)), codes)


def _noise(count: int, offset: Tensor, bits: int) -> Tensor:
    """Steps of the golden ratio from a random offset. Each value is uniform, and independent of the last step's."""
    return ((torch.arange(count, device=offset.device) * GOLDEN_RATIO + offset & WORD) >> (32 - bits)).int()


def quantize(values: Tensor, like: Tensor, seed: Tensor | None = None, index: int = 0) -> tuple[Tensor, Tensor]:
    """Codes for the tensor of codes `like`, and their scales. With a seed, moment `index` is rounded stochastically."""
    groups = _grouped(values, like)
    largest = groups.abs().amax(1, keepdim=True)
    noise: Tensor | int = 1 << (NOISE_BITS - 1)
    carry: Tensor | int = 0x8000
    if seed is not None:
        low, high = random_bits(seed, 1, 8, NOISE_STREAM)[0, 2 * index : 2 * index + 2]
        noise = _noise(groups.numel(), low + (high << 16), NOISE_BITS).view_as(groups)
        carry = _noise(len(groups), low << 16, 16)[:, None]
    too_small = largest < LEAST_SCALE
    root = (groups.abs() * torch.where(too_small, 0.0, 1 / largest)).sqrt_()
    if like.dtype == torch.int8:
        levels, scale = root.copysign_(groups) * 127, torch.where(too_small, 0.0, largest)
    else:
        least = torch.where(too_small, largest.sign(), LEAST_UNSIGNED_CODE / 255)
        levels, scale = root.sqrt_().fmax(least) * 255, torch.where(too_small, least * LEAST_SCALE, largest)
    codes = (levels.mul_(1 << NOISE_BITS).round_().int() + noise) >> NOISE_BITS
    rounded = ((scale.view(torch.int32) + carry) & -65536).view(torch.float32)
    return _ungrouped(codes.to(like.dtype), like), torch.where(scale.isnan(), scale, rounded).flatten().to(SCALE_DTYPE)
