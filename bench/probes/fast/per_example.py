"""Per-example gradients of one chunk: by layer formulas where they hold, else by vmap, else one by one."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.func import grad, vmap

from bench.probes.batch import map_tensors, take, tensors_of, with_tensors
from bench.probes.binding import Tensors
from bench.probes.criterion import PreciseLoss
from bench.probes.examples import Block
from bench.probes.fast.layers import PRODUCTS_FOR_DELTAS, Taps, blocks_of, is_blockwise
from bench.probes.gradient import piece_gradients
from bench.probes.isolation import unfused_attention
from bench.probes.layout import Layout, fresh
from bench.probes.objective import Objective
from bench.probes.traits import LARGE, SAMPLE, most_in_a_trial


@dataclass(frozen=True)
class Routes:
    """How each parameter's per-example gradients are found."""

    general: frozenset[str]  # the parameters that have no formula, or a wrong one
    vectorised: bool  # whether vmap may do those


class ChunkGradients:
    """One pass over a chunk, from which any example's gradient in any parameter can be had.

    That is the gradient of the example's own mean loss, and 0 if all its labels are ignored.
    """

    def __init__(self, objective: Objective, block: Block, routes: Routes) -> None:
        self.objective, self.block, self.size = objective, block, len(block)
        self.chunk = objective.read(block)
        cuttable = self.chunk.rows == self.size
        tapped = cuttable and len(routes.general) < len(objective.weights)
        kernels = objective.traits.kernels(PRODUCTS_FOR_DELTAS)
        with objective.holding(objective.uncopied()) as leaves, objective.widening():
            self.taps = Taps(leaves, self.size)
            result = objective.forward(self.chunk, leaves, kernels, *[self.taps] * tapped)
            self.loss, self.masses = result.loss.detach(), result.masses
            shares = self.masses * self.size / self.masses.sum()
            is_even = bool((self.masses == self.masses[0]).all())
            self.taps.backward(result.loss * self.size, None if is_even else torch.where(shares > 0, 1 / shares, 0))
        self.general = [name for name in leaves if not tapped or name in self.taps.unknown | routes.general]
        self.vectorised = routes.vectorised and cuttable

    @torch.no_grad()
    def by_formula(self, name: str, rows: slice) -> Tensor:
        """(rows, parameter size), summed over the parameter's uses, in fresh memory."""
        uses, weight, chosen = self.taps.uses.get(name), self.objective.weights[name], range(self.size)[rows]
        if not uses:
            return weight.new_zeros(len(chosen), weight.numel())
        if len(chosen) == 1 and is_blockwise(uses):
            total = fresh(weight.numel(), weight.dtype, weight.device)
            for where, gradient in blocks_of(uses):
                total[where] = gradient(chosen[0])
            return total[None]
        total = uses[0].per_example(rows)
        for use in uses[1:]:
            total += use.per_example(rows)
        return total

    @torch.enable_grad()
    def by_autograd(self, rows: slice) -> Tensors:
        """The same for all the general parameters."""
        if not self.general:
            return {}
        if self.vectorised:
            with suppress(RuntimeError, ValueError):  # a branch that vmap refuses may be taken only now
                return self.by_vmap(rows)
        found = one_by_one(self.objective, self.block[rows], self.general)
        return {name: part.clone() if len(part) == 1 else part for name, part in found.items()}

    def by_vmap(self, rows: slice) -> Tensors:
        objective, batch = self.objective, take(self.chunk.batch, rows)

        def loss(chosen: Tensors, example: list[Tensor]) -> Tensor:
            own = with_tensors(batch, (t.expand(1 + objective.traits.doubles, *t.shape) for t in example))
            with objective.holding(objective.weights | chosen):
                return objective.function(map_tensors(torch.clone, own)).reshape(())

        with unfused_attention(), objective.widening(), PreciseLoss(objective.traits.precise):
            chosen = {name: objective.weights[name] for name in self.general}
            found = vmap(grad(loss), in_dims=(None, 0), randomness="same")(chosen, tensors_of(batch))
        counted = (self.masses[rows] > 0).to(objective.device)[:, None]
        return {name: torch.where(counted, part.reshape(len(part), -1), 0) for name, part in found.items()}


def one_by_one(objective: Objective, block: Block, names: Collection[str]) -> Tensors:
    """The plain route: each example is collated alone, and has a backward pass of its own.

    A lone example's gradients are not copied, and may share their memory.
    """
    rows: dict[str, list[Tensor]] = {name: [] for name in names}
    for _, parts in piece_gradients(objective, (block[at : at + 1] for at in range(len(block)))):
        for name, part in zip(objective.weights, parts, strict=True):
            if name in rows:
                rows[name].append(part.reshape(1, -1))
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in rows.items()}


def checked_routes(objective: Objective) -> Routes:
    """Compare the formulas, and then vmap, with the plain route, for each of a few examples.

    A formula fails where time is the first axis, or where collating sorts the examples. One that does not fit here is
    never used: in a chunk of another size it might fit by chance.
    """
    names, block = frozenset(objective.weights), objective.examples.sample(min(SAMPLE, most_in_a_trial(objective)))
    # A large model's gradients are compared one at a time. Their mean is checked later, which covers the last one.
    large = objective.layout.dimension > LARGE
    groups = [slice(row, row + 1) for row in range(max(1, len(block) - 1))] if large else [slice(None)]
    plain = lru_cache(1)(lambda index: one_by_one(objective, block[groups[index]], objective.weights))

    def wrong(chosen: Collection[str], gradients: Callable[[slice], Callable[[str], Tensor]]) -> frozenset[str]:
        found: set[str] = set()
        for index, rows in enumerate(groups):
            truth, of = plain(index), gradients(rows)
            fast = (of(name) if name in chosen else right for name, right in truth.items())
            found.update(Layout.of(truth).differing(fast, truth.values(), 1e-3))
            del truth
            if large:
                plain.cache_clear()
        return frozenset(found)

    routes = Routes(names, vectorised=False)
    with suppress(Exception):
        chunk = ChunkGradients(objective, block, Routes(frozenset(), vectorised=False))
        failed = wrong(names.difference(chunk.general), lambda rows: partial(chunk.by_formula, rows=rows))
        routes = Routes(failed.union(chunk.general), vectorised=False)
    if routes.general and not objective.traits.direct:
        with suppress(Exception):  # vmap refuses .item(), masks as indices and some custom functions
            chunk = ChunkGradients(objective, block, routes)
            return replace(routes, vectorised=not wrong(chunk.general, lambda rows: chunk.by_vmap(rows).__getitem__))
    return routes
