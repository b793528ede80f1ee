"""How much of the curvature probe a large model gets by default.

The limits follow from a count of arithmetic, and never from a clock, so they are the same on every machine.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench.probes.isolation import unfused_attention
from bench.probes.objective import Objective
from bench.probes.traits import SAMPLE

aten = torch.ops.aten

LARGE = 2e9  # multiplications in a forward pass over the usual sample; a Hessian-vector product takes six times as many
LEAST_PRODUCTS = 120  # ten rounds of the search: later ones raise the lower bound, and hardly move L
HALVINGS = 8, 16  # above each of these multiples of LARGE, the sample is halved
LEFT_FACTOR = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}  # its place among the arguments


@dataclass(frozen=True)
class Cost:
    """Of a model's Hessian-vector products."""

    usual_examples: int
    multiple: float  # of LARGE, and 1 for a smaller model
    least_examples: int = 1  # a whole minibatch, where F depends on its size

    @classmethod
    def of(cls, objective: Objective, usual_examples: int) -> "Cost":
        """Call this inside `objective.isolated()`."""
        size = objective.micro_batch if objective.traits.coupled else SAMPLE
        chunk, counter = objective.read(objective.examples.sample(size)), Multiplications()
        # A model that cannot run under the counter is taken for a small one.
        with suppress(Exception), unfused_attention(), objective.evaluating(chunk, counter):
            pass
        return cls(
            usual_examples, max(1.0, counter.total / chunk.rows * usual_examples / LARGE), min(size, usual_examples)
        )

    @property
    def examples(self) -> int:
        return max(self.least_examples, self.usual_examples // 2 ** sum(self.multiple > limit for limit in HALVINGS))

    def products(self, budget: int) -> int:
        """Each product counts `multiple` times against the budget."""
        return max(min(budget, LEAST_PRODUCTS), int(budget / self.multiple))


class Multiplications(TorchDispatchMode):
    """Count those of the matrix products and convolutions that depend on a measured parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled inside a probe, and importing the compiler takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, kind = func(*args, **(kwargs or {})), func.overloadpacket
        if any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            if kind in LEFT_FACTOR:
                self.total += result.numel() * args[LEFT_FACTOR[kind]].shape[-1]
            elif kind is aten.convolution:
                inputs, weight, transposed = args[0], args[1], args[6]
                self.total += (inputs if transposed else result).numel() * weight.shape[1:].numel()
        return result
