"""Optimizers that update any number of tensors in a few launches."""

from torchweld.optim import multi_tensor
from torchweld.optim._adafactor import Adafactor
from torchweld.optim._adagrad import Adagrad
from torchweld.optim._adam import Adam, AdamW
from torchweld.optim._clip import clip_grad_norm_
from torchweld.optim._ema import EMA
from torchweld.optim._lamb import LAMB
from torchweld.optim._larc import LARC
from torchweld.optim._muon import Muon
from torchweld.optim._muon_groups import muon_param_groups
from torchweld.optim._novograd import NovoGrad
from torchweld.optim._scaler import GradScaler
from torchweld.optim._sgd import SGD
from torchweld.optim._sparse import RowwiseAdagrad, SparseAdam, SparseSGD

__all__ = [
    "EMA",
    "LAMB",
    "LARC",
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "GradScaler",
    "Muon",
    "NovoGrad",
    "RowwiseAdagrad",
    "SparseAdam",
    "SparseSGD",
    "clip_grad_norm_",
    "multi_tensor",
    "muon_param_groups",
]
