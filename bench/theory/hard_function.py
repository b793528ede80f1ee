"""Theorem 5.1's function, which hides its stationary points between a method's queries."""

import math

import torch
from torch import Tensor

from bench.errors import InputError
from bench.theory.queries import query_bound


class HardFunction:
    """p(x) = Σ fᵢ(√d·xᵢ)/d: 1-smooth, with p(0) − inf p ≤ 1 and ∇p = −ε/d at each of `points` (N, d).

    With e = ε/√d, fᵢ falls with slope e but for a bump between any two knots that are at least 8e apart.
    The knots are the points' i-th coordinates, and they repeat with period 1/e. All is float64.
    """

    def __init__(self, points: Tensor, eps: float) -> None:
        count, self.dim = points.shape
        if count > (most := query_bound(self.dim, eps)):
            raise InputError(f"Theorem 5.1 covers ⌊d/(32ε²)⌋ = {most:,} queries, but there are {count:,}.")
        self.eps, self.scale = eps, math.sqrt(self.dim)
        self.slope = eps / self.scale
        self.period = 1 / self.slope
        ends = torch.tensor([0.0, self.period], dtype=torch.float64).expand(self.dim, 2)
        self.knots = torch.cat([ends, self._fold(self._stretch(points))], 1).sort().values  # (d, N + 2)
        lengths = self.knots.diff()
        self.bumps = torch.where(lengths >= 8 * self.slope, lengths, 0.0)  # their widths
        self.climbed = torch.cat([ends[:, :1], (self.bumps.square() / 4).cumsum(1)], 1)  # up to each knot

    def __call__(self, x: Tensor) -> Tensor:
        """p, from (..., d) to (...)."""
        return self.parts(x).mean(-1)

    def parts(self, x: Tensor) -> Tensor:
        """fᵢ(√d·xᵢ), from (..., d) to (..., d)."""
        z = self._stretch(x)
        interval, offset, width = self._locate(z)
        periods = ((z.clamp(min=0) - self._fold(z)) / self.period).round()
        bump = torch.where(2 * offset < width, offset.square() / 2, width.square() / 4 - (width - offset).square() / 2)
        climbed = periods * self.climbed[:, -1:] + self.climbed.gather(1, interval) + bump
        return (1 - self.slope * z + climbed).T.reshape(x.shape)

    def gradient(self, x: Tensor) -> Tensor:
        """∇p, from (..., d) to (..., d). The bump is exactly 0 at a knot: a replay one ulp off would escape."""
        _, offset, width = self._locate(self._stretch(x))
        return (torch.minimum(offset, width - offset) / self.scale - self.eps / self.dim).T.reshape(x.shape)

    def gap(self) -> float:
        """p(0) − inf p. Each period ends higher than it began, so fᵢ is least in the first, just into a bump."""
        at_knots = self.slope * self.knots[:, :-1] - self.climbed[:, :-1]
        return torch.where(self.bumps > 0, at_knots + self.slope**2 / 2, at_knots).amax(1).mean().item()

    def measured_smoothness(self) -> float:
        """The largest difference quotient of ∇p, at 1,024 places in each coordinate, across two periods."""
        places = torch.linspace(-0.25, 2.25, 1024, dtype=torch.float64) * self.period / self.scale
        step, steepest = self.slope / self.scale, 0.0
        for chunk in places.split(max(1, 2**20 // self.dim)):
            x = chunk[:, None].expand(-1, self.dim)
            quotients = (self.gradient(x + step) - self.gradient(x)) / (x + step - x)
            steepest = max(steepest, quotients.abs().max().item())
        return steepest

    def _stretch(self, x: Tensor) -> Tensor:
        """z = √d·x, from (..., d) to (d, points)."""
        return (self.scale * x.double()).reshape(-1, self.dim).T.contiguous()

    def _fold(self, z: Tensor) -> Tensor:
        """z's place in its period, or 0 below 0. Knots and queries both pass through here, and fmod is exact."""
        return z.clamp(min=0).fmod(self.period)

    def _locate(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The interval that holds z, how far z lies into its bump, and the bump's width: both 0 where it has none."""
        place = self._fold(z)
        interval = (torch.searchsorted(self.knots, place, right=True) - 1).clamp(max=self.bumps.shape[1] - 1)
        width = self.bumps.gather(1, interval)
        return interval, torch.minimum(place - self.knots.gather(1, interval), width), width
