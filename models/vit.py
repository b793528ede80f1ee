"""A vision transformer that averages its patches, with no class token."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor, nn

from .checks import require_kind, require_sizes
from .layers import Activation
from .transformer import Transformer, linear

if TYPE_CHECKING:
    from data.dataset import Spec


class ViT(nn.Module):
    def __init__(
        self,
        spec: Spec,
        patch: int | None = None,
        layers: int = 2,
        width: int = 64,
        heads: int = 4,
        activation: Activation = "gelu",
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        require_kind("vit", spec, "image")
        colours, rows, columns = spec.input_shape
        side = math.gcd(rows, columns)
        fitting = [size for size in range(1, side + 1) if side % size == 0]
        if patch is None:
            patch = max(size for size in fitting if size <= max(1, min(rows, columns) // 4))
        require_sizes(patch=patch)
        if patch not in fitting:
            raise ValueError(f"model.patch={patch} does not tile {rows}×{columns} images: use one of {fitting}.")
        transformer = Transformer(rows * columns // patch**2, layers, width, heads, activation, dropout, bias)
        self.patches = nn.Conv2d(colours, width, patch, stride=patch, bias=bias)
        self.transformer = transformer
        self.head = linear(width, spec.num_classes, bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.transformer(self.patches(images).flatten(2).transpose(1, 2)).mean(1))
