"""Cases of max pooling."""

import torch.nn.functional as F

from torchweld._core.case import Case
from torchweld._ops.conv.max_pool import api
from torchweld._ops.conv.max_pool.reference import Window

CASES = [
    Case(
        "max_pool",
        lambda make, *shape: {"input": make.image(shape, True)},
        lambda input: api.max_pool(input, Window(3, 3, 2, 2, 1, 1)),
        lambda drop, input: F.max_pool2d(input, 3, 2, 1),
        [(2, 16, 2, 5), (1, 131, 5, 10)],
    )
]
