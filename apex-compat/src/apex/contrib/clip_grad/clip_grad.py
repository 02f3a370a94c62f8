"""torchweld's function has Apex's signature."""

from torchweld.optim import clip_grad_norm_

__all__ = ["clip_grad_norm_"]
