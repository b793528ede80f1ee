"""A decoder that predicts each next token."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor, nn

from .checks import require_kind
from .layers import Activation
from .transformer import Transformer, linear, token_embedding

if TYPE_CHECKING:
    from data.dataset import Spec


class GPT(nn.Module):
    def __init__(
        self,
        spec: Spec,
        layers: int = 2,
        width: int = 64,
        heads: int = 4,
        activation: Activation = "gelu",
        dropout: float = 0.0,
        bias: bool = True,
        tied: bool = False,
    ) -> None:
        super().__init__()
        require_kind("gpt", spec, "language")
        transformer = Transformer(spec.input_shape[0], layers, width, heads, activation, dropout, bias)
        self.embedding = token_embedding(spec.vocab_size, width)
        self.transformer = transformer
        self.head = None if tied else linear(width, spec.num_classes, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.transformer(self.embedding(tokens), causal=True)
        return F.linear(features, self.embedding.weight) if self.head is None else self.head(features)
