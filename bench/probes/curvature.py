"""Per-coordinate smoothness L, from Hessian-vector products alone.

The L with the least sum solves: minimise ‖L‖₁ subject to −diag(L) ⪯ H ⪯ diag(L). We climb its dual, read a shape p
off it, and scale p until it is valid.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from bench import progress
from bench.probes.batch import tensors_of
from bench.probes.dual import Dual
from bench.probes.examples import Examples
from bench.probes.hessian import ASYMMETRIC, ASYMMETRY, Hessian, Unmeasurable
from bench.probes.isolation import CPU, kept, own_randomness
from bench.probes.lanczos import SpectralNorm, spectral_norm
from bench.probes.recipes import Cold, Warm
from bench.theory.predictors import peak_density

if TYPE_CHECKING:
    from bench.probes.objective import Objective
    from bench.probes.snapshot import Findings, Snapshot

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


def curvature(at: Snapshot, gap: float = GAP, budget: int = BUDGET, warm: bool = False, seed: int = 0) -> Findings:
    """L with its norms and its lower bound, λ, and the Hessian's diagonal. `warm` starts from the last search's end."""
    earlier = at.memory.get("dual") if warm else None
    with at.products() as hessian:
        generator = torch.Generator(hessian.device).manual_seed(seed)
        start = Dual(**earlier) if earlier and earlier["vectors"].shape[1] == hessian.dimension else None
        with progress.stage("L", products := at.cost.products(budget), "products"):
            found = smoothness(hessian, generator, gap, products, start)
        with progress.stage("λ", unit="products"):
            largest = largest_eigenvalue(hessian, generator)
        with progress.stage("diagonal", DIAGONAL_PROBES, "products"):
            estimate = diagonal(hessian, generator)
    if estimate.asymmetry > ASYMMETRY:
        raise Unmeasurable(ASYMMETRIC)
    if warm:
        at.memory["dual"] = dict(vars(found.dual))
    vectors = found.per_coordinate.to(hessian.dtype), estimate.per_coordinate.to(hessian.dtype)
    return smoothness_findings(*vectors) | {
        "curvature/l1_lower": found.lower_bound,
        "curvature/lambda_max": largest,
        "curvature/trace_error": estimate.trace_error,
        "curvature/examples": hessian.examples,
        "curvature/products": found.products,
    }


def smoothness_findings(smoothness: Tensor, diagonal: Tensor) -> Findings:
    return {
        "smoothness": smoothness,
        "diagonal": diagonal,
        "curvature/l1": float(smoothness.double().sum()),
        "curvature/linf": float(smoothness.max()),
        "curvature/phi_tilde": float(peak_density(smoothness)),
        "curvature/trace": float(diagonal.double().sum()),
    }


def smoothness_of(objective: Objective) -> Tensor:
    """L alone, on all of the objective's examples."""
    objective = objective if objective.traits.example_bytes else objective.examined()
    with objective.isolated(), progress.stage("curvature", unit="products"):
        return smoothness(Hessian(objective), torch.Generator(objective.device).manual_seed(0)).per_coordinate


def default_curvature_examples(examples: Examples) -> int:
    """256, or 64 sequences of tokens. It is the same on every device, so that a run's settings say what was used."""
    with kept(datasets=examples.datasets()), own_randomness(CPU):
        return 256 if any(tensor.is_floating_point() for tensor in tensors_of(examples.sample(1).read())) else 64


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
