"""Small models for `accelerate`. The saved files name these classes, so their names and attributes must stay."""

import torch
import torch.nn.functional as F
from torch import nn


class ScaleNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.zeros(width)), 1e-6

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt() * (1 + self.weight)


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class SelfGated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dense = nn.Linear(width, width)

    def forward(self, x):
        return F.relu(self.dense(x)) * x


class PostNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.dropout, self.norm = nn.Dropout(0.0), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.dropout(self.last(F.gelu(self.first(x)))) + x)


class Output(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(width, width), nn.Dropout(0.0), nn.LayerNorm(width)

    def forward(self, x, residual):
        return self.norm(self.dropout(self.dense(x)) + residual)


def apply_rotary(query, key, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(query), turned(key)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = 1
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        parts = (layer(x)[:, None] for layer in (self.query, self.key, self.value))
        return self.out(F.scaled_dot_product_attention(*parts)[:, 0])


class RotaryAttention(Attention):
    def forward(self, x):
        query, key, value = (layer(x)[:, None] for layer in (self.query, self.key, self.value))
        angles = torch.arange(x[0].numel(), device=x.device).view(1, *x.shape[1:]) / 9
        query, key = apply_rotary(query, key, angles.cos(), angles.sin())
        return self.out(F.scaled_dot_product_attention(query, key, value)[:, 0])


class BasicBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), nn.ReLU()

    def forward(self, x):
        return self.relu(self.norm(self.conv(x)) + x)


class NormAct(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class LanguageModel(nn.Module):
    """As much of a Hugging Face model as the fused loss needs."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(20, width), nn.RMSNorm(width), nn.Linear(width, 20)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids=None, labels=None):
        logits = self.head(self.norm(self.embedding(input_ids)))
        return {"loss": F.cross_entropy(logits.view(-1, 20), labels.view(-1)), "logits": logits}
