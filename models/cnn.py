"""A plain convolutional network."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Literal

from torch import nn

from .checks import require_kind, require_sizes
from .layers import ACTIVATIONS, POOLINGS, Activation, Pooling, channel_norm, dropout_layer

if TYPE_CHECKING:
    from data.dataset import Spec


class CNN(nn.Sequential):
    """Convolutions that keep the size, each pooled by 2, then dense layers."""

    def __init__(
        self,
        spec: Spec,
        channels: Sequence[int] = (8, 16),
        hidden: Sequence[int] = (),
        kernel: int = 3,
        activation: Activation = "gelu",
        pooling: Pooling = "average",
        norm: Literal["none", "group", "batch"] = "none",
        dropout: float = 0.0,
    ) -> None:
        require_kind("cnn", spec, "image")
        require_sizes(channels=channels, hidden=hidden, kernel=kernel)
        if not channels:
            raise ValueError("model.channels=[] leaves no convolution: give a width, or use model=mlp.")
        if kernel % 2 == 0:
            raise ValueError(f"model.kernel={kernel}, but it must be odd.")
        colours, height, width = spec.input_shape
        shrink = 2 ** len(channels)
        if shrink > min(height, width):
            raise ValueError(
                f"The model halves each image {len(channels)} times, but the images are {height}×{width}: "
                "use fewer model.channels or larger images."
            )

        layers: list[nn.Module] = []
        for before, after in pairwise([colours, *channels]):
            layers += [nn.Conv2d(before, after, kernel, padding=kernel // 2), channel_norm(norm, after)]
            layers += [ACTIVATIONS[activation](), POOLINGS[pooling](2)]
        layers.append(nn.Flatten())
        widths = [channels[-1] * (height // shrink) * (width // shrink), *hidden]
        for before, after in pairwise(widths):
            layers += [dropout_layer(dropout), nn.Linear(before, after), ACTIVATIONS[activation]()]
        layers += [dropout_layer(dropout), nn.Linear(widths[-1], spec.num_classes)]
        super().__init__(*(layer for layer in layers if not isinstance(layer, nn.Identity)))
