"""F at one point: all that a probe sees of a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bench import progress
from bench.errors import InputError
from bench.probes.batch import map_tensors, placed
from bench.probes.binding import Bound, Tensors, gradients
from bench.probes.criterion import PreciseLoss
from bench.probes.examples import Block, Examples
from bench.probes.isolation import in_modes, is_norm, is_norm_or_users, isolated, kept, seed_generators
from bench.probes.layout import Layout
from bench.probes.precision import Widened, probing_device
from bench.probes.traits import PLAIN_KERNELS, Traits
from bench.problem import Batch, Loss, one_number

Watcher = AbstractContextManager[Any]


class LinearMap(Protocol):
    """The A of a basis: the optimizer moves u, and the model's weights are A·u."""

    diagonal: bool

    def push(self, points: Tensor) -> Tensor:
        """A·u along the last axis."""

    def pull(self, grads: Tensor) -> Tensor:
        """Aᵀ·g along the last axis."""


@dataclass(frozen=True)
class Chunk:
    """Some examples, as a batch that the model can take."""

    batch: Batch
    size: int  # examples
    rows: int  # twice as many where a lone example has been doubled
    seed: int = 0  # of the draws of a model that is random


@dataclass(frozen=True)
class Evaluation:
    """The mean loss of one chunk."""

    loss: Tensor
    masses: Tensor  # (examples,) how much each counts in the mean: its labels that are not ignored
    leaves: Tensors  # the weights that the loss was computed from
    plain: bool  # whether they are the module's real parameters

    @property
    def mass(self) -> float:
        return float(self.masses.sum())

    def gradient(self, create_graph: bool = False) -> Tensor:
        """Flat, in the model's own weights. Call it before leaving `Objective.evaluating`."""
        return torch.cat([part.reshape(-1) for part in self.parts(create_graph)])

    def parts(self, create_graph: bool = False) -> list[Tensor]:
        """The same by parameter, which spares a copy. They may share their memory, and must not be written to."""
        return gradients(self.loss, list(self.leaves.values()), create_graph, self.plain)


@dataclass(frozen=True)
class Objective:
    """The mean loss over `examples`, as a function of `weights`. Probes take one that has been `examined`."""

    function: Bound
    weights: Tensors  # the measured parameters, as the model sees them
    constants: Tensors  # the other parameters, and the buffers
    examples: Examples
    batch_size: float  # examples behind one optimizer step; infinite if a step takes them all, and so has no noise
    micro_batch: int  # examples in one forward pass of training: what BatchNorm sees
    basis: LinearMap | None = None
    injected: Tensor | None = None  # (d,) σ of the noise that training adds to the gradient, in the basis
    augmented: bool = False  # whether training sees random variations of the examples
    trusted: bool = False  # whether model and loss are our own, on which our tests have checked the shortcuts
    traits: Traits = field(default_factory=Traits)
    pooled_passes: int = 1  # forward passes of training that share one mean over their labels

    @classmethod
    def of(
        cls, module: nn.Module, loss: Loss, examples: Examples, batch_size: int, names: Collection[str] | None = None
    ) -> Objective:
        """The objective at copies of a module's present weights, in float32 or better."""
        function = Bound(module, loss)
        own = function.own()
        chosen = [name for name, p in module.named_parameters() if p.requires_grad and name in (names or own)]
        if not (chosen := [name for name in chosen if name in own]):
            raise InputError("There is no trainable parameter to measure.")
        if complex_ones := [name for name in chosen if own[name].is_complex()]:
            raise InputError(
                f"{complex_ones[0]} is complex, and the probes measure real parameters: store it as pairs."
            )
        dtype = torch.float64 if any(own[name].dtype == torch.float64 for name in chosen) else torch.float32
        device = probing_device(own[chosen[0]].device)
        tensors = {name: _converted(tensor.detach().to(device, copy=True), dtype) for name, tensor in own.items()}
        return cls(function, {name: tensors.pop(name) for name in chosen}, tensors, examples, batch_size, batch_size)

    def examined(self, known: Mapping[str, bool] | None = None) -> Objective:
        """With its traits. `known` is `Traits.lasting` from an earlier step, which spares the trial on all examples."""
        from bench.probes.examination import examine  # which runs this class's methods

        return examine(self, known)

    def at(self, weights: Mapping[str, Tensor], constants: Mapping[str, Tensor]) -> Objective:
        """The same function at other tensors, which it converts to its own precision."""
        own = ({name: _converted(t, self.dtype) for name, t in group.items()} for group in (weights, constants))
        return replace(self, weights=next(own), constants=next(own))

    def on(self, examples: Examples) -> Objective:
        return replace(self, examples=examples)

    def having(self, **traits: Any) -> Objective:
        return replace(self, traits=replace(self.traits, **traits))

    def in_float64(self) -> Objective:
        wide = replace(self, weights={name: weight.double() for name, weight in self.weights.items()})
        return wide.at(wide.weights, self.constants).having(widened=True, **PLAIN_KERNELS)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.weights)

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.weights.values())).dtype

    @property
    def home(self) -> torch.device:
        """Where the module itself lives."""
        return self.function.home

    @property
    def pooled_batch(self) -> int:
        """Examples whose labels share one mean in training."""
        return self.micro_batch * (1 if self.traits.coupled else self.pooled_passes)

    def pull(self, grads: Tensor) -> Tensor:
        return self.basis.pull(grads) if self.basis else grads

    @contextmanager
    def isolated(self, stays_training: Callable[[nn.Module], bool] | None = None) -> Iterator[None]:
        """The context in which to read examples and run the model. Whatever either changes is undone at its end."""
        with nullcontext() if self.trusted else self.function.kept(), self.probing(stays_training):
            yield

    @contextmanager
    def probing(self, stays_training: Callable[[nn.Module], bool] | None = None) -> Iterator[None]:
        """The same, except that changes to the state of the model and the loss remain."""
        module = self.function.module
        with ExitStack() as stack:
            if self.augmented and not self.trusted:
                stack.enter_context(kept(datasets=self.examples.datasets()))
            stack.enter_context(isolated(module, self.home))
            usual = is_norm_or_users if self.traits.training else is_norm
            stack.enter_context(in_modes(module, stays_training or usual))
            yield

    def read(self, block: Block, seed: int = 0) -> Chunk:
        """An example twice has the same mean loss as once, and no axis of length 1 for `squeeze` to remove."""
        progress.advance(len(block), "examples")
        rows = block[torch.zeros(2, dtype=torch.int64)] if len(block) == 1 and self.traits.doubles else block
        return Chunk(placed(rows.read(), self.device, self.dtype), len(block), len(rows), seed)

    def chunks(self, size: int) -> Iterator[Batch]:
        return (self.read(piece).batch for piece in self.examples.pieces(size))

    def widening(self) -> Watcher:
        return Widened(self.dtype, self.home, self.device) if self.traits.widened else nullcontext()

    def uncopied(self) -> Tensors | None:
        """Weights for `holding` that spare its copies, in the modes in which the model was seen to leave them alone."""
        if self.traits.writes or self.traits.stateful:
            return None
        return {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}

    @contextmanager
    def holding(self, weights: Tensors | None = None, seed: int = 0) -> Iterator[Tensors]:
        """The module is at `weights`, by default the objective's. Yields the tensors to differentiate by."""
        constants, traits = self.constants, self.traits
        if weights is None:
            weights = {name: w.detach() if self.trusted else w.clone() for name, w in self.weights.items()}
            weights = {name: w.requires_grad_() for name, w in weights.items()}
        # Every chunk must find the buffers as the first one did, and BatchNorm writes to them.
        constants = constants | {name: constants[name].clone() for name in self.function.buffers}
        with ExitStack() as stack:
            if traits.stateful:
                stack.enter_context(kept(model=self.function.module, loss=self.function.loss))
            if traits.random:
                seed_generators(self.home, seed)
            if traits.direct:
                own = stack.enter_context(self.function.overwritten(constants | weights))
                weights = {name: own[name] for name in weights}
            else:
                stack.enter_context(self.function.substituted(constants | weights))
            yield weights

    @contextmanager
    def evaluating(self, chunk: Chunk, *watchers: Watcher, weights: Tensors | None = None) -> Iterator[Evaluation]:
        """Run the model on a chunk. A backward pass belongs in this context too, since it may run layers again."""
        with self.holding(weights, chunk.seed) as leaves, self.widening():
            yield self.forward(chunk, leaves, *watchers)

    def forward(self, chunk: Chunk, leaves: Tensors, *watchers: Watcher) -> Evaluation:
        """Call this inside `holding` and `widening`."""
        own = map_tensors(torch.clone, chunk.batch)  # a model may write to its input, and a loss may pop its labels
        with ExitStack() as stack:
            for watcher in watchers:
                stack.enter_context(watcher)
            precise = stack.enter_context(PreciseLoss(self.traits.precise))
            found = self.function(own)
        loss = one_number(found).reshape(())
        return Evaluation(loss, precise.masses(chunk.rows)[: chunk.size], leaves, self.traits.direct)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, dtype)) if tensor.is_floating_point() else tensor
