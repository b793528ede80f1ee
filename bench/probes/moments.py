"""The mean and the spread of many long vectors, which come a few at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.probes.layout import fresh, in_pieces


@dataclass
class Moments:
    """Of vectors g with weights w. Groups are merged by their means, so nothing cancels where the mean is large.

    Vectors with masses n have the weights n², which is how they count in the variance of Σng/Σn.
    """

    weight: float  # Σw
    centre: Tensor  # Σwg / Σw
    squares: Tensor  # Σw(g − centre)²
    total: Tensor | None = None  # Σng, with masses

    @classmethod
    def empty(cls, size: int, dtype: torch.dtype, device: torch.device, with_masses: bool = False) -> Moments:
        return cls(0.0, *(fresh(size, dtype, device).zero_() for _ in range(2 + with_masses)))

    @classmethod
    def of_rows(cls, rows: Tensor, masses: Tensor | None = None) -> Moments:
        """Overwrites `rows`."""
        if masses is None:
            return cls(len(rows), centre := rows.mean(0), rows.sub_(centre).square_().sum(0))
        n, weight = masses.to(rows), _weight(masses)
        centre, total = n.square() @ rows / (weight or 1), n @ rows
        return cls(weight, centre, n.square() @ rows.sub_(centre).square_(), total)

    @classmethod
    def of_sums(cls, sums: Sequence[Tensor], count: int, masses: Tensor | None = None) -> Moments:
        """From Σwg, Σwg² and, with masses, Σng. These do cancel, unless they are in float64."""
        first, second, *total = (part.flatten() for part in sums)
        weight = count if masses is None else _weight(masses)
        centre = first / weight
        return cls(weight, centre, torch.addcmul(second, first, centre, value=-1), *total)

    @classmethod
    def of_each(cls, vector: Callable[[int], Tensor], count: int, masses: Tensor | None = None) -> Moments:
        """Of `count` vectors that are made one at a time, in fresh memory."""
        (first, n), *others = (
            pair for pair in enumerate([1] * count if masses is None else masses.tolist()) if pair[1]
        )
        centre = vector(first)
        found = cls(n * n, centre, torch.zeros_like(centre), None if masses is None else n * centre)
        for index, n in others:
            each = vector(index)
            if found.total is not None:
                found.total.add_(each, alpha=n)
            found.weight += n * n
            found._move(each.sub_(centre), n * n)
        return found

    def __getitem__(self, where: slice) -> Moments:
        """A view of some coordinates, with a weight of its own."""
        total = None if self.total is None else self.total[where]
        return Moments(self.weight, self.centre[where], self.squares[where], total)

    def add(self, other: Moments) -> None:
        if other.weight:
            self.weight += other.weight
            self._move(other.centre - self.centre, other.weight)
            self.squares += other.squares
            if self.total is not None and other.total is not None:
                self.total += other.total

    def add_vector(self, vector: Tensor, weight: float) -> None:
        """One that has no mass."""
        self.weight += weight
        for centre, squares, piece in in_pieces(self.centre, self.squares, vector):
            Moments(self.weight, centre, squares)._move(piece - centre, weight)

    def _move(self, offset: Tensor, weight: float) -> None:
        """Welford's step, for a mean that lies `offset` from the centre. Its `weight` has been counted already."""
        share = weight / self.weight
        self.squares.addcmul_(offset, offset, value=weight * (1 - share))
        self.centre.add_(offset, alpha=share)


@dataclass(frozen=True)
class Spread:
    """σ for a batch of one, and what is needed to trust it."""

    vector: Tensor  # (d,)
    minibatches: int | None = None  # behind it; 0 if it is from the formula for unequal examples, and None if exact
    error: float = 0.0  # of a typical coordinate, relative
    shortfall: float = 1.0  # the factor by which its 1-norm is expected to be too small


def _weight(masses: Tensor) -> float:
    return float(masses.square().sum())
