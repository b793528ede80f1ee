"""F and its full gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench import signals
from bench.errors import InputError
from bench.probes.examples import Block
from bench.probes.fast.matrices import PRODUCTS
from bench.probes.layout import Vector, fresh, in_pieces
from bench.probes.objective import Evaluation, Objective

if TYPE_CHECKING:
    from bench.probes.snapshot import Findings, Snapshot


@dataclass(frozen=True)
class Gradient:
    """F and ∇F over some examples."""

    loss: float
    vector: Tensor  # (d,)
    examples: int

    def findings(self, dtype: torch.dtype) -> Findings:
        grad = self.vector.to(dtype)
        return {"loss": self.loss, "grad": grad, **norms("grad", grad), "grad/examples": self.examples}


def gradient_density(at: Snapshot) -> Findings:
    """F, ∇F and its norms. On a part of the training set also σ, which says how far off they may be."""
    objective = at.objective
    return at.gradient.findings(objective.dtype) if at.is_whole else at.noise.findings(objective)


def norms(prefix: str, vector: Tensor) -> dict[str, float]:
    l1, squares = sizes_of(piece for (piece,) in in_pieces(vector))
    return {f"{prefix}/l1": l1, f"{prefix}/l2": math.sqrt(squares), f"{prefix}/phi": density(l1, squares, len(vector))}


def sizes_of(pieces: Iterable[Tensor]) -> list[float]:
    """‖v‖₁ and ‖v‖₂² of a vector that comes in pieces, summed in float64."""
    wide = (piece.abs().double() for piece in pieces)
    return torch.stack([torch.stack([piece.sum(), piece @ piece]) for piece in wide]).sum(0).tolist()


def density(l1: float, squares: float, dimension: int) -> float:
    """φ from ‖v‖₁ and ‖v‖₂²."""
    return l1 * l1 / (dimension * squares) if squares else math.nan


def full_gradient(objective: Objective) -> Gradient:
    """Sum over all of the objective's examples, in chunks, in float64."""
    with objective.isolated():
        found = mean_gradient(objective, objective.traits.pieces(objective))
    return Gradient(found.loss, objective.pull(found.vector), found.examples)


def piece_gradients(objective: Objective, pieces: Iterable[Block]) -> Iterator[tuple[Evaluation, list[Tensor]]]:
    """Each piece's gradient in the model's own weights, by parameter. One whose labels are all ignored has zeros."""
    for index, piece in enumerate(pieces):
        signals.check()
        chunk, kernels = objective.read(piece, index), objective.traits.kernels(PRODUCTS)
        with objective.evaluating(chunk, kernels, weights=objective.uncopied()) as result:
            parts = result.parts()
        yield result, parts if result.mass else [torch.zeros_like(part) for part in parts]
        del parts  # before the next ones are made


def mean_gradient(objective: Objective, pieces: Iterable[Block], dtype: torch.dtype = torch.float64) -> Gradient:
    """In the model's own weights. Call this inside `objective.isolated()`."""
    return averaged(piece_gradients(objective, pieces), dtype)


def averaged(terms: Iterable[tuple[Evaluation, Vector]], dtype: torch.dtype = torch.float64) -> Gradient:
    """Each gradient counts as much as its examples do. They are summed in `dtype`."""
    sums: Tensor | None = None
    losses, total, count = [], 0.0, 0
    for result, gradient in terms:
        if mass := result.mass:
            sums = added(sums, [gradient] if isinstance(gradient, Tensor) else list(gradient), mass, dtype)
            losses.append(mass * result.loss.detach().double())
        total, count = total + mass, count + len(result.masses)
        del gradient  # before the next one is made
    if sums is None:
        raise InputError("Every label is ignored, so there is no loss to measure.")
    return Gradient(float(torch.stack(losses).sum()) / total, sums.div_(total), count)


def added(flat: Tensor | None, parts: list[Tensor], factor: float, dtype: torch.dtype) -> Tensor:
    """flat += factor·parts, starting from zeros of `dtype`."""
    sizes = [part.numel() for part in parts]
    flat = fresh(sum(sizes), dtype, parts[0].device).zero_() if flat is None else flat
    if not flat.is_cpu:  # each call counts there
        return flat.add_(torch.cat([part.reshape(-1) for part in parts]), alpha=factor)
    for whole, part in zip(flat.split(sizes), parts, strict=True):
        if part.dtype == dtype:
            whole.view(part.shape).add_(part, alpha=factor)
        else:  # PyTorch would convert all of it first
            for running, piece in in_pieces(whole, part.reshape(-1)):
                running.add_(piece, alpha=factor)
    return flat
