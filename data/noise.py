"""Pure Gaussian noise, from which a synthetic problem makes its stochastic gradient."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import hadamard
from torch import Tensor

from .checks import require_at_least
from .dataset import Dataset, Spec, Split

MAX_ENTRIES = 2**25  # of the fixed examples: 128 MiB, which is exact in any basis up to d = 4,096


@dataclass(frozen=True)
class Noise(Dataset):
    """Training draws fresh N(0, I). The probes see fixed rows with the same mean and variance, so F and σ are exact."""

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((*indices.shape, *self.spec.input_shape), dtype=np.float32)

    def batch(self, draws: Tensor) -> Split:
        return draws.to(self.train[0].dtype), draws.new_zeros(draws.shape[:-1], dtype=torch.int64)


def load(dimension: int = 64, examples: int | None = None) -> Dataset:
    require_at_least(1, dimension=dimension)
    if 2 * dimension > MAX_ENTRIES:
        raise ValueError(f"data.dimension={dimension}, but it can be at most {MAX_ENTRIES // 2:,}.")
    enough = 2 << (dimension - 1).bit_length()
    most = min(enough, 1 << ((MAX_ENTRIES // dimension).bit_length() - 1))
    examples = most if examples is None else examples
    if not 2 <= examples <= most or examples.bit_count() != 1:
        raise ValueError(f"data.examples={examples}, but at this dimension it must be a power of 2 from 2 to {most}.")
    return Noise(
        Spec("noise", (dimension,), 0),
        train=_signs(examples, dimension),
        test=_signs(2, dimension),
        fingerprint=f"noise-{dimension}-{examples}",
        rotatable=examples >= enough,
    )


def _signs(examples: int, dimension: int) -> Split:
    """Rows of ±1 and their negatives. The columns are orthogonal too, if there are at least twice as many rows."""
    half = hadamard(examples // 2, dtype=np.int8)[:, np.arange(dimension) % (examples // 2)]
    return torch.from_numpy(np.vstack([half, -half])).float().contiguous(), torch.zeros(examples, dtype=torch.int64)
