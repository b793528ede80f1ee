"""The pre-norm transformer under gpt, vit and text_classifier."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import require_sizes
from .layers import ACTIVATIONS, Activation, dropout_layer

INIT_STD = 0.02


def linear(before: int, after: int, bias: bool, std: float = INIT_STD) -> nn.Linear:
    layer = nn.Linear(before, after, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def token_embedding(vocab_size: int, width: int) -> nn.Embedding:
    layer = nn.Embedding(vocab_size, width)
    nn.init.normal_(layer.weight, std=INIT_STD)
    return layer


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, activation: Activation, dropout: float, bias: bool, residual_std: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_dropout = dropout
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = linear(width, 3 * width, bias)
        self.attention_out = linear(width, width, bias, residual_std)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = linear(width, 4 * width, bias)
        self.activation = ACTIVATIONS[activation]()
        self.mlp_out = linear(4 * width, width, bias, residual_std)
        self.dropout = dropout_layer(dropout)

    def forward(self, x: Tensor, visible: Tensor | None, causal: bool) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()  # each (B, heads, T, width / heads)
        rate = self.attention_dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, visible, rate, is_causal=causal)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(self.activation(self.mlp_in(self.mlp_norm(x)))))


class Transformer(nn.Module):
    """Learned positions, blocks and a last norm: (B, length, width) to the same, initialised as GPT-2."""

    def __init__(
        self,
        length: int,
        layers: int,
        width: int,
        heads: int,
        activation: Activation,
        dropout: float,
        bias: bool,
    ) -> None:
        super().__init__()
        require_sizes(layers=layers, width=width, heads=heads)
        if width % heads:
            raise ValueError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.positions = nn.Parameter(INIT_STD * torch.randn(length, width))
        self.dropout = dropout_layer(dropout)
        residual_std = INIT_STD / math.sqrt(2 * layers)
        self.blocks = nn.ModuleList(Block(width, heads, activation, dropout, bias, residual_std) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=bias)

    def forward(self, x: Tensor, visible: Tensor | None = None, causal: bool = False) -> Tensor:
        """`visible`, of shape (B, 1, 1, length), marks the positions that may be attended to."""
        x = self.dropout(x + self.positions)
        for block in self.blocks:
            x = block(x, visible, causal)
        return self.norm(x)
