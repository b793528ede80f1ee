"""Many sets of weights for one model, and their losses and gradients, all at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bench.engine.backend import Backend
from bench.engine.basis import Basis, stacked
from bench.engine.loss import loss_and_accuracy, mean_loss
from bench.probes.criterion import PreciseLoss
from bench.probes.examples import Batch, Examples, size_of, take
from bench.probes.gradient import Gradient, weighted_mean
from bench.probes.isolation import unfused_attention
from bench.probes.kernels import CHANNELS_LAST, Replacing
from bench.probes.layout import Layout
from bench.probes.objective import Bound, Objective, Tensors
from bench.probes.survey import Survey, survey

if TYPE_CHECKING:
    from data.dataset import Dataset


class Shape:
    """What the members share: a model, whose own tensors they replace, and its data."""

    def __init__(self, model: nn.Module, data: Dataset, batch_size: int) -> None:
        self.model, self.data, self.batch_size = model, data, batch_size
        self.layout = Layout.of({name: p for name, p in model.named_parameters() if p.requires_grad})
        self.loss, self.score = Bound(model, mean_loss), Bound(model, loss_and_accuracy)
        self.examples = Examples.of(data.train)

    @cached_property
    def survey(self) -> Survey:
        return survey(Objective.of(self.model, mean_loss, self.examples, self.batch_size), self.data.augmented)

    def each(
        self, function: Bound, weights: Tensor, constants: Tensors, batch: Batch, backend: Backend, shared: bool = True
    ) -> Tensor:
        """`function` for each row of `weights` (K, d). Unless the batch is `shared`, each has its own."""
        if backend.vectorised:
            with unfused_attention():
                return torch.vmap(function.at, (0, None if shared else 0))(
                    self.layout.split(weights) | constants, batch
                )
        results = []
        for member, row in enumerate(weights.unbind() if len(weights) > 1 else [weights.squeeze(0)]):
            own = self.layout.split(row) | rows(constants, member)
            with Replacing(CHANNELS_LAST) if backend.channels_last else nullcontext():
                results.append(function.at(own, batch if shared else take(batch, member)))
        return torch.stack(results)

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
            loss = self.each(self.loss, leaf, constants, batch, backend, shared)
            return loss.detach(), torch.autograd.grad(loss.sum(), leaf)[0]


def one_member(
    member: int, weights: Tensor, constants: Tensors, batch: Batch, shared: bool
) -> tuple[Tensor, Tensors, Batch]:
    """Views that make a cohort of one."""
    row = slice(member, member + 1)
    return weights[row], rows(constants, row), batch if shared else take(batch, row)


def rows(tensors: Tensors, members: int | slice | list[int]) -> Tensors:
    return {name: tensor[members] for name, tensor in tensors.items()}


class Population:
    """The members at one step: the Subject that a Task or a Cohort gives to its callbacks."""

    def __init__(
        self, shape: Shape, points: Tensor, constants: Tensors, bases: Sequence[Basis | None], backend: Backend
    ) -> None:
        self.shape, self.constants, self.bases, self.backend = shape, constants, bases, backend
        self.size, self.survey, self.examples = len(points), shape.survey, shape.examples
        basis = stacked(bases)
        self.weights = basis.push(points) if basis else points

    def objective(self, member: int) -> Objective:
        weights = self.shape.layout.split(self.weights[member])
        constants = {name: tensor[member].clone() for name, tensor in self.constants.items()}
        size = self.shape.batch_size
        return Objective(self.shape.loss, weights, constants, self.examples, size, size, self.bases[member])

    def state_dict(self, member: int) -> Tensors:
        """One member's weights, A·u, for the model's `load_state_dict`."""
        objective, slots = self.objective(member), self.shape.loss.slots
        own = {name: t.to("cpu", copy=True) for name, t in (objective.weights | objective.constants).items()}
        return {key: own.get(slots.get(f"module.{key}", key), t) for key, t in self.shape.model.state_dict().items()}

    def gradients(self, examples: Examples, members: Sequence[int]) -> list[Gradient]:
        losses, grads = self._mean(self.shape.gradients, examples, members)
        basis = stacked([self.bases[member] for member in members])
        grads = (basis.pull(grads) if basis else grads).cpu()  # one transfer, where each norm would wait for the GPU
        return [Gradient(loss, grad, len(examples)) for loss, grad in zip(losses.tolist(), grads, strict=True)]

    def scores(self, members: Sequence[int], loss: bool, held_out: bool) -> list[dict[str, float]]:
        def score(weights: Tensor, constants: Tensors, batch: Batch, backend: Backend) -> tuple[Tensor, ...]:
            with torch.no_grad():
                return self.shape.each(self.shape.score, weights, constants, batch, backend).unbind(1)

        columns = {"loss": self._mean(score, self.examples, members)[0]} if loss else {}
        for name in ("test", "validation") if held_out else ():
            if split := getattr(self.shape.data, name):
                found = self._mean(score, Examples.of(split), members, held_out=True)
                columns[f"{name}/loss"], columns[f"{name}/accuracy"] = found
        values = {name: column.tolist() for name, column in columns.items()}
        return [{name: values[name][index] for name in values} for index in range(len(members))]

    def _mean(
        self,
        function: Callable[[Tensor, Tensors, Batch, Backend], tuple[Tensor, ...]],
        examples: Examples,
        members: Sequence[int],
        held_out: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The means over `examples` of the two things that `function` returns for the members."""
        objective, chosen = self.objective(0).on(examples), list(members)
        weights, constants = self.weights[chosen], rows(self.constants, chosen)  # copies, which BatchNorm may write to
        found = replace(self.survey, coupled=False) if held_out else self.survey
        chunks = found.chunks(objective, copies=len(chosen) if self.backend.vectorised else 1)
        with objective.isolated(), _evaluating(self.shape.model) if held_out else nullcontext():
            return weighted_mean(
                (size_of(c), *_precisely(function, weights, constants, c, self.backend)) for c in chunks
            )


def _precisely(function: Callable[..., tuple[Tensor, ...]], *arguments: object) -> tuple[Tensor, Tensor]:
    with PreciseLoss():
        first, second = function(*arguments)
    return first, second


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [layer for layer in model.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True
