"""The residual network for small images of He et al. (2016), with shortcuts that have no parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from .checks import require_kind, require_sizes
from .layers import ACTIVATIONS, Activation, channel_norm

if TYPE_CHECKING:
    from data.dataset import Spec

Norm = Literal["group", "batch"]


def convolution(before: int, after: int, stride: int, norm: Norm) -> list[nn.Module]:
    layer = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return [layer, channel_norm(norm, after)]


class Residual(nn.Module):
    """Two convolutions beside a shortcut. A block that adds channels also halves the image."""

    def __init__(self, before: int, after: int, norm: Norm, activation: Activation) -> None:
        super().__init__()
        self.new_channels = after - before
        self.branch = nn.Sequential(
            *convolution(before, after, 2 if self.new_channels else 1, norm),
            ACTIVATIONS[activation](),
            *convolution(after, after, 1, norm),
        )
        self.activation = ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.new_channels)) if self.new_channels else x
        return self.activation(self.branch(x) + shortcut)


class ResNet(nn.Module):
    def __init__(
        self,
        spec: Spec,
        depth: int = 20,
        width: int = 16,
        norm: Norm = "group",
        activation: Activation = "gelu",
    ) -> None:
        super().__init__()
        require_kind("resnet", spec, "image")
        require_sizes(width=width)
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"model.depth={depth}, but it must be 6n + 2: 8, 14, 20, 32, 56 and so on.")
        self.stem = nn.Sequential(*convolution(spec.input_shape[0], width, 1, norm), ACTIVATIONS[activation]())
        self.blocks = nn.Sequential()
        before = width
        for after in (width, 2 * width, 4 * width):
            for _ in range(depth // 6):
                self.blocks.append(Residual(before, after, norm, activation))
                before = after
        self.head = nn.Linear(before, spec.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((-2, -1)))
