"""The losses, gradients and scores of a cohort's members over whole datasets, for all members at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bench.engine.basis import stacked
from bench.engine.functional import one_member, rows
from bench.engine.rewrites import operations
from bench.engine.route import Backend
from bench.probes.batch import size_of
from bench.probes.binding import Tensors
from bench.probes.criterion import PreciseLoss
from bench.probes.examples import Examples
from bench.probes.fast.threads import Workers
from bench.probes.gradient import Gradient
from bench.probes.objective import Objective
from bench.problem import Batch

if TYPE_CHECKING:
    from bench.engine.cohort import Cohort

TRACE_BYTES = 2**29  # of activations in one pass over the examples: with fewer, tracing costs more than it saves

Evaluate = Callable[[Tensor, Tensors, Batch], Tensors]


class Population:
    """A cohort's members at these weights. The probes check this shortcut, and take it only where F is a plain mean."""

    def __init__(self, cohort: Cohort, weights: Tensor) -> None:
        self.cohort, self.weights, self.task, self.functional = cohort, weights, cohort.first, cohort.functional
        self.traits, backend = self.task.objective.traits, cohort.backend
        self.backend = backend if backend.vectorised else replace(backend, channels_last=self.traits.channels_last)

    def gradients(self, examples: Examples, members: Sequence[int]) -> list[Gradient]:
        found = self._means(self._gradients, examples, members)
        basis = stacked([self.cohort.tasks[member].basis for member in members])
        grads = (basis.pull(found["grad"]) if basis else found["grad"]).cpu()  # one transfer, and not one for each norm
        return [Gradient(loss, grad, len(examples)) for loss, grad in zip(found["loss"].tolist(), grads, strict=True)]

    def scores(self, members: Sequence[int], loss: bool, held_out: bool) -> list[dict[str, float]]:
        columns = self._means(self.functional.losses, self.task.batches.examples, members) if loss else {}
        for split, examples in self.task.held_out.items() if held_out else ():
            found = self._means(self.functional.scores, examples, members, held_out=True)
            columns |= {f"{split}/{name}": column for name, column in found.items()}
        values = {name: column.tolist() for name, column in columns.items()}
        return [{name: values[name][index] for name in values} for index in range(len(members))]

    def _gradients(self, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend) -> Tensors:
        return dict(zip(("loss", "grad"), self.functional.gradients(weights, constants, batch, backend), strict=True))

    def _means(
        self,
        function: Callable[[Tensor, Tensors, Batch, Backend], Tensors],
        examples: Examples,
        members: Sequence[int],
        held_out: bool = False,
    ) -> Tensors:
        """The means over `examples` of what `function` returns for the members, in float64."""
        objective, chosen = self.task.objective.on(examples), list(members)
        weights, constants = self.weights[chosen], rows(self.cohort.constants, chosen)  # copies: BatchNorm writes
        traits = replace(self.traits, coupled=False) if held_out else self.traits

        def evaluate(weights: Tensor, constants: Tensors, batch: Batch) -> Tensors:
            with PreciseLoss():
                return function(weights, constants, batch, self.backend)

        with objective.isolated((lambda layer: False) if held_out else None):
            if not held_out and self._threads_pay(objective):
                return self._means_on_threads(function.__name__, evaluate, objective, weights, constants)
            chunks = traits.chunks(objective, copies=len(chosen) if self.backend.vectorised else 1)
            return _weighted((size_of(chunk), evaluate(weights, constants, chunk)) for chunk in chunks)

    def _threads_pay(self, objective: Objective) -> bool:
        size, count = self.traits.chunk_size(objective), len(objective.examples)
        apart = self.backend.traced and not (self.backend.vectorised or self.weights.is_cuda or self.traits.coupled)
        return apart and count >= 2 * size and len(self.weights) * count * self.traits.example_bytes >= TRACE_BYTES

    def _means_on_threads(
        self, name: str, evaluate: Evaluate, objective: Objective, weights: Tensor, constants: Tensors
    ) -> Tensors:
        """Each core takes whole chunks, through a program that is traced for one member and one whole chunk."""
        size = self.traits.chunk_size(objective)
        arguments = one_member(0, weights, constants, next(objective.chunks(size)), shared=True)
        key = "mean", name, size, self.backend
        program = self.cohort.programs.of(key, evaluate, arguments, rewrites=operations(self.backend))

        @torch.inference_mode()
        def work(chunk: Batch) -> tuple[int, Tensors]:
            each = (program(*one_member(member, weights, constants, chunk, True)) for member in range(len(weights)))
            return size, tree_map(lambda *parts: torch.cat(parts), *each)

        chunks, count = objective.chunks(size), len(objective.examples) // size
        with Workers.of(count, weights.device).map(work, islice(chunks, count)) as whole:
            return _weighted(chain(whole, ((size_of(chunk), evaluate(weights, constants, chunk)) for chunk in chunks)))


def _weighted(terms: Iterator[tuple[int, Tensors]]) -> Tensors:
    sums: Tensors = {}
    total = 0
    for count, parts in terms:
        sums = sums or {name: torch.zeros_like(part, dtype=torch.float64) for name, part in parts.items()}
        for name, part in parts.items():
            sums[name].add_(part, alpha=count)
        total += count
    return {name: part / total for name, part in sums.items()}
