"""`batch_offset` follows from the lengths, so it is not read. `opt`, the tile and the fusion flag are tuning knobs."""

import torch
from torch import Tensor

from torchweld._interop import padded_joint
from torchweld.functional import rnnt_loss


class TransducerJoint(torch.nn.Module):
    """`dropout(relu(f[:, :, None] + g[:, None]))`, packed or with -1 in the padding."""

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        self.pack_output, self.relu, self.dropout, self.dropout_prob = pack_output, relu, dropout, dropout_prob
        self.opt, self.fwd_tile_size = opt, fwd_tile_size
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self, f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor, batch_offset: Tensor | None = None,
        packed_batch: int = 0,
    ) -> Tensor:  # fmt: skip
        if self.pack_output and not packed_batch:
            raise ValueError("pack_output needs packed_batch, the sum of f_len * g_len")
        activation, p = "relu" if self.relu else "identity", self.dropout_prob if self.dropout else 0.0
        rows, padding = (int(packed_batch), 0.0) if self.pack_output else (None, -1.0)
        out = padded_joint(f, g, f_len, g_len, activation, p, self.training, rows, padding)
        if self.mask_probe is not None:
            kept = out != 0
            if not self.pack_output:
                t, u = (torch.arange(size, device=out.device) for size in out.shape[1:3])
                kept &= ((t[:, None] < f_len[:, None, None]) & (u < g_len[:, None, None]))[..., None]
            self.mask_probe.append(kept.to(torch.uint8))
        return out


class TransducerLoss(torch.nn.Module):
    """Each sample's loss, from raw logits."""

    def __init__(self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False) -> None:
        super().__init__()
        self.fuse_softmax_backward, self.opt, self.packed_input = fuse_softmax_backward, opt, packed_input

    def forward(
        self, x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, blank_idx: int,
        batch_offset: Tensor | None = None, max_f_len: int | None = None, debug_list: list[Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        if debug_list is not None:
            raise NotImplementedError("debug_list is not supported: the lattices are not kept in Apex's form")
        if self.packed_input and max_f_len is None:
            raise ValueError("packed_input needs max_f_len")
        length = int(max_f_len) if self.packed_input and max_f_len is not None else None
        return rnnt_loss(x, label, f_len, y_len, blank_idx, reduction="none", max_logit_length=length)
