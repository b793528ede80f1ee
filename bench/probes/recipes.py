"""Two ways to climb the dual: where to start, when to try a shape, and what to do when it fails."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bench.probes.dual import Dual
from bench.probes.lanczos import SpectralNorm

Normal = Callable[[int], Tensor]  # so many random vectors

SIGNS = (1.0,) * 8 + (-1.0,) * 4
MAX_RANK = 24
NOISE = 0.1  # the size of a random vector that joins the others


class Cold:
    """From random vectors, on a fixed schedule. A study's predictions come from this."""

    FIRST_CHECK, CHECK_EVERY = 10, 5

    def __init__(self, gap: float, normal: Normal) -> None:
        self.margin, self.normal, self.rounds = gap / 10, normal, 0
        vectors = normal(len(SIGNS))
        self.dual = Dual.of(vectors, vectors.new_tensor(SIGNS))

    def advance(self, climbed: Dual, gain: float) -> bool:
        """Move on, after a round that raised the lower bound by the fraction `gain`. Whether to try its shape."""
        self.dual, self.rounds = climbed, self.rounds + 1
        return self.rounds >= self.FIRST_CHECK and not self.rounds % self.CHECK_EVERY

    def repair(self, shape: Tensor, scale: SpectralNorm, excess: float) -> None:
        """`shape` needed `scale` to be valid, and its sum then lay the fraction `excess` above the lower bound."""
        if self.rounds > self.FIRST_CHECK and len(self.dual.signs) < MAX_RANK:  # fixed signs can stall
            self.dual = self.dual.widened(NOISE * self.normal(2), self.dual.signs.new_full((2,), scale.sign))


class Warm:
    """From the few vectors that mattered at the last checkpoint. It adds those that a failed check finds missing."""

    SHARE = 0.025  # of the squares, for a vector to have mattered
    MOMENTUM = 0.5
    UNSETTLED = 0.2  # a gain in one round that is too large for momentum
    MOST_ADDED = 0.1  # as a share of the shape's sum
    PATIENCE = 6  # the most rounds that a check must wait for: a new vector unsettles the shape more than the bound

    def __init__(self, gap: float, normal: Normal, start: Dual) -> None:
        self.margin = gap / 5  # twice the cold one: it is checked more often, so a hidden excess has more chances
        self.rounds, self.wait, noise = 0, 2, NOISE * normal(1)
        self.before: Tensor | None = None
        start = Dual(start.vectors.to(noise), start.signs.to(noise))
        self.dual = start.principal(self.SHARE, len(SIGNS)).widened(noise, noise.new_ones(1))

    def advance(self, climbed: Dual, gain: float) -> bool:
        self.dual, self.rounds = climbed, self.rounds + 1
        if self.before is not None and 0 < gain < self.UNSETTLED:
            self.dual = Dual.of(torch.lerp(climbed.vectors, self.before, -self.MOMENTUM), climbed.signs)
        self.before = climbed.vectors
        return self.rounds >= self.wait and gain <= self.margin

    def repair(self, shape: Tensor, scale: SpectralNorm, excess: float) -> None:
        """The directions in which H exceeds diag(p) are those in which the dual can still rise."""
        worst = 1 + int((scale.values[1:].abs() > (1 + scale.value) / 2).sum())
        size = math.sqrt(min(self.MOST_ADDED, max(excess, self.margin) / 2) * float(shape.sum()))
        missing = scale.vectors[:worst] * torch.where(shape != 0, size * shape.rsqrt(), 0).to(scale.vectors)
        if len(self.dual.signs) + len(missing) > MAX_RANK:
            self.dual = self.dual.principal(0, MAX_RANK - len(missing))
        self.dual = self.dual.widened(missing, torch.where(scale.values[:worst] < 0, -1, 1).to(missing))
        self.rounds, self.wait, self.before = 0, min(self.wait + 1, self.PATIENCE), None
