"""The kernels of `apex.transformer`. Its tensor and pipeline parallelism live on in megatron-core."""

from apex.transformer import enums, functional
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__all__ = ["AttnMaskType", "AttnType", "LayerType", "enums", "functional"]
