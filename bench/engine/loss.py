"""The loss of every Task."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Model = Callable[[Tensor], Any]


def mean_loss(model: Model, batch: tuple[Tensor, Tensor]) -> Tensor:
    """Cross-entropy, averaged over examples and positions."""
    inputs, targets = batch
    return _loss(outputs_of(model, inputs), targets)


def loss_and_accuracy(model: Model, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, targets = batch
    outputs = outputs_of(model, inputs)
    loss = _loss(outputs, targets).double()
    hits = (outputs.argmax(-1) == targets).double().mean() if outputs.dim() > 1 else torch.full_like(loss, torch.nan)
    return torch.stack([loss, hits])


def outputs_of(model: Model, inputs: Tensor) -> Any:
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs)  # Hugging Face models wrap theirs


def _loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.dim() == 1:  # a synthetic problem returns each example's loss itself
        return outputs.mean()
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())
