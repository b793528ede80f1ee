"""Muon as it is usually run: on a network's hidden matrices, with AdamW for all else."""

import re
from typing import Any

from pytorch_optimizer import Muon
from torch import nn
from torch.optim import Optimizer


def build(
    named_parameters: list[tuple[str, nn.Parameter]],
    lr: float = 1e-3,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
) -> Optimizer:
    """A matrix or a filter bank is hidden unless it is the model's first or last, or is named as an embedding.

    A last one that is a named part of a numbered block is hidden too: that model's head is tied to its embedding.
    Muon's steps are scaled to the size of AdamW's, so the two share `lr` and `weight_decay`.
    """
    matrices = [name for name, parameter in named_parameters if parameter.dim() >= 2]
    tied = bool(matrices and re.search(r"\.\d+\.\w+\.", matrices[-1]))
    hidden = {name for name in matrices[1 : None if tied else -1] if not re.search("embed|position|wte|wpe", name)}
    groups = [
        {"params": [p for name, p in named_parameters if (name in hidden) == use_muon], "use_muon": use_muon}
        for use_muon in (True, False)
    ]
    own: dict[str, Any] = {"momentum": momentum, "weight_decay": weight_decay, "use_adjusted_lr": True}
    return Muon([group for group in groups if group["params"]], lr, adamw_lr=lr, adamw_wd=weight_decay, **own)
