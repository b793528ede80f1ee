"""Problems whose L, σ and F* = 0 are exact. Their input is noise, and their output each example's loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from .checks import require_kind

if TYPE_CHECKING:
    from data.dataset import Spec

Family = Literal["favours_adagrad", "favours_sgd", "control"]


class Quadratic(nn.Module):
    """F = ½ΣLᵢxᵢ², with the gradient ∇F + σ⊙ξ for the example ξ. It starts at xᵢ = cᵢ·U[1 − jitter, 1 + jitter].

    A density reshapes its vector, L⊙c, σ or L, and keeps its sum and the other two vectors.
    """

    smoothness: Tensor  # L
    sigma: Tensor  # σ, at batch size 1
    centre: Tensor  # c

    def __init__(
        self,
        spec: Spec,
        family: Family = "favours_adagrad",
        noise: float = 0.3,
        jitter: float = 0.5,
        gradient_density: float | None = None,
        noise_density: float | None = None,
        curvature_density: float | None = None,
    ) -> None:
        super().__init__()
        require_kind(type(self).__name__.lower(), spec, "noise")
        if noise < 0:
            raise ValueError(f"model.noise={noise}, but it cannot be negative.")
        if not 0 <= jitter <= 1:
            raise ValueError(f"model.jitter={jitter}, but it must be from 0 to 1.")
        gradient, sigma, smoothness = _family(family, *spec.input_shape)
        smoothness = _dial("curvature", smoothness, curvature_density)
        self.register_buffer("smoothness", smoothness)
        self.register_buffer("sigma", noise * _dial("noise", sigma, noise_density))
        self.register_buffer("centre", _dial("gradient", gradient, gradient_density) / smoothness)
        self.x = nn.Parameter(self.centre * (1 + jitter * (2 * torch.rand(spec.input_shape) - 1).double()))

    def forward(self, noise: Tensor) -> Tensor:
        """From (B, d) to (B,)."""
        return (self.smoothness * self.wells()).sum() + noise @ (self.sigma * self.x)

    def wells(self) -> Tensor:
        """Each coordinate's part of F, for Lᵢ = 1."""
        return self.x * self.x / 2


class Nonconvex(Quadratic):
    """The same wells up to |xᵢ| = cᵢ, then their mirror image over a ridge, and so on with period 4cᵢ.

    The Hessian is diag(±L) everywhere, so L is exact where it is indefinite. Half of the start lies on the ridges.
    """

    def wells(self) -> Tensor:
        offset = self.x - 4 * self.centre * (self.x.detach() / (4 * self.centre)).round()
        ridge = self.centre.square() - (offset.abs() - 2 * self.centre).square() / 2
        return torch.where(offset.abs() <= self.centre, offset.square() / 2, ridge)


def _family(family: Family, dimension: int) -> tuple[Tensor, Tensor, Tensor]:
    """L⊙c, σ / noise and L."""
    ones, sparse = _spike(dimension, 1.0), _spike(dimension, 1 / dimension)
    flat = ones / dimension
    return {
        "favours_adagrad": (sparse, sparse, sparse),
        "favours_sgd": (sparse, flat, ones),
        "control": (flat, flat, flat),
    }[family]


def _spike(dimension: int, tail: float) -> Tensor:
    """(1, tail, …, tail)."""
    return torch.tensor([1.0] + [tail] * (dimension - 1), dtype=torch.float64)


def _dial(name: str, vector: Tensor, density: float | None) -> Tensor:
    """The spike with this sum and this density, which is φ̃ for the curvature and φ for the others."""
    if density is None:
        return vector
    dimension = len(vector)
    if density == 1:
        return vector.mean().repeat(dimension)
    if not 1 / dimension < density < 1:
        raise ValueError(f"model.{name}_density={density}, but it must be above 1/d = {1 / dimension:g} and at most 1.")
    others, active = dimension - 1, dimension * density
    spread = 0.0 if name == "curvature" else math.sqrt(others * active * (dimension - active))
    spike = _spike(dimension, (active - 1) / (others + spread))
    return spike * (vector.sum() / spike.sum())
