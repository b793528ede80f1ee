"""The arithmetic limit: the operations of a step's matrix products, at the best rate that the machine reaches."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.engine.task import Task
from bench.probes.fast.matrices import product
from bench.probes.isolation import unfused_attention
from benchmarks.setting import Setting


def flops_of_step(task: Task) -> int:
    """In the products and convolutions of one forward and one backward pass, as PyTorch counts them."""
    with unfused_attention(), FlopCounterMode(display=False) as counter:
        task.loss(task.model, task.batches.at(0)).backward()
    return counter.get_total_flops()


def flops_per_second(setting: Setting) -> float:
    """Of the fastest of a few products of large square matrices, by either of PyTorch's libraries."""
    side = 8192 if setting.gpu else 1536
    first, second = torch.randn(2, side, side, device=setting.device)
    ways = (lambda: first @ second.T, lambda: product(first, second), lambda: product(first, second.T))
    return 2 * side**3 / min(setting.seconds(way) for way in ways for _ in range(3))
