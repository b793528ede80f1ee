"""The two ways in which a cohort moves its points by any `torch.optim.Optimizer`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.callbacks.subject import evaluation_weights
from bench.engine import stacking
from bench.engine.batches import Stream
from bench.engine.driver import Driver, OneRun, Witnesses
from bench.engine.route import ShortcutError
from bench.engine.update import Members, Step, Update, clipped
from bench.state import State


class SeparateUpdate(Update):
    """An optimizer for each member, on the gradient that the cohort computes.

    Optimizers share the global generators, which are seeded for each step. So members in different threads take turns.
    """

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        failure = "on one flat vector the optimizer takes another step than alone"
        self.witnesses = Witnesses(members, "flat", failure) if members.flat else None
        self.each = [Driver(members, member) for member in range(len(self.points))]
        self.points.copy_(torch.stack([driver.point() for driver in self.each]))  # building one may move the weights
        self.lock = threading.Lock()
        first, last = (State(optimizer=driver.optimizers.each) for driver in (self.each[0], self.each[-1]))
        shared = [value for value in first.objects if id(value) in last.numbers and first is not last]
        self.shared = State(shared=shared if len(self.each) > 1 else [])

    def stepper(self, rows: slice) -> Step:
        members, limits, witnesses = range(rows.start, rows.stop), self.limits[rows], self.witnesses
        points = {member: self.each[member].split(self.points[member]) for member in members}

        def advance(member: int, loss: Tensor, grad: Tensor, step: int) -> None:
            driver, compare = self.each[member], None
            if witnesses and member in witnesses.each:
                compare = witnesses.step(member, loss, grad, step)
            driver.step_alone(loss, grad, step)
            driver.write(points[member])
            if compare:
                compare()

        def step(losses: Tensor, grads: Tensor, step: int, factor: Tensor) -> None:
            for member, loss, grad in zip(members, losses.unbind(), clipped(grads, limits).unbind(), strict=True):
                with self.lock:
                    advance(member, loss, grad, step)

        return step

    def optimizers(self, member: int) -> list[Optimizer]:
        own = self.each[member].optimizers.each
        return [OneRun(optimizer, self.members, member) for optimizer in own] if self.members.flat else own

    def parameters(self, member: int, optimizers: Sequence[Optimizer]) -> dict[str, nn.Parameter]:
        return super().parameters(member, optimizers) if self.members.flat else self.each[member].parameters

    def judged(self) -> Tensor:
        points = torch.stack([driver.judged() for driver in self.each])
        if self.witnesses:
            self.witnesses.require_judged(points)
        return points

    def state(self) -> State:
        witnesses = {"witness": self.witnesses.optimizers()} if self.witnesses else {}
        return State(optimizers=[(driver.optimizers.each, driver.parameters) for driver in self.each], **witnesses)

    def verify(self) -> None:
        if self.witnesses:
            self.witnesses.verify()
        if self.shared.changes():
            raise ShortcutError("optimizer", "the optimizer keeps state in a global or a class, which runs would share")


class StackedUpdate(Update):
    """One optimizer under `vmap` for all members.

    Its witnesses are also the ones to find out if the optimizer asks its closure for a second gradient.
    """

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self.witnesses = Witnesses(members, "stacking", "under vmap the optimizer takes another step than alone")
        each = [Driver(members, member) for member in range(len(self.points))]
        self.points.copy_(torch.stack([driver.point() for driver in each]))  # building one may move the weights
        self.stacked = each[0]
        views = dict(zip(self.stacked.parameters, self._batched(self.points), strict=True))
        for name, view in views.items():
            vars(view).update(vars(self.stacked.parameters[name]))
        known = {id(self.stacked.parameters[name]): view for name, view in views.items()}
        if each[0].optimizers.clearing:
            raise ShortcutError("stacking", "the optimizer has a zero_grad of its own")
        if not stacking.merge([driver.optimizers.each for driver in each], known, self.points.device):
            raise ShortcutError("stacking", "the optimizer is built differently for different numbers")
        self.stacked.parameters = views  # type: ignore[assignment]

    def stepper(self, rows: slice) -> Step:
        def step(losses: Tensor, grads: Tensor, step: int, factor: Tensor) -> None:
            grads = clipped(grads, self.limits)
            comparisons = [self.witnesses.step(m, losses[m], grads[m], step) for m in self.witnesses.each]
            # With other random numbers than a witness had, a randomised optimizer cannot pass for stackable.
            self.stacked.task.batches.seed_generators(step, Stream.BUILDING)
            given = stacking.batched(losses), self._batched(grads), self._factor(step)
            self._run(partial(self.stacked.step, *given, stacked=True))
            for compare in comparisons:
                compare()

        return step

    def optimizers(self, member: int) -> list[Optimizer]:
        return [OneRun(optimizer, self.members, member) for optimizer in self.stacked.optimizers.each]

    def judged(self) -> Tensor:
        def at_their_points() -> Tensor:
            with evaluation_weights(self.stacked.optimizers.each):
                return self.points.clone()

        self.witnesses.require_judged(points := self._run(at_their_points))
        return points

    def state(self) -> State:
        return State(stacked=self.stacked.optimizers.each, witness=self.witnesses.optimizers())

    def verify(self) -> None:
        self.witnesses.verify()

    def _batched(self, rows: Tensor) -> list[Tensor]:
        """Views of (K, d), one for each of the optimizer's parameters."""
        return [
            stacking.batched(part) for part in ([rows[:]] if self.members.flat else self.layout.split(rows).values())
        ]

    def _factor(self, step: int) -> Any:
        """The schedules' factor: a number if the members agree in it, and otherwise a batched tensor."""
        if self.constant or len(set(self.schedules)) == 1:
            return self.stacked.factor(step)
        factors = [each.factor(step, self.stacked.task.total_steps) for each in self.schedules]
        return stacking.batched(torch.tensor(factors, dtype=torch.float64, device=self.points.device))

    def _run(self, action: Callable[[], Any]) -> Any:
        try:
            return stacking.under_vmap(action, list(self.stacked.parameters.values()))
        except Exception as error:
            raise ShortcutError.of("stacking", "vmap cannot run the optimizer", error) from error
