"""The densities, and what the paper predicts from them. An undefined figure is NaN."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a report uses these formulas, and should not wait for torch
    from torch import Tensor


def density(vectors: Tensor) -> Tensor:
    """φ(v) = ‖v‖₁² / (d‖v‖₂²) along the last axis: 1/d for one spike, 1 for a flat vector."""
    sizes = vectors.double().abs()
    return sizes.sum(-1).square() / (sizes.shape[-1] * sizes.square().sum(-1))


def peak_density(vectors: Tensor) -> Tensor:
    """φ̃(v) = ‖v‖₁ / (d‖v‖∞) along the last axis."""
    sizes = vectors.double().abs()
    return sizes.mean(-1) / sizes.amax(-1)


def r1(grad_phi: float, curvature_phi: float) -> float:
    """R₁ = √(φ(∇F) / φ̃(L)): SGD's noiseless term over AdaGrad's (eq. 17)."""
    return math.sqrt(_divide(grad_phi, curvature_phi))


def r2(grad_phi: float, noise_phi: float, curvature_phi: float) -> float:
    """R₂ = √φ(∇F) / (φ(σ)·φ̃(L))^¼: SGD's noise term over AdaGrad's (eq. 17)."""
    return _divide(math.sqrt(grad_phi), (noise_phi * curvature_phi) ** 0.25)


def c1(curvature_phi: float) -> float:
    """C₁ = φ̃(L)^−½, which replaces R₁ in Jiang, Maladkar and Mokhtari (COLT 2025)."""
    return r1(1.0, curvature_phi)


def c2(sigma: Tensor, smoothness: Tensor) -> float:
    """C₂ = (ρ² / φ(σ))^¼ with ρ = Σσᵢ√Lᵢ / (‖σ‖₂√‖L‖₁), which replaces R₂ there."""
    sigma, smoothness = sigma.double(), smoothness.double()
    alignment = (sigma * smoothness.sqrt()).sum() / (sigma.norm() * smoothness.sum().sqrt())
    return float((alignment.square() / density(sigma)) ** 0.25)


def regime(noise_l1: float, curvature_l1: float, gap: float) -> float:
    """κ = ‖σ‖₁ / √(‖L‖₁Δ). The paper's comparison assumes κ ≪ 1."""
    return _divide(noise_l1, math.sqrt(curvature_l1 * gap)) if gap > 0 else math.nan


def adagrad_terms(noise_l1: float, curvature_l1: float, gap: float, steps: float) -> tuple[float, float, float]:
    """Eq. 18's a = √(‖L‖₁Δ/T), b = (‖σ‖₁²‖L‖₁Δ/T)^¼ and c = ‖σ‖₁/T^¼."""
    a = math.sqrt(curvature_l1 * gap / steps)
    return a, math.sqrt(noise_l1 * a), noise_l1 / steps**0.25


def predicted_ratio(r1: float, r2: float, noise_l1: float, curvature_l1: float, gap: float, steps: float) -> float:
    """(R₁a + R₂b) / (a + b + c): SGD's bound (eq. 16) over AdaGrad's (eq. 18), without their constants."""
    if not (gap > 0 and 0 < steps < math.inf):
        return math.nan
    a, b, c = adagrad_terms(noise_l1, curvature_l1, gap, steps)
    return _divide(r1 * a + (r2 * b if b else 0.0), a + b + c)  # without noise, R₂ is undefined and not needed


def _divide(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan
