"""One model, run on many sets of weights in place of its own. A shortcut: `trial` says which models bear it."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from bench.engine.rewrites import layers
from bench.engine.route import Backend
from bench.probes.batch import take
from bench.probes.binding import Bound, Tensors
from bench.probes.fast.kernels import PLANES, Replacing
from bench.probes.isolation import unfused_attention
from bench.probes.layout import Layout
from bench.problem import Batch, Problem


class Functional:
    """A problem's loss and scores as functions of weights (K, d) and of constants with a row for each member.

    Unless a batch is `shared`, it has a row for each member too.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.loss, self.scored = Bound(problem.model, problem.loss), Bound(problem.model, self._scores)
        self.pools = any(isinstance(layer, nn.AvgPool2d) for layer in problem.model.modules())

    def gradients(
        self, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend, shared: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The losses (K,) and their gradients (K, d)."""
        if not backend.vectorised and len(weights) > 1:  # one graph at a time stays in the cache
            members = (one_member(member, weights, constants, batch, shared) for member in range(len(weights)))
            losses, grads = zip(*(self.gradients(*own, backend, shared) for own in members), strict=True)
            return torch.cat(losses), torch.cat(grads)
        with torch.enable_grad():
            leaf = weights.detach().requires_grad_()
            loss = self._each(self.loss, leaf, constants, batch, backend, shared).reshape(len(leaf))
            return loss.detach(), torch.autograd.grad(
                loss, leaf, torch.ones(len(leaf), dtype=loss.dtype, device=loss.device)
            )[0]

    @torch.no_grad()
    def losses(self, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend) -> Tensors:
        return {"loss": self._each(self.loss, weights, constants, batch, backend).reshape(len(weights))}

    @torch.no_grad()
    def scores(self, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend) -> Tensors:
        """The loss and each score, (K,)."""
        return self._each(self.scored, weights, constants, batch, backend)

    def _scores(self, model: nn.Module, batch: Batch) -> Any:
        found = dict(self.problem.scores(model, _fresh(batch))) if self.problem.scores else {}
        found = {"loss": found["loss"] if "loss" in found else self.problem.loss(model, batch)} | found
        return {name: torch.as_tensor(value).reshape(()) for name, value in found.items()}

    def _each(
        self, function: Bound, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend, shared: bool = True
    ) -> Any:
        if backend.vectorised:
            kernels = Replacing(PLANES) if self.pools and weights.is_cpu and not backend.compiled else nullcontext()
            with kernels, unfused_attention():  # members that draw dropout masks have one seed, and so the same masks
                run = torch.vmap(function.at, (0, None if shared else 0), randomness="same")
                return run(self.layout.split(weights) | constants, batch)
        results, replacements = [], layers(backend)
        for member, row in enumerate(weights.unbind() if len(weights) > 1 else [weights.squeeze(0)]):
            own = self.layout.split(row) | rows(constants, member)
            with Replacing(replacements) if replacements else nullcontext():
                results.append(function.at(own, _fresh(batch) if shared else take(batch, member)))
        return tree_map(lambda *parts: torch.stack(parts) if len(parts) > 1 else parts[0][None], *results)


def one_member(
    member: int, weights: Tensor, constants: Tensors, batch: Batch, shared: bool
) -> tuple[Tensor, Tensors, Batch]:
    """Views that make a cohort of one."""
    row = slice(member, member + 1)
    return weights[row], rows(constants, row), batch if shared else take(batch, row)


def rows(tensors: Tensors, members: int | slice | list[int]) -> Tensors:
    return {name: tensor[members] for name, tensor in tensors.items()}


def _fresh(batch: Batch) -> Batch:
    """The same tensors in new containers, since a loss may pop its labels from a dict."""
    return tree_map(lambda leaf: leaf, batch)
