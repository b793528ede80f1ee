"""The spectral norm of a symmetric operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_STEPS = 200
MAX_BYTES = 5 * 2**29  # of Lanczos vectors, beyond those of the least number of steps


@dataclass(frozen=True)
class SpectralNorm:
    """The largest Ritz value in size. It never exceeds the true norm."""

    value: float
    error: float  # relative: by how much either end's residual lets the norm be larger
    values: Tensor  # the two largest Ritz values in size, with their signs
    vectors: Tensor  # (2, d), their Ritz vectors

    @property
    def sign(self) -> float:
        """The end of the spectrum that the largest lies at."""
        return 1.0 if self.values[0] >= 0 else -1.0


def spectral_norm(
    operator: Callable[[Tensor], Tensor], start: Tensor, tolerance: float, least_steps: int, ceiling: float = math.inf
) -> SpectralNorm:
    """Fully reorthogonalised Lanczos from `start`, watching both ends of the spectrum.

    A small residual shows only that some eigenvalue is near, and `least_steps` makes it unlikely that a larger
    one is still hidden. The search ends early once the norm is known to exceed `ceiling`.
    """
    steps = min(len(start), max(least_steps, min(MAX_STEPS, MAX_BYTES // start.nbytes)))
    vectors = start.new_empty(steps, len(start))
    diagonal, beside = np.zeros(steps), np.zeros(steps)
    vector = start / start.norm()
    for size in range(1, steps + 1):
        vectors[size - 1] = vector
        known, image = vectors[:size], operator(vector)
        overlaps = known @ image
        image = image - overlaps @ known
        image -= (known @ image) @ known
        diagonal[size - 1], beside[size - 1] = torch.stack([overlaps[-1], image.norm()]).tolist()
        if not math.isfinite(beside[size - 1]):
            return SpectralNorm(math.nan, math.nan, torch.full((1,), math.nan), known[:1].clone())
        values, mixes = np.linalg.eigh(np.diag(diagonal[:size]) + np.diag(beside[: size - 1], -1))
        ends, residuals = np.abs(values[[0, -1]]), np.abs(beside[size - 1] * mixes[-1, [0, -1]])
        value = float(ends.max())
        error = float((ends + residuals).max() / value - 1) if value else 0.0
        exhausted = beside[size - 1] <= 10 * torch.finfo(start.dtype).eps * value
        if exhausted or value > ceiling or (size >= least_steps and error < tolerance):
            break
        vector = image / beside[size - 1]
    largest = np.argsort(np.abs(values), kind="stable")[::-1][:2]
    return SpectralNorm(value, error, torch.tensor(values[largest]), start.new_tensor(mixes.T[largest]) @ known)
