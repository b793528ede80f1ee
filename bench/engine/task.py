"""One run as a plain PyTorch loop. It is the definition of a run: a Cohort must reproduce it."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset

from bench import signals
from bench.callbacks.probes import Probe
from bench.callbacks.subject import Subject, evaluation_weights
from bench.config.settings import Part, Schedule
from bench.engine.basis import Basis, Coordinates
from bench.engine.batches import Batches, Stream
from bench.engine.each_step import EachStep, Precise
from bench.engine.injection import InjectedNoise
from bench.engine.optimizers import Optimizers, build_optimizer, has_overflowed
from bench.engine.route import NEEDS_GRAPH, ShortcutError
from bench.errors import InputError
from bench.probes.examples import Examples
from bench.probes.isolation import unfused_attention
from bench.probes.layout import Layout
from bench.probes.objective import Objective
from bench.probes.optimizer_state import OptimizerState
from bench.probes.traits import Traits
from bench.problem import Batch, Problem
from bench.state import Data, State

BURST_BYTES = 2**26
warnings.filterwarnings(
    "ignore", r"Using backward\(\) with create_graph=True", module="torch"
)  # each step resets `grad`


class Trainee(LightningModule):
    """What a Trainer fits: a Task or a Cohort. One Lightning step is many optimizer steps, which saves its overhead."""

    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.total_steps, self.steps_done = total_steps, 0
        self.extra_gradients = 0  # the gradient evaluations that a run has made beyond one for each step
        self.each_step: EachStep | None = None

    @property
    def first(self) -> Task:
        """The task of the first run."""
        raise NotImplementedError

    @property
    def span(self) -> int:
        """The most optimizer steps in one Lightning step."""
        raise NotImplementedError

    def advance(self, stop: int) -> None:
        """Train until `stop` steps are done."""
        raise NotImplementedError

    def note_last_step(self) -> None:
        """Complete `each_step` with the point that the last update has reached. Changes nothing else."""
        raise NotImplementedError

    def state_dict_of(self, member: int) -> dict[str, Any]:
        """One run's weights, A·u, for the model's `load_state_dict`."""
        raise NotImplementedError

    def optimizers_of(self, member: int) -> list[Optimizer]:
        """Ordinary optimizers that hold one run's state, for reading."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """What a save holds by name. A basis is among them, since a GPU would not compute it again bit for bit."""
        raise NotImplementedError

    def state(self) -> State:
        """All else that training may change."""
        raise NotImplementedError

    def train_dataloader(self) -> Iterator[int]:
        """The step at which each Lightning step ends: wherever a probe is due."""
        probes, span = self.probes(), self.span
        for step in range(self.steps_done + 1, self.total_steps + 1):
            if step % span == 0 or step == self.total_steps or any(p.is_due(step, step - 1, False) for p in probes):
                yield step

    def training_step(self, stop: int) -> None:
        self.advance(stop)

    def configure_optimizers(self) -> None:
        """`advance` steps the optimizers itself."""

    def probes(self) -> list[Probe]:
        return [c for c in self.trainer.callbacks if isinstance(c, Probe)]  # type: ignore[attr-defined]


class Task(Trainee):
    """Train a problem's own model on `batches`, with the optimizer that `optim` names.

    With a basis A the optimizer moves parameters u of its own, and the model's parameters hold A·u.
    `keeps_graph` gives the optimizer a gradient that it can differentiate, as AdaHessian needs. The probes do not check
    their shortcuts on a `trusted` problem: one of ours, on which the tests have. With `each_step` the loss and
    the gradient's norms of every step are kept, and the loss is taken as precisely as the probes take it.
    `traits` gives those of the model at its start, for a run that measures no derivative and need not look again.
    """

    def __init__(
        self,
        problem: Problem,
        batches: Batches,
        optim: Part,
        lr: float | None,
        steps: int,
        schedule: Schedule = Schedule(),  # noqa: B008 (frozen)
        basis: Basis | None = None,
        keeps_graph: bool = False,
        trusted: bool = False,
        noise: InjectedNoise | None = None,
        each_step: bool = False,
        traits: Callable[[], Traits] | None = None,
    ) -> None:
        super().__init__(steps)
        self.traits = traits
        self.problem, self.batches, self.optim, self.lr = problem, batches, optim, lr
        self.schedule, self.keeps_graph, self.trusted = schedule, keeps_graph, trusted
        self.noise, self.loss = noise, Precise(problem.loss) if each_step else problem.loss
        self.each_step = EachStep(1, steps, batches.device) if each_step else None
        self.weights = {name: p for name, p in problem.model.named_parameters() if p.requires_grad}
        self.layout, self.notes = Layout.of(self.weights), list[str]()  # notes are for the summary
        self.coordinates = Coordinates(basis, self.weights) if basis else None
        self.moved = self.coordinates.parameters if self.coordinates else self.weights  # what the optimizer is given
        self.frozen = {name: p for name, p in problem.model.named_parameters() if not p.requires_grad}

    @property
    def first(self) -> Task:
        return self

    @property
    def model(self) -> nn.Module:
        """It is no submodule, so that a Trainer neither moves it nor sets its mode."""
        return self.problem.model

    @property
    def basis(self) -> Basis | None:
        return self.coordinates.basis if self.coordinates else None

    @cached_property
    def optimizer(self) -> Optimizers:
        return self.optimizer_for(self.moved, self.optim, self.lr)

    def optimizer_for(self, parameters: dict[str, nn.Parameter], optim: Part, lr: float | None) -> Optimizers:
        self.batches.seed_generators(0, Stream.BUILDING)
        return build_optimizer(optim, lr, parameters)

    @cached_property
    def objective(self) -> Objective:
        """F at the start, with its traits."""
        return replace(self._objective(), traits=self.traits()) if self.traits else self._objective().examined()

    @cached_property
    def held_out(self) -> dict[str, Examples]:
        splits = {"test": self.problem.test, "validation": self.problem.validation}
        return {name: Examples.of(data, self.problem.collate) for name, data in splits.items() if data is not None}

    @property
    def step_bytes(self) -> int:
        """The activations of one step."""
        return self.objective.traits.example_bytes * self.batches.size

    @property
    def steps_at_once(self) -> int:
        """About a twentieth of a second's steps, so that a signal is answered and a save is made soon."""
        return max(1, BURST_BYTES // (self.step_bytes + 16 * self.layout.dimension))

    @property
    def span(self) -> int:
        return min(16, self.steps_at_once)

    def advance(self, stop: int) -> None:
        hooks, optimizer = self.problem.hooks, self.optimizer
        while self.steps_done < stop:
            signals.check()
            step = self.steps_done
            batch = self.batches.at(step)
            if not self.schedule.constant:
                optimizer.scale_lr(self.schedule.factor(step, self.total_steps))
            self.batches.seed_generators(step, Stream.FORWARD)
            for each in optimizer.clearing:
                each.zero_grad()
            with self._weights_in_place() if hooks.reason else nullcontext():
                hooks.before_step(step, batch, optimizer.each)
            passes: set[int] = set()
            loss = self._watched(self.differentiate(batch, noted=True), passes)
            self.batches.seed_generators(step, Stream.UPDATE)
            try:
                optimizer.follow(loss, partial(self._closure, batch, passes))
            except Exception as error:
                if not self.keeps_graph and re.search("not require grad|create_graph", str(error)):
                    raise ShortcutError("graph", NEEDS_GRAPH) from error
                if not has_overflowed(p.grad for p in self.moved.values()):
                    raise
                for parameter in self.moved.values():
                    parameter.data.fill_(math.nan)
            self.steps_done += 1
            self.extra_gradients += len(passes)
            with self._weights_in_place() if hooks.reason else nullcontext():
                hooks.after_step(step, batch)

    def differentiate(self, batch: Batch, noted: bool = False) -> Tensor:
        """Leave the gradient that the optimizer sees in the parameters that it moves, and return the batch's loss.

        A step's first gradient is `noted` in `each_step`. Any that a closure asks for get the same injected noise.
        """
        for parameter in (*self.weights.values(), *self.moved.values()):
            parameter.grad = None
        with torch.enable_grad(), self._weights_in_place(), unfused_attention() if self.keeps_graph else nullcontext():
            loss = self.loss(self.model, batch)
            self._require_frozen()
            self.problem.hooks.before_backward(loss)
            loss.backward(create_graph=self.keeps_graph)
            self.problem.hooks.after_backward()
        if self.coordinates:
            self.coordinates.pull_gradients()
        if self.each_step and noted:
            grad = self.layout.join(map(_dense_gradient, self.moved.values()))
            self.each_step.note(self.steps_done, slice(None), loss.reshape(1), grad[None])
        if self.noise:
            for name, part in self.layout.split(self.noise.at(self.steps_done)).items():
                if (parameter := self.moved[name]).requires_grad:
                    with torch.enable_grad():
                        parameter.grad = _dense_gradient(parameter) + part
        if self.schedule.clip:
            nn.utils.clip_grad_norm_(self.moved.values(), self.schedule.clip)
        return loss

    def note_last_step(self) -> None:
        batch, before = self.batches.at(self.steps_done), self.state()
        self.batches.seed_generators(self.steps_done, Stream.FORWARD)
        self.differentiate(batch, noted=True)
        before.restore()

    def point(self) -> Tensor:
        """u, flat."""
        return self.layout.join(self.moved.values()).detach()

    def constants(self) -> dict[str, Tensor]:
        """The model's buffers and frozen parameters."""
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        return {name: tensor for name, tensor in named if name not in self.weights}

    def subject(self) -> Subject:
        """The run as the probes see it."""
        with evaluation_weights(self.optimizer.each if self.steps_done else []), self._weights_in_place():
            objective = self.objective_at(self.weights, self.constants())
        return Subject(
            objective=lambda member: objective,
            size=1,
            held_out=self.held_out,
            scores=self.problem.scores,
            optimizer=lambda member: OptimizerState.of(self.optimizer.each, self.moved),
        )

    def objective_at(self, weights: Mapping[str, Tensor], constants: Mapping[str, Tensor]) -> Objective:
        """F at copies of these tensors. A stranger's model may have changed its ways, so it is examined anew."""
        copies = ({name: tensor.detach().clone() for name, tensor in group.items()} for group in (weights, constants))
        if self.traits:  # on its real parameters, since copies of them were tried at the start alone
            return self.objective.at(*copies).having(direct=True)
        return (self.objective if self.trusted else self._objective()).at(*copies)

    def state_dict_of(self, member: int) -> dict[str, Any]:
        with evaluation_weights(self.optimizer.each if self.steps_done else []), self._weights_in_place():
            return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), dict(self.model.state_dict()))

    def optimizers_of(self, member: int) -> list[Optimizer]:
        return self.optimizer.each

    def tensors(self) -> dict[str, Tensor]:
        return self.fixed_tensors() | ({"each_step": self.each_step.figures} if self.each_step else {})

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Those that are found once, from the curvature at the start."""
        return (self.basis.state_dict() if self.basis else {}) | ({"sigma": self.noise.sigma} if self.noise else {})

    def state(self) -> State:
        problem = self.problem
        roots: dict[str, Any] = {"model": problem.model, "loss": problem.loss, "hooks": problem.hooks}
        if problem.hooks.reason:  # they may change the data, as a curriculum does
            roots["data"] = Data([problem.collate, *map(vars, _datasets_in(problem.train))])
        return State(**roots, moved=self.moved, optimizers=self.optimizer.each)

    def _closure(self, batch: Batch, passes: set[int]) -> Tensor:
        self.extra_gradients += 1
        return self._watched(self.differentiate(batch), passes)

    def _watched(self, loss: Tensor, passes: set[int]) -> Tensor:
        """Return the loss, and note in `passes` each later backward pass through it or through its gradient.

        That is how an optimizer makes a Hessian-vector product.
        """
        for tensor in (loss, *(p.grad for p in self.moved.values())) if self.keeps_graph else ():
            if tensor is not None and tensor.grad_fn:
                tensor.grad_fn.register_prehook(lambda _: passes.add(torch._C._current_graph_task_id()))
        return loss

    def _require_frozen(self) -> None:
        if thawed := next((name for name, p in self.frozen.items() if p.requires_grad), None):
            raise InputError(
                f"{thawed} became trainable at step {self.steps_done:,}, but a run's parameters are those that are "
                "trainable at its start. Leave it trainable when the model is built, and freeze it in the first step."
            )

    def _weights_in_place(self) -> AbstractContextManager[None]:
        return self.coordinates.following() if self.coordinates else nullcontext()

    def _objective(self) -> Objective:
        batches = self.batches
        objective = Objective.of(self.model, self.problem.loss, batches.examples, batches.size)
        return replace(
            objective,
            batch_size=math.inf if batches.sampling == "full" else batches.size,  # a full batch has no noise
            basis=self.basis,
            injected=self.noise.sigma if self.noise else None,
            augmented=batches.data.augmented,
            trusted=self.trusted,
        )


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _datasets_in(value: Any) -> Iterator[Any]:
    """A Dataset, and those that it wraps."""
    if isinstance(value, Dataset):
        yield value
        for inner in (getattr(value, "dataset", None), *getattr(value, "datasets", ())):
            yield from _datasets_in(inner)
