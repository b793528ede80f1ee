"""Per-coordinate smoothness L, from Hessian-vector products alone.

The L with the least sum solves: minimise ‖L‖₁ subject to −diag(L) ⪯ H ⪯ diag(L). Its dual is to maximise
Σⱼ sⱼ·vⱼᵀHvⱼ over vectors vⱼ with signs sⱼ and Σⱼ vⱼ² = 1 in each coordinate. We climb the dual, read a shape
p off it, and scale p until it is valid.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bench.probes.lanczos import SpectralNorm, spectral_norm

GAP = 0.05
BUDGET = 2000
SIGNS = (1.0,) * 8 + (-1.0,) * 4
DAMPING = 0.3
FLOOR = 1e-3
CHECK_EVERY = 5
MAX_RANK = 24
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
class Dual:
    """A point of the dual problem. One checkpoint's is a good start for the next."""

    vectors: Tensor  # (k, d), with unit columns
    signs: Tensor  # (k,)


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
    spent, margin, lower = hessian.products, gap / 10, 0.0
    dual = _narrowed(start, hessian) if start else _widened(None, SIGNS, hessian, generator)
    first_check = CHECK_EVERY if start else 2 * CHECK_EVERY
    rounds = 0
    while True:
        rounds += 1
        dual, shape, bound = _climb(hessian, dual)
        lower = max(lower, bound)
        last = hessian.products - spent >= budget or not math.isfinite(bound)
        if not last and (rounds < first_check or rounds % CHECK_EVERY):
            continue
        shape = _floored(shape)
        if not (total := float(shape.sum())):
            return Smoothness(shape, 0.0, hessian.products - spent, dual)
        ceiling = math.inf if last else (1 + gap) * lower / ((1 + margin) * total)
        scale = _scale(hessian, shape, generator, margin, ceiling)
        valid = shape * scale.value * (1 + max(margin, scale.error))
        if last or float(valid.sum()) <= (1 + gap) * lower:
            return Smoothness(valid, lower, hessian.products - spent, dual)
        if rounds > first_check and len(dual.signs) < MAX_RANK:  # fixed signs can stall
            dual = _widened(dual, (scale.sign,) * 2, hessian, generator)


def largest_eigenvalue(hessian: Operator, generator: torch.Generator) -> float:
    """λ = ‖H‖₂."""
    return spectral_norm(lambda v: hessian(v[None])[0], _normal(1, hessian, generator)[0], 1e-3, 16).value


def diagonal(hessian: Operator, generator: torch.Generator) -> Diagonal:
    """The mean of z ⊙ Hz over random signs z."""
    total, forms = torch.zeros(hessian.dimension, dtype=torch.float64, device=hessian.device), []
    for _ in range(DIAGONAL_PROBES // 8):
        probes = _normal(8, hessian, generator).sign_()
        images = hessian(probes)
        forms.append(probes @ images.T)
        total += images.mul_(probes).sum(0)
    form = torch.stack(forms).double()
    trace_error = float(form.diagonal(dim1=1, dim2=2).std()) / math.sqrt(DIAGONAL_PROBES)
    return Diagonal(total / DIAGONAL_PROBES, trace_error, float((form - form.mT).norm() / form.norm()))


def _climb(hessian: Operator, dual: Dual) -> tuple[Dual, Tensor, float]:
    """One round: the next point, the shape p, and the lower bound at this point."""
    images = hessian(dual.vectors) * dual.signs[:, None]
    bound = float(_columnwise(images, dual.vectors).sum(dtype=torch.float64))
    peak = images.abs().max().clamp(min=torch.finfo(images.dtype).tiny)
    shape = _lengths(images.div_(peak))  # scaled, since the squares of a tiny Hessian's entries underflow
    lengths = _lengths(images.addcmul_(dual.vectors, shape, value=DAMPING))
    vectors = torch.where(lengths > 1e-15, images.div_(lengths), dual.vectors)
    return Dual(vectors, dual.signs), shape.double() * peak, bound


def _floored(shape: Tensor) -> Tensor:
    """Coordinates that the Hessian ignores keep L = 0, so that unused parameters change nothing."""
    used = shape != 0
    return torch.where(used, shape.clamp(min=FLOOR * shape[used].mean()), 0)


def _scale(hessian: Operator, shape: Tensor, generator: torch.Generator, margin: float, ceiling: float) -> SpectralNorm:
    """‖diag(p)^−½ · H · diag(p)^−½‖₂: the least factor that makes p valid."""
    root = torch.where(shape != 0, shape.rsqrt(), 0).to(hessian.dtype)
    start = _normal(1, hessian, generator)[0] * (shape != 0)
    least_steps = math.ceil(2.5 / math.sqrt(margin))
    return spectral_norm(lambda v: root * hessian((root * v)[None])[0], start, margin, least_steps, ceiling)


def _widened(dual: Dual | None, signs: tuple[float, ...], hessian: Operator, generator: torch.Generator) -> Dual:
    """Add a random vector for each of `signs`."""
    vectors = _normal(len(signs), hessian, generator)
    every = vectors.new_tensor(signs)
    if dual:
        vectors, every = torch.cat([dual.vectors, 0.1 * vectors]), torch.cat([dual.signs, every])
    return Dual(vectors.div_(_lengths(vectors)), every)


def _narrowed(dual: Dual, hessian: Operator) -> Dual:
    """The best approximation of the usual rank, so that the rank does not creep up along a run."""
    dual = Dual(dual.vectors.to(hessian.device, hessian.dtype), dual.signs.to(hessian.device, hessian.dtype))
    if len(dual.signs) == len(SIGNS):
        return dual
    same = dual.signs[:, None] == dual.signs
    mixes = torch.linalg.eigh((dual.vectors @ dual.vectors.T * same).double()).eigenvectors[:, -len(SIGNS) :].T
    vectors = mixes.to(dual.vectors) @ dual.vectors
    return Dual(vectors.div_(_lengths(vectors)), (mixes.square().to(dual.signs) @ dual.signs).sign())


def _normal(count: int, hessian: Operator, generator: torch.Generator) -> Tensor:
    return torch.randn(count, hessian.dimension, generator=generator, dtype=hessian.dtype, device=hessian.device)


def _columnwise(first: Tensor, second: Tensor) -> Tensor:
    """The dot products of the columns, without a temporary of the full size."""
    total = torch.zeros_like(first[0])
    for left, right in zip(first, second, strict=True):
        total.addcmul_(left, right)
    return total


def _lengths(vectors: Tensor) -> Tensor:
    return _columnwise(vectors, vectors).sqrt_()
