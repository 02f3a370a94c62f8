"""Converts weights from and to those of OpenAI's blocksparse. Every function takes tensors or NumPy arrays.

There, a layout is `[in blocks, out blocks]`, a block is `[in, out]`, and blocks are stored in Morton order.
"""

from torchweld._core.public_names import publish as _publish
from torchweld.compat._blocksparse import (
    block_order,
    conv_from_blocksparse,
    conv_to_blocksparse,
    linear_from_blocksparse,
    linear_to_blocksparse,
    lstm_from_blocksparse,
    lstm_to_blocksparse,
    swap_gate_order,
)

__all__ = [
    "block_order",
    "conv_from_blocksparse",
    "conv_to_blocksparse",
    "linear_from_blocksparse",
    "linear_to_blocksparse",
    "lstm_from_blocksparse",
    "lstm_to_blocksparse",
    "swap_gate_order",
]
_publish(__name__)
