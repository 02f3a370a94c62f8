"""The modules and optimizers of the drop-in whose files are in tests/saved.

To write the archive with the code of a release, as tests/saved/write.py does:

    PYTHONPATH=RELEASE/src:RELEASE/apex-compat/src:tests TORCHWELD_BACKEND=torch python apex-compat/tests/saved_cases.py
"""

import functools
from types import SimpleNamespace

import torch
from saved import archive, runs
from saved.archive import APEX, module_case, wave
from saved.module_cases import IMAGES, LENGTHS, ROWS, TARGETS
from saved.optimizer_cases import dense_case

from apex import amp, fp16_utils, fused_dense, mlp, normalization, optimizers, parallel
from apex.contrib import bottleneck, cudnn_gbn, group_norm, groupbn, layer_norm, multihead_attn, transducer
from apex.contrib import optimizers as contrib_optimizers
from apex.contrib.fmha.fmha import FMHA
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.parallel.LARC import LARC
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional.fused_softmax import FusedScaleMaskSoftmax

_BERT = SimpleNamespace(hidden_size=16, num_attention_heads=1, attention_probs_dropout_prob=0.0)
_BOUNDS = torch.tensor([0, 2, 5], dtype=torch.int32)


def _module(kind, args, *inputs, **options):
    return {kind.__name__: module_case(functools.partial(kind, *args, **options), *inputs)}


def _optimizer(kind, name=None, dtype=torch.float32, **options):
    return {name or kind.__name__: dense_case(functools.partial(kind, lr=0.05, **options), dtype)}


CASES = {
    **_module(normalization.FusedLayerNorm, [16], ROWS),
    **_module(normalization.FusedRMSNorm, [16], ROWS),
    **_module(normalization.MixedFusedLayerNorm, [16], ROWS),
    **_module(normalization.MixedFusedRMSNorm, [16], ROWS),
    **_module(layer_norm.FastLayerNorm, [16], ROWS),
    **_module(fused_dense.FusedDense, [16, 4], ROWS),
    **_module(fused_dense.FusedDenseGeluDense, [16, 8, 4], ROWS),
    **_module(mlp.MLP, [[16, 8, 4]], ROWS[0]),
    **_module(parallel.SyncBatchNorm, [8], IMAGES, fuse_relu=True),
    **_module(groupbn.BatchNorm2d_NHWC, [4], IMAGES),
    **_module(group_norm.GroupNorm, [2, 8], IMAGES, act="silu"),
    **_module(bottleneck.Bottleneck, [8, 2, 4], IMAGES),
    **_module(bottleneck.SpatialBottleneck, [8, 2, 4], IMAGES),
    **_module(multihead_attn.SelfMultiheadAttn, [16, 1], ROWS, ROWS, ROWS, bias=True, include_norm_add=True),
    **_module(multihead_attn.EncdecMultiheadAttn, [16, 1], ROWS, ROWS, ROWS),
    **_module(transducer.TransducerJoint, [], ROWS, ROWS.flip(0), *LENGTHS, relu=True),
    **_module(transducer.TransducerLoss, [], wave(2, 3, 3, 5), TARGETS, *LENGTHS, 4),
    **_module(FMHA, [_BERT], wave(5, 48), _BOUNDS, 3),
    **_module(
        FusedScaleMaskSoftmax, [False, False, AttnMaskType.causal, True, None, True, 0.5], wave(1, 2, 4, 4), None
    ),
    **_module(fp16_utils.tofp16, [], ROWS),
    "FP16Model": module_case(lambda: fp16_utils.FP16Model(torch.nn.ReLU()), ROWS),
    "amp-O2": module_case(lambda: amp.initialize(torch.nn.ReLU(), opt_level="O2", verbosity=0), ROWS),
    **_optimizer(optimizers.FusedAdam),
    **_optimizer(optimizers.FusedAdam, "FusedAdam-master", torch.float16, capturable=True, master_weights=True),
    **_optimizer(optimizers.FusedAdagrad),
    **_optimizer(optimizers.FusedLAMB),
    **_optimizer(optimizers.FusedMixedPrecisionLamb, dtype=torch.float16, reduced_precision_dtype=torch.float16),
    **_optimizer(optimizers.FusedNovoGrad),
    **_optimizer(optimizers.FusedSGD, momentum=0.9),
    **_optimizer(contrib_optimizers.FusedAdam, "contrib-FusedAdam"),
    "LARC": dense_case(lambda params: LARC(optimizers.FusedSGD(params, 0.1, momentum=0.9))),
}
# These need a process group.
OVER_RANKS = {
    **_module(cudnn_gbn.GroupBatchNorm2d, [8, 1], IMAGES.contiguous(memory_format=torch.channels_last)),
    "DistributedDataParallel": module_case(lambda: parallel.DistributedDataParallel(torch.nn.Linear(16, 2)), ROWS),
    **{
        name: case._replace(forms=("state",))
        for name, case in (_optimizer(DistributedFusedAdam, device="cpu") | _optimizer(DistributedFusedLAMB)).items()
    },
}

if __name__ == "__main__":
    APEX.touch(exist_ok=False)
    for name, case in CASES.items():
        archive.write_case(APEX, name, case)
    with runs.process_group():
        for name, case in OVER_RANKS.items():
            archive.write_case(APEX, name, case)
