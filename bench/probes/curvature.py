"""Per-coordinate smoothness L, from Hessian-vector products alone.

The L with the least sum solves: minimise ‖L‖₁ subject to −diag(L) ⪯ H ⪯ diag(L). We climb its dual, read a shape p
off it, and scale p until it is valid.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from bench.probes.dual import Dual
from bench.probes.lanczos import SpectralNorm, spectral_norm
from bench.probes.recipes import Cold, Warm

GAP = 0.05
BUDGET = 2000
FLOOR = 1e-3
DIAGONAL_PROBES = 32


class Operator(Protocol):
    """A symmetric matrix, known by its products."""

    dimension: int
    dtype: torch.dtype
    device: torch.device
    products: int  # spent so far

    def __call__(self, vectors: Tensor) -> Tensor:
        """H·v for each row of (k, d)."""


@dataclass(frozen=True)
class Smoothness:
    """A vector L with −diag(L) ⪯ H ⪯ diag(L), and how far from the least one it can be."""

    per_coordinate: Tensor  # (d,) float64
    lower_bound: float  # no valid L has a smaller sum
    products: int  # Hessian-vector products spent
    dual: Dual


@dataclass(frozen=True)
class Diagonal:
    """Hutchinson's estimate of the Hessian's diagonal. It is not a valid L."""

    per_coordinate: Tensor  # (d,) float64
    trace_error: float  # standard error of its sum
    asymmetry: float  # ‖H − Hᵀ‖ / ‖H‖ on the same probes: only rounding, unless autograd's H is not a Hessian


def smoothness(
    hessian: Operator, generator: torch.Generator, gap: float = GAP, budget: int = BUDGET, start: Dual | None = None
) -> Smoothness:
    """Stop when ‖L‖₁ is within `gap` of the lower bound, or after about `budget` products. L is valid either way."""
    spent, lower, normal = hessian.products, 0.0, partial(_normal, hessian, generator)
    recipe = Warm(gap, normal, start) if start else Cold(gap, normal)
    while True:
        climbed, shape, bound = recipe.dual.climbed(hessian(recipe.dual.vectors))
        due = recipe.advance(climbed, (bound - lower) / abs(bound) if bound else 0.0)
        lower = max(lower, bound)
        last = hessian.products - spent >= budget or not math.isfinite(bound)
        if not (last or due):
            continue
        shape = _floored(shape)
        if not (total := float(shape.sum())):
            return Smoothness(shape, 0.0, hessian.products - spent, climbed)
        ceiling = math.inf if last else (1 + gap) * lower / ((1 + recipe.margin) * total)
        scale = _scale(hessian, shape, generator, gap, recipe.margin, ceiling)
        valid = shape * scale.value * (1 + max(recipe.margin, scale.error))
        if last or float(valid.sum()) <= (1 + gap) * lower:
            return Smoothness(valid, lower, hessian.products - spent, climbed)
        recipe.repair(shape, scale, scale.value * total / lower - 1 if lower else math.inf)


def largest_eigenvalue(hessian: Operator, generator: torch.Generator) -> float:
    """λ = ‖H‖₂."""
    return spectral_norm(lambda v: hessian(v[None])[0], _normal(hessian, generator, 1)[0], 1e-3, 16).value


def diagonal(hessian: Operator, generator: torch.Generator) -> Diagonal:
    """The mean of z ⊙ Hz over random signs z."""
    total, forms = torch.zeros(hessian.dimension, dtype=torch.float64, device=hessian.device), []
    for _ in range(DIAGONAL_PROBES // 8):
        probes = _normal(hessian, generator, 8).sign_()
        images = hessian(probes)
        forms.append(probes @ images.T)
        total += images.mul_(probes).sum(0)
    form = torch.stack(forms).double()
    trace_error = float(form.diagonal(dim1=1, dim2=2).std()) / math.sqrt(DIAGONAL_PROBES)
    return Diagonal(total / DIAGONAL_PROBES, trace_error, float((form - form.mT).norm() / form.norm()))


def _floored(shape: Tensor) -> Tensor:
    """Coordinates that the Hessian ignores keep L = 0, so that unused parameters change nothing."""
    used = shape != 0
    return torch.where(used, shape.clamp(min=FLOOR * shape[used].mean()), 0)


def _scale(
    hessian: Operator, shape: Tensor, generator: torch.Generator, gap: float, margin: float, ceiling: float
) -> SpectralNorm:
    """‖diag(p)^−½ · H · diag(p)^−½‖₂: the least factor that makes p valid."""
    root = torch.where(shape != 0, shape.rsqrt(), 0).to(hessian.dtype)
    start = _normal(hessian, generator, 1)[0] * (shape != 0)
    least_steps = math.ceil(2.5 / math.sqrt(gap / 10))
    return spectral_norm(lambda v: root * hessian((root * v)[None])[0], start, margin, least_steps, ceiling)


def _normal(hessian: Operator, generator: torch.Generator, count: int) -> Tensor:
    return torch.randn(count, hessian.dimension, generator=generator, dtype=hessian.dtype, device=hessian.device)
