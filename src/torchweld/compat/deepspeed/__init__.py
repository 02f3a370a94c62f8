"""DeepSpeed's fused LAMB and transformer layer, with the signatures of both its generations."""

from torchweld._core.public_names import publish as _publish
from torchweld.compat.deepspeed._config import DeepSpeedTransformerConfig
from torchweld.compat.deepspeed._lamb import FusedLamb
from torchweld.compat.deepspeed._layer import DeepSpeedTransformerLayer

__all__ = ["DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer", "FusedLamb"]
_publish(__name__)
