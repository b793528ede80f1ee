"""σ and ∇F in one pass, from the gradients of single examples.

Where examples count alike, σ is exact. Where example i has nᵢ counted labels, a batch's gradient is Σnᵢgᵢ / Σnᵢ. To
first order in 1/B, its variance is Var(nᵢ(gᵢ − ∇F)) / (B·n̄²).
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from bench import progress, signals
from bench.probes.examples import Block
from bench.probes.fast.layers import blocks_of, is_blockwise
from bench.probes.fast.per_example import ChunkGradients, Routes
from bench.probes.gradient import Gradient, mean_gradient
from bench.probes.layout import in_pieces
from bench.probes.moments import Moments, Spread
from bench.probes.objective import Objective
from bench.probes.traits import LARGE, MOST_IN_A_PASS, workspace

CANCELLING = 30  # where mean² exceeds this many variances, float32 sums of squares lose σ's fifth digit
FEW_CHUNKS = 8  # whose sum a large model need not take in float64


def from_examples(
    objective: Objective, routes: Routes, unchecked: bool, dtype: torch.dtype | None = None
) -> tuple[Spread, Gradient] | None:
    """None if the examples count unequally, and `Traits.uneven` does not say so or their masses cannot be told.

    Routes that were right on a few examples are `unchecked` until they have given the right mean of many.
    `dtype` is that of the sums of squares that may cancel.
    """
    layout, uneven, dtype = objective.layout, objective.traits.uneven, dtype or objective.dtype
    pieces = list(objective.traits.pieces(objective))
    narrow = layout.dimension > LARGE and len(pieces) <= FEW_CHUNKS
    # They are made after the first backward pass, whose own memory is free again by then.
    sums = cache(lambda: Moments.empty(layout.dimension, dtype if narrow else torch.float64, objective.device, uneven))
    losses, masses, summed = [], [], set()
    for done, piece in enumerate(progress.track(pieces, "noise", sum(map(len, pieces)), "examples", len), 1):
        signals.check()
        chunk = ChunkGradients(objective, piece, routes)
        masses.append(chunk.masses)
        if not (uneven or (masses[0][0] > 0 and (chunk.masses == masses[0][0]).all())):
            return None
        if mass := float(chunk.masses.sum()):
            losses.append(mass * chunk.loss.double())
            with torch.no_grad():
                summed |= _add(sums(), chunk, dtype)
        del chunk
        if unchecked and losses and (sum(map(len, masses)) >= MOST_IN_A_PASS or done == len(pieces)):
            unchecked = False
            if wrong := _differing(objective, sums(), torch.cat(masses), pieces[:done]):
                general = Routes(routes.general.union(wrong), vectorised=False)
                return None if uneven else from_examples(objective, general, False, dtype)
    if uneven and not _masses_are_the_examples(objective, pieces, masses):
        return None
    if dtype != torch.float64 and any(_cancels(sums()[where]) for name, where in _places(objective) if name in summed):
        sums.cache_clear()
        return from_examples(objective, routes, False, torch.float64)
    every = torch.cat(masses)
    spread, mean = _finished(objective, sums(), every)
    return spread, Gradient(float(torch.stack(losses).sum()) / float(every.sum()), mean, len(every))


def formula_error(masses: Tensor, batch: int, covariance: float) -> float:
    """About how far the formula is from a typical σᵢ, relative: the size of the terms in 1/B that it leaves out.

    With xᵢ = nᵢ/n̄ − 1, example i's part of σ is off by xᵢ/B, and all of σ by (1.5·Var x + 2.5·`covariance`)/B.
    `covariance` is the square of that between xᵢ and nᵢ(gᵢ − ∇F), over the latter's variance.
    """
    x, weights = masses / masses.mean() - 1, masses.square()
    uneven = math.sqrt(weights @ x.square() / weights.sum())
    return math.hypot(uneven, 1.5 * float(x.square().mean()) + 2.5 * covariance) / batch


def _finished(objective: Objective, moments: Moments, masses: Tensor) -> tuple[Spread, Tensor]:
    """With ∇F, in the objective's basis. They take the memory of `moments`."""
    mean, squares = moments.centre, moments.squares.clamp_(min=0)
    minibatches, error = None, 0.0
    if moments.total is None:
        squares.div_(len(masses))
    else:
        scale = len(masses) / float(masses.sum()) ** 2
        mean = moments.total.div_(float(masses.sum()))
        offset = moments.centre.sub_(mean)
        squares.addcmul_(offset, offset, value=moments.weight).mul_(scale)
        covariance = (moments.weight * scale * offset.norm()) ** 2 / squares.sum()
        minibatches, error = 0, formula_error(masses, objective.pooled_batch, float(covariance.nan_to_num()))
    spread = squares.sqrt_()
    if objective.basis and not _mixes(objective):
        mean, spread = objective.pull(mean), objective.pull(spread).abs()
    return Spread(spread, minibatches, error), mean


def _differing(objective: Objective, moments: Moments, masses: Tensor, pieces: Sequence[Block]) -> list[str]:
    """The parameters whose mean over these pieces is not that of plain backward passes."""
    plain = mean_gradient(objective, pieces, objective.dtype).vector
    plain = objective.pull(plain) if _mixes(objective) else plain
    mean = moments.centre if moments.total is None else moments.total / float(masses.sum())
    spread = math.sqrt(max(0.0, float(moments.squares.nansum())) / moments.weight)
    wrong = objective.layout.differing(mean, plain, 1e-3, 1e-5 * spread)
    return list(objective.weights) if wrong and _mixes(objective) else wrong


def _masses_are_the_examples(objective: Objective, pieces: Sequence[Block], masses: list[Tensor]) -> bool:
    """The loss may see its labels in another order. So the heaviest example and the lightest are also run alone."""
    every, size = torch.cat(masses), len(pieces[0])
    if every.min() == every.max():
        return False
    for index in map(int, (every.argmax(), every.argmin())):
        alone = objective.read(pieces[index // size][index % size : index % size + 1])
        with objective.evaluating(alone, weights=objective.uncopied()) as result:
            if not math.isclose(result.mass, every[index], rel_tol=1e-5):
                return False
    return True


def _cancels(moments: Moments) -> bool:
    pairs = in_pieces(moments.centre, moments.squares)
    return any(bool((moments.weight * centre.square() > CANCELLING * squares).any()) for centre, squares in pairs)


def _mixes(objective: Objective) -> bool:
    return objective.basis is not None and not objective.basis.diagonal


def _places(objective: Objective) -> Iterator[tuple[str, slice]]:
    start = 0
    for name, size in zip(objective.layout.shapes, objective.layout.sizes, strict=True):
        yield name, slice(start, start := start + size)


def _add(moments: Moments, chunk: ChunkGradients, dtype: torch.dtype) -> set[str]:
    """Returns the parameters that were added as sums of squares."""
    objective, masses = chunk.objective, None if moments.total is None else chunk.masses

    def of_rows(gradients: Tensor, rows: slice) -> Moments:
        return Moments.of_rows(gradients, None if masses is None else masses[rows])

    if _mixes(objective):  # each example's whole gradient is needed
        for rows in _slices(chunk, objective.layout.dimension):
            general = chunk.by_autograd(rows)
            parts = [general[name] if name in general else chunk.by_formula(name, rows) for name in objective.weights]
            moments.add(of_rows(objective.pull(torch.cat(parts, 1)), rows))
        return set()
    own, summed = {name: moments[where] for name, where in _places(objective)}, set()
    for name, moment in own.items():
        progress.advance()
        if name in chunk.general:
            continue
        uses = chunk.taps.uses.get(name, [])
        if len(uses) == 1 and (sums := uses[0].power_sums(dtype, masses)):
            moment.add(Moments.of_sums(sums, chunk.size, masses))
            summed.add(name)
        elif is_blockwise(uses):
            for where, gradient in blocks_of(uses):
                moment[where].add(Moments.of_each(gradient, chunk.size, masses))
        else:
            for rows in _slices(chunk, len(moment.centre)):
                moment.add(of_rows(chunk.by_formula(name, rows), rows))
    for rows in _slices(chunk, sum(len(own[name].centre) for name in chunk.general)):
        for name, part in chunk.by_autograd(rows).items():
            own[name].add(of_rows(part, rows))
    moments.weight += chunk.size if masses is None else float(masses.square().sum())
    return summed


def _slices(chunk: ChunkGradients, width: int) -> Iterator[slice]:
    """Groups of examples whose gradients of this width fit in the workspace."""
    row_bytes = max(1, width) * chunk.objective.dtype.itemsize
    step = max(8, workspace(chunk.objective.device) // (4 * row_bytes))
    return (slice(start, start + step) for start in range(0, chunk.size, step))
