"""Layer-wise adaptive rate control."""

from torch.optim import Optimizer

from torchweld import optim


class LARC(optim.LARC):
    """torchweld's, whose inner optimizer is also named `optim` and may clip gradients of its own accord."""

    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"LARC wraps an optimizer, got {type(optimizer).__name__}")
        options = {"trust_coefficient": trust_coefficient, "clip": clip, "eps": eps, "max_grad_norm": None}
        self.__setstate__({"optimizer": optimizer, **options})

    @property
    def optim(self) -> Optimizer:
        return self.optimizer

    def zero_grad(self, *args: bool, **kwargs: bool) -> None:
        self.optimizer.zero_grad(*args, **kwargs)
