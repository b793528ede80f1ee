"""Batches as a function of seed and step alone, so that runs can be paired, grouped and resumed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

if TYPE_CHECKING:
    from data.dataset import Dataset, Split

BLOCK = 64  # steps that are drawn together; changing it changes every run


@dataclass(frozen=True)
class Batches:
    data: Dataset
    size: int
    seed: int = 0
    sampling: Literal["replacement", "shuffle"] = "replacement"

    def block(self, index: int) -> torch.Tensor:
        """The draws for steps index·BLOCK and on: (BLOCK, batch size, k), on the host."""
        rng, examples = np.random.default_rng([self.seed, 0, index]), len(self.data.train[0])
        if self.sampling == "replacement":
            indices = rng.integers(examples, size=(BLOCK, self.size))
        else:  # a new order for each epoch, without its last partial batch
            places = (divmod(step, examples // self.size) for step in range(index * BLOCK, (index + 1) * BLOCK))
            orders = ((_order(self.seed, epoch, examples), batch * self.size) for epoch, batch in places)
            indices = np.stack([order[start : start + self.size] for order, start in orders])
        return torch.from_numpy(self.data.draw(indices, rng))

    def between(self, start: int, stop: int) -> Iterator[Split]:
        for step in range(start, stop):
            if step == start or step % BLOCK == 0:
                draws = self.block(step // BLOCK).to(self.data.train[0].device)
            yield self.data.batch(draws[step % BLOCK])


@lru_cache(maxsize=64)
def _order(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(examples)
