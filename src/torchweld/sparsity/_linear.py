"""A linear layer on sparse tensor cores, and the timing that chooses how it multiplies."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._core.library import Function
from torchweld._core.precision import autocast_dtype
from torchweld._ops.blocksparse.pruning.api import transposed

_TOKEN_MULTIPLE = 8  # cuSPARSELt's.
# cuSPARSELt's default, and the one that is fastest on an H100. A run that tried all the others once never ended.
_ALGORITHMS = 0, 1
_TIMED_CALLS = 4


def sparse_product(input: Tensor, packed: Tensor, bias: Tensor | None, algorithm: int) -> Tensor:
    """`input @ weightᵀ + bias`. cuSPARSELt writes its transpose, which it does up to twice as fast."""
    tokens = input.shape[0]
    padded = F.pad(input, (0, 0, 0, -tokens % _TOKEN_MULTIPLE)) if tokens % _TOKEN_MULTIPLE else input.contiguous()
    if padded.storage_offset() % _TOKEN_MULTIPLE:
        padded = padded.clone()
    out = torch._cslt_sparse_mm(packed, padded.t(), bias=bias, transpose_result=False, alg_id=algorithm)
    return transposed(out, tokens)


class _ForInference(Function):
    """Otherwise a backward pass would end here without a word."""

    @staticmethod
    def forward(_ctx: Any, *arguments: Any) -> Tensor:
        return sparse_product(*arguments)

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> Any:
        raise RuntimeError("a compressed model is for inference and has no gradients: train it before compress")


class SparseLinear(nn.Linear):
    """What `Pruner.compress` turns a linear layer into. Its `weight` is one of torch's semi-structured tensors."""

    _algorithm = 0

    def forward(self, input: Tensor) -> Tensor:
        weight: Any = self.weight
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input must have {self.in_features} features, got shape {tuple(input.shape)}")
        dtype = autocast_dtype(input) or input.dtype
        if dtype != weight.dtype:
            raise TypeError(f"input must have the compressed weight's dtype {weight.dtype}, got {dtype}")
        rows, shape = input.to(dtype).reshape(-1, self.in_features), (*input.shape[:-1], self.out_features)
        if rows.shape[0] == 0:
            return rows.new_empty(shape)
        run = _ForInference.apply if torch.is_grad_enabled() else sparse_product
        return run(rows, weight.packed, self.bias, self._algorithm).view(shape)


class Choice(NamedTuple):
    seconds: float
    algorithm: int


def _seconds(run: Callable[[], object], hides_host: bool) -> float:
    """For one call of several in a row. With `hides_host`, the GPU is kept busy until all have been launched."""
    run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if hides_host:
        torch.cuda._sleep(_TIMED_CALLS * 2**21)
    start.record()
    for _ in range(_TIMED_CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _TIMED_CALLS


def fastest_way(layer: nn.Linear, sparse: Any, tokens: int) -> tuple[Choice, float]:
    """cuSPARSELt's best algorithm for this many tokens, and the dense layer's seconds. Both count the host's time."""
    weight = layer.weight
    with torch.cuda.device(weight.device), torch.autocast(weight.device.type, enabled=False):
        # On zeros a card draws less power, and so runs faster than on any real data.
        input = weight.new_empty(tokens, weight.shape[1]).normal_(generator=torch.Generator(weight.device))
        product = functools.partial(sparse_product, input, sparse.packed, layer.bias)
        best = min(Choice(_seconds(functools.partial(product, one), True), one) for one in _ALGORITHMS)
        seconds = _seconds(functools.partial(product, best.algorithm), False)
        return best._replace(seconds=seconds), _seconds(lambda: F.linear(input, weight, layer.bias), False)


def install(layer: Any, sparse: Tensor, choice: Choice) -> None:
    layer.__class__, layer.weight = SparseLinear, nn.Parameter(sparse, requires_grad=False)
    layer._algorithm = choice.algorithm


def leave_fast_paths(model: nn.Module) -> None:
    """In evaluation, torch's encoder would hand its layers' weights to a kernel that takes only dense ones."""
    for module in model.modules():
        if any(isinstance(part, SparseLinear) for part in module.modules()):
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            elif isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
