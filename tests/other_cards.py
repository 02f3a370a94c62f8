"""Holds the GPU at hand to an older card: `python other_cards.py CAPABILITY MODULE [ARGUMENTS]` runs that module so.

Triton compiles each kernel to the older card's PTX, which is then assembled for the card at hand. A kernel must fit the
older card's shared memory, and torch refuses what it would refuse there.
"""

import os
import runpy
import sys
import tempfile
from unittest import mock

import torch

from torchweld._core.cards import KNOWN_CARDS, standing_in


def refusing_bf16_to_fp32(product):
    def checked(*arguments, **options):
        if options.get("out_dtype") == torch.float32 and arguments[1].dtype == torch.bfloat16:
            raise RuntimeError("bf16 operands with an fp32 result need compute capability 8.0")
        return product(*arguments, **options)

    return checked


def build_for(card):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    driver, assemble = triton.runtime.driver.active, CUDABackend.make_cubin
    real = driver.get_current_target().arch

    def assemble_for_the_real_card(backend, source, metadata, options, _capability):
        assert f".target sm_{card.capability}" in source
        assert metadata["shared"] <= card.shared_memory, f"{metadata['name']} needs {metadata['shared']} bytes"
        return assemble(backend, source, metadata, options, real)

    driver.get_current_target = lambda: GPUTarget("cuda", card.capability, 32)
    CUDABackend.make_cubin = assemble_for_the_real_card


if __name__ == "__main__":
    card, sys.argv = KNOWN_CARDS[int(sys.argv[1])], sys.argv[2:]
    with tempfile.TemporaryDirectory() as cache, standing_in(card):
        os.environ["TRITON_CACHE_DIR"] = cache  # These builds would not run on the card that they are filed under.
        build_for(card)
        if not card.has_bf16:
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)
            for name in ("mm", "addmm"):
                mock.patch.object(torch, name, refusing_bf16_to_fp32(getattr(torch, name))).start()
        runpy.run_module(sys.argv[0], run_name="__main__")
