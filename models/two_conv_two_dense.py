"""2c2d, the network of DeepOBS's MNIST and Fashion-MNIST baselines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from .checks import require_kind
from .cnn import CNN
from .layers import Activation, Pooling

if TYPE_CHECKING:
    from data.dataset import Spec


class TwoConvTwoDense(CNN):
    def __init__(self, spec: Spec, activation: Activation = "relu", pooling: Pooling = "max") -> None:
        require_kind("2c2d", spec, "image")
        super().__init__(spec, (32, 64), hidden=(1024,), kernel=5, activation=activation, pooling=pooling)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.constant_(parameter, 0.05)
            else:
                nn.init.trunc_normal_(parameter, std=0.05, a=-0.1, b=0.1)
