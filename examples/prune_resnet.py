"""Reorders the channels of a pretrained ResNet, then prunes it to 2:4.

Usage: python prune_resnet.py [TIMM_MODEL]. Needs timm. On a CPU the search takes many minutes.
"""

import copy
import sys

import timm
import torch

from torchweld import sparsity


def main(name: str = "resnet18.a1_in1k") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense = timm.create_model(name, pretrained=True).to(device).eval()
    images = torch.randn(2, 3, 224, 224, device=device)
    model = copy.deepcopy(dense)
    print(sparsity.permute_channels(model, (images,)))
    with torch.no_grad():
        print(f"Reordering moved the logits by at most {(model(images) - dense(images)).abs().max():.1e}.")

    pruner = sparsity.Pruner(model)
    pruner.prune()
    weights = [model.get_parameter(name) for name in pruner.names]
    zeros = sum(int((weight == 0).sum()) for weight in weights)
    print(f"{zeros:,} of {sum(map(torch.numel, weights)):,} values in {len(weights)} weights are now zero.")


if __name__ == "__main__":
    main(*sys.argv[1:])
