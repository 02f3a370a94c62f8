"""New processes. With no GPU they are forked, and need not import torch again."""

import multiprocessing

from support import DEVICE

CONTEXT = multiprocessing.get_context("spawn" if DEVICE.type == "cuda" else "forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor"])
