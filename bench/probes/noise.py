"""σ: the standard deviation of each coordinate of the minibatch gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench import progress
from bench.probes.examination import examine
from bench.probes.example_noise import from_examples
from bench.probes.examples import Examples
from bench.probes.fast.per_example import Routes, checked_routes
from bench.probes.gradient import Gradient, density, full_gradient, norms, sizes_of
from bench.probes.layout import fresh, in_pieces
from bench.probes.minibatch_noise import from_minibatches, is_ragged, sampling_error
from bench.probes.moments import Spread
from bench.probes.objective import Objective
from bench.probes.traits import UNEVEN

if TYPE_CHECKING:
    from bench.probes.snapshot import Findings, Snapshot

MINIBATCHES = 128  # their spread gives each σᵢ to about 6%


@dataclass(frozen=True)
class Noise:
    """The spread of the examples' gradients, with the mean that the same pass yields."""

    spread: Spread
    gradient: Gradient
    caveats: tuple[str, ...] = ()

    def sigma(self, objective: Objective) -> Tensor:
        """Of batches drawn with replacement, with any injected noise in quadrature. A full batch adds none."""
        size, injected, spread = objective.batch_size, objective.injected, self.spread.vector
        sampling = fresh(len(spread), spread.dtype, spread.device)
        sampling = torch.div(spread, math.sqrt(size), out=sampling) if size < math.inf else sampling.zero_()
        return sampling if injected is None else torch.hypot(sampling, injected.to(sampling))

    def findings(self, objective: Objective) -> Findings:
        """With the gradient's. `unseen` is the variance of its sampling error, in units of an example's."""
        sigma, grad, spread = self.sigma(objective), self.gradient.vector, self.spread
        unseen = max(0.0, 1 / self.gradient.examples - 1 / objective.examples.population)
        rms_sum, rms_squares = sizes_of(torch.hypot(*pair) for pair in in_pieces(grad, sigma))
        total, variance = sizes_of(piece for (piece,) in in_pieces(spread.vector))
        sigma = sigma.to(objective.dtype)
        found: Findings = self.gradient.findings(objective.dtype) | {"sigma": sigma, **norms("noise", sigma)}
        found["noise/l1"] *= spread.shortfall
        found["noise/phi"] *= spread.shortfall**2
        signal = found["grad/l2"] * found["grad/l2"] - variance * unseen
        found |= {
            "grad/noise_floor": total * math.sqrt(2 / math.pi * unseen) if unseen else 0.0,
            "grad/phi_rms": density(rms_sum, rms_squares, len(grad)),
            "noise/scale": variance / signal if signal > 0 else math.nan,
        }
        if spread.minibatches is not None:
            found |= {"noise/minibatches": spread.minibatches, "noise/error": spread.error}
        return found


def gradient_noise(at: Snapshot) -> Findings:
    """σ and its norms, with F and ∇F. Two more figures come free:

    φ_rms = φ(√(∇F² + σ²)), the density of the minibatch gradient's root mean square; and the gradient noise scale
    B·‖σ‖₂² / ‖∇F‖₂², the batch size at which the gradient's noise is as large as the gradient.
    """
    return at.noise.findings(at.objective)


@dataclass(frozen=True)
class FirstPass:
    """What one pass over some examples gave."""

    examples: Examples
    gradient: Gradient
    spread: Spread | None = None
    routes: Routes | None = None  # by which it found the spread


def noise_of(objective: Objective) -> Noise:
    """From per-example gradients where F has them, and otherwise from the spread of minibatch gradients."""
    with nullcontext() if objective.trusted else objective.function.remembering():
        return _completed(objective, _first_pass(objective, None, unchecked=not objective.trusted))


def examined_with_noise(objective: Objective) -> tuple[Objective, Noise]:
    """For an objective with no basis, of which no other gradient will be taken.

    The pass that σ needs anyway is compared with the plain route directly, which spares two passes. If it does not
    agree, the objective is examined in full.
    """
    accepted: list[FirstPass] = []

    def only_pass(sample: Objective, agrees: Callable[[Gradient], bool]) -> bool:
        found = _first_pass(sample, None, unchecked=False)
        accepted[:] = [found] * agrees(found.gradient)
        return bool(accepted)

    with objective.function.remembering():
        objective = examine(objective, only_pass=only_pass)
        if not accepted:
            return objective, noise_of(objective)
        first = accepted.pop()
        if first.examples is not objective.examples:  # they were a sample
            first = _first_pass(objective, first.routes, unchecked=first.routes is None)
        return objective, _completed(objective, first)


def _first_pass(objective: Objective, routes: Routes | None, unchecked: bool) -> FirstPass:
    """Routes that are given have been checked."""
    if _has_formula(objective):
        with objective.isolated():
            with progress.stage("checking the shortcuts for σ", unit="examples"):
                routes = routes or checked_routes(objective)
            one_by_one = routes.general and not routes.vectorised
            is_slower = objective.traits.uneven and one_by_one and len(objective.examples) > MINIBATCHES
            found = None if is_slower else from_examples(objective, routes, unchecked)
        if found:
            return FirstPass(objective.examples, found[1], found[0], routes)
        if not objective.traits.uneven:
            return _first_pass(objective.having(uneven=True), None, not objective.trusted)
    with progress.stage("gradient", len(objective.examples), "examples"):
        return FirstPass(objective.examples, full_gradient(objective))


def _has_formula(objective: Objective) -> bool:
    """That for unequal examples is of batches that are drawn from all of them."""
    if objective.traits.uneven and not objective.traits.coupled:
        is_drawn = objective.pooled_batch > 1 and objective.batch_size < math.inf and not is_ragged(objective)
        return is_drawn and not objective.trusted
    return not objective.traits.coupled


def _completed(objective: Objective, first: FirstPass) -> Noise:
    """The formula for unequal examples stands only where its error is below that of the minibatches."""
    spread, gradient = first.spread, first.gradient
    if spread and spread.minibatches is None:
        return Noise(spread, gradient)
    if objective.batch_size == math.inf:
        return Noise(Spread(torch.full_like(gradient.vector, math.nan)), gradient)
    if not spread or not spread.error <= sampling_error(MINIBATCHES):
        spread = from_minibatches(objective, MINIBATCHES)
    return Noise(spread, gradient, () if objective.traits.coupled else (UNEVEN,))
