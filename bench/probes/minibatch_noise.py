"""σ as the spread of minibatch gradients, for an F whose examples have no gradients of their own."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bench import progress
from bench.probes.examples import Block
from bench.probes.gradient import added, piece_gradients
from bench.probes.layout import Layout
from bench.probes.moments import Moments, Spread
from bench.probes.objective import Objective
from bench.probes.traits import LARGE

TOLERANCE = 0.1  # in ‖σ‖₁ and φ(σ), at which a large model's minibatches may stop
LEAST, EVERY = 16, 8  # minibatches before the first check of that, and between two
WATCHED = 2**16  # coordinates, at most, of which every minibatch's value is kept for that check


def sampling_error(minibatches: int) -> float:
    """The relative standard error of the standard deviation of so many normal values."""
    return 1 / math.sqrt(2 * (minibatches - 1)) if minibatches > 1 else math.nan


def is_ragged(objective: Objective) -> bool:
    """Blocks of different shapes cannot be mixed, so their own batches serve."""
    return len(objective.examples.blocks) > 1 or not objective.examples.divisible


def from_minibatches(objective: Objective, most: int) -> Spread:
    """Of up to `most` batches that are drawn with replacement. Batches of one are no draw, but every example once."""
    examples, ragged, large = objective.examples, is_ragged(objective), objective.layout.dimension > LARGE
    size = objective.micro_batch if ragged else objective.pooled_batch
    drawn = size > 1 and not ragged
    if drawn:
        batches = examples.minibatches(size, most)
    else:
        batches = examples.pieces(1) if size == 1 else examples.epoch(size, objective.traits.rigid)
    # Our own models take every minibatch, so that their figures can be compared with those of stored runs.
    jackknife = Jackknife(objective.layout) if drawn and large and not objective.trusted else None
    moments = Moments.empty(objective.layout.dimension, objective.dtype if large else torch.float64, objective.device)
    count = 0
    with objective.isolated(), progress.stage("noise", size * most if drawn else len(examples), "examples"):
        for count, (weight, vector) in enumerate(_gradients(objective, batches, size // objective.micro_batch), 1):
            moments.add_vector(vector, weight)
            if jackknife:
                jackknife.add(vector)
                if count >= LEAST and count % EVERY == 0 and jackknife.estimates()[1] <= TOLERANCE:
                    break
    freedom = count - (size > 1)
    spread = moments.squares.div_(freedom).sqrt_() if freedom > 0 else moments.squares.fill_(math.nan)
    shortfall = jackknife.estimates()[0] if jackknife and count >= LEAST else 1.0
    return Spread(spread, count, sampling_error(count) if size > 1 else 0.0, shortfall)


class Jackknife:
    """The errors of ‖σ‖₁ and φ(σ), from what they would be without each minibatch in turn.

    It watches the same number of coordinates in each parameter, so that a small one with much noise is not missed.
    """

    def __init__(self, layout: Layout) -> None:
        generator, each = torch.Generator().manual_seed(0), max(1, WATCHED // len(layout.sizes))
        chosen, shares, start = [], [], 0
        for size in layout.sizes:
            own = torch.arange(size) if size <= each else torch.randint(size, (each,), generator=generator)
            chosen.append(start + own)
            shares.append(torch.full((len(own),), size / max(1, len(own)), dtype=torch.float64))
            start += size
        self.chosen, self.shares = torch.cat(chosen), torch.cat(shares)
        self.rows: list[Tensor] = []

    def add(self, vector: Tensor) -> None:
        self.chosen = self.chosen.to(vector.device)
        self.rows.append(vector[self.chosen])

    def estimates(self) -> tuple[float, float]:
        """The factor by which ‖σ‖₁ is too small; and a bound on the relative error that remains in it and in φ(σ).

        The root of an unbiased variance is too small by a term in 1/m, which shows in the roots of m − 1 values.
        The bound is three standard errors, and half the correction for what that leaves out.
        """
        rows, count = torch.stack(self.rows).double(), len(self.rows)
        shares, squares = self.shares.to(rows.device), rows.sub_(rows.mean(0)).square_()
        sums = squares.sum(0)
        without = squares.mul_(-count / (count - 1)).add_(sums).clamp_(min=0).div_(count - 2)
        variances, l1 = without @ shares, without.sqrt_() @ shares
        correction = (count - 1) * float(1 - l1.mean() / ((sums / (count - 1)).sqrt() @ shares))
        if not math.isfinite(correction):  # there is no noise, or it has overflowed: more minibatches would not help
            return 1.0, 0.0
        errors = [math.sqrt(count - 1) * float(each.log().std(correction=0)) for each in (l1, l1.square() / variances)]
        return 1 + correction, max(3 * errors[0] + abs(correction) / 2, 3 * errors[1] + abs(correction))


def _gradients(objective: Objective, batches: Iterable[Block], passes: int) -> Iterator[tuple[int, Tensor]]:
    """The size and the gradient of each batch that has a counted label. Each is run in so many passes."""
    size = objective.micro_batch
    if passes == 1:
        for result, parts in piece_gradients(objective, batches):
            if result.mass:
                yield len(result.masses), objective.pull(added(None, parts, 1, objective.dtype))
        return
    for batch in batches:
        total, mass = None, 0.0
        for result, parts in piece_gradients(objective, (batch[at : at + size] for at in range(0, len(batch), size))):
            total, mass = added(total, parts, result.mass, torch.float64), mass + result.mass
        if total is not None and mass:
            yield len(batch), objective.pull(total.div_(mass)).to(objective.dtype)
