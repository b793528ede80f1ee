"""Many seeds and recipes of one Task, advancing together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from bench import signals
from bench.callbacks.subject import Subject
from bench.engine.basis import stacked
from bench.engine.batches import BLOCK, Stream
from bench.engine.each_step import EachStep
from bench.engine.foreign_update import SeparateUpdate, StackedUpdate
from bench.engine.functional import Functional, rows
from bench.engine.optimizers import rule_of
from bench.engine.population import Population
from bench.engine.recipe import Recipe
from bench.engine.rewrites import operations
from bench.engine.route import Route, ShortcutError
from bench.engine.rule_update import RuleUpdate
from bench.engine.task import Task, Trainee
from bench.engine.tracing import Part, Program, Programs, Untraced, capture
from bench.engine.trial import Habits, habits_of, require_same_step
from bench.engine.update import Members, Update
from bench.errors import InputError
from bench.probes.binding import Tensors
from bench.probes.fast.threads import Workers
from bench.probes.objective import Objective
from bench.probes.optimizer_state import OptimizerState
from bench.problem import Batch
from bench.state import State

EARLY_CHECKS, CHECK_EVERY = (16, 64), 256  # the steps at which a member is compared with plain PyTorch, and the last

Draws = Sequence[Tensor]  # the random numbers of one step, where they are made ahead of it
Stepper = Callable[[Part, Draws, int, Tensor], None]  # of a prepared batch, the draws, the step and its factors


class Cohort(Trainee):
    """Members are (task, recipe) pairs. Those with one task share its start and its batches.

    The tasks differ only in their seed. No operation mixes members, so one that overflows harms no other.
    Any method may raise ShortcutError, after which the cohort is of no use.
    """

    def __init__(
        self,
        members: Sequence[tuple[Task, Recipe]],
        route: Route,
        programs: Programs | None = None,
        habits: Habits | None = None,
        on_trial: bool = False,
    ) -> None:
        super().__init__((first := members[0][0]).total_steps)
        self.tasks, self.recipes = [task for task, _ in members], [recipe for _, recipe in members]
        assert route.backend
        self.backend, self.programs = route.backend, Programs() if programs is None else programs
        self.habits = habits or habits_of(first)
        self.functional = Functional(first.problem, first.layout)  # for the probes
        self.stepping = Functional(replace(first.problem, loss=first.loss), first.layout)
        self.each_step = first.each_step and EachStep(len(members), self.total_steps, first.batches.device)
        self.start = State(model=first.model, loss=first.problem.loss)
        self.shared = all(task is first for task in self.tasks)
        self.diverged: set[int] = set()  # never measured again, so they need not train
        self.points = torch.stack([task.point() for task in self.tasks])  # u, (K, d)
        if self.backend.compiled:
            self.points = _aligned(self.points)
        own = [task.constants() for task in self.tasks]
        self.constants = {name: torch.stack([each[name].detach() for each in own]) for name in own[0]}
        self.update = self._update(route, on_trial)
        # A block of steps' draws and schedule factors lies on the device.
        self.block: int | None = None
        self.draws = self._draws(0).to(self.points.device)
        self.factors = self.points.new_ones(BLOCK, len(members), 1)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=self.points.device)

    @property
    def first(self) -> Task:
        return self.tasks[0]

    @property
    def span(self) -> int:
        return 4 * BLOCK if self.points.is_cuda else BLOCK if self.backend.vectorised else 16

    def training_step(self, stop: int) -> None:
        records = [record for probe in self.probes()[:1] for record in probe.recorder.records]
        self.diverged = {member for member, record in enumerate(records) if record.diverged}
        start, before = self.steps_done, None if self.first.trusted else tree_map(torch.clone, self._position())
        self.advance(stop)
        if before:
            self._verify_overflows(before[0], before[1], range(start, stop))
        if (stop in EARLY_CHECKS or not stop % CHECK_EVERY or stop == self.total_steps) and self._alive():
            self.verify([self._alive()[stop // CHECK_EVERY % len(self._alive())]])

    @torch.no_grad()
    def advance(self, stop: int) -> None:
        with _as_a_shortcut():
            while self.steps_done < stop:
                signals.check()
                self._load_block(self.steps_done)
                self._advance(min(stop, (self.steps_done // BLOCK + 1) * BLOCK))

    def verify(self, members: Sequence[int]) -> None:
        """Compare these members' next gradients with those of a plain `backward()`. Changes nothing."""
        with _as_a_shortcut():
            self.update.verify()
        if changes := self.start.changes():
            raise ShortcutError("model", f"the model changes {changes[0]}")
        self._compare(members, *self._position(), self.steps_done)

    @torch.no_grad()
    def note_last_step(self) -> None:
        assert self.each_step
        for group in self._groups():
            losses, grads, _ = self._evaluate(group, *self._position(), self.steps_done)
            basis = stacked([task.basis for task in self.tasks[group]])
            self.each_step.note(self.steps_done, group, losses, basis.pull(grads) if basis else grads)

    def subject(self) -> Subject:
        """The members as the probes see them."""
        weights = self._judged_weights()

        def objective(member: int) -> Objective:
            own = self.first.objective_at(self.first.layout.split(weights[member]), rows(self.constants, member))
            task = self.tasks[member]
            return replace(own, basis=task.basis, injected=task.noise.sigma if task.noise else None)

        def optimizer(member: int) -> OptimizerState | None:
            optimizers = self.update.optimizers(member)
            return OptimizerState.of(optimizers, self.update.parameters(member, optimizers))

        return Subject(
            objective=objective,
            size=len(self.tasks),
            held_out=self.first.held_out,
            scores=self.first.problem.scores,
            optimizer=optimizer,
            together=Population(self, weights),
        )

    def state_dict_of(self, member: int) -> dict[str, Any]:
        weights = self._judged_weights()[member]
        own, task = self.first.layout.split(weights) | rows(self.constants, member), self.tasks[member]
        by_id = {id(t): own[name].to("cpu", copy=True) for name, t in (task.weights | task.constants()).items()}
        return {key: by_id.get(id(value), value) for key, value in task.model.state_dict(keep_vars=True).items()}

    def optimizers_of(self, member: int) -> list[Optimizer]:
        return self.update.optimizers(member)

    def tensors(self) -> Tensors:
        groups = {"constants": self.constants, "optimizer": self.update.tensors()}
        groups |= {f"basis{task.batches.seed}": task.fixed_tensors() for task in self.tasks}
        groups |= {"each_step": {"figures": self.each_step.figures}} if self.each_step else {}
        return {"points": self.points} | {f"{g}.{name}": t for g in groups for name, t in groups[g].items()}

    def state(self) -> State:
        return self.update.state()

    def _judged_weights(self) -> Tensor:
        return self._weights(self.update.judged() if self.steps_done else self.points, slice(None))

    def _position(self) -> tuple[Tensor, Tensors]:
        return self.points, self.constants

    def _verify_overflows(self, points: Tensor, constants: Tensors, steps: range) -> None:
        """A NaN from a shortcut would pass for divergence. So look for one in these steps, from the earlier points."""
        lost = (points.isfinite().all(1) & ~self.points.isfinite().all(1)).nonzero()[:, 0].tolist()
        for step in steps if lost else ():
            self._compare(lost, points, constants, step, only_overflows=True)

    @torch.no_grad()
    def _compare(
        self, members: Sequence[int], points: Tensor, constants: Tensors, step: int, only_overflows: bool = False
    ) -> None:
        """The shortcut's gradients against plain ones, on the batch of `step`."""
        for group in self._groups():
            if not (wanted := [member for member in members if group.start <= member < group.stop]):
                continue
            weights, (_, grads, written) = self._weights(points, group), self._evaluate(group, points, constants, step)
            for member in wanted:
                row = member - group.start
                before, after = rows(constants, member), rows(written, row)
                if not (only_overflows and grads[row].isfinite().all()):
                    require_same_step(self.tasks[member], step, weights[row], before, grads[row], after, self.habits)

    def _evaluate(self, group: slice, points: Tensor, constants: Tensors, step: int) -> tuple[Tensor, Tensor, Tensors]:
        """One group's losses and gradients on the batch of `step`, and its constants as these leave them."""
        written = {name: tensor.clone() for name, tensor in rows(constants, group).items()}
        with _as_a_shortcut():
            self._load_block(step)
            weights, batch = self._weights(points, group), self._batch(step, group)
            losses, grads = self._program(weights, written, batch, drawn=self._draw(step))
            return losses, grads, written

    def _update(self, route: Route, on_trial: bool) -> Update:
        # Under a rotation or injected noise, even a parameter that the loss does not reach has a gradient.
        mixed = self.first.noise or (self.first.basis is not None and not self.first.basis.diagonal)
        unused = frozenset() if mixed else self.habits.unused
        members = Members(self.tasks, self.recipes, self.points, unused, route.flat, on_trial)
        if rule_of(self.first.optim):
            return RuleUpdate(members, self.backend, self.programs)
        return StackedUpdate(members) if route.stacked else SeparateUpdate(members)

    def _groups(self) -> list[slice]:
        """The members that one call moves: all under `vmap`, and otherwise one."""
        count = len(self.tasks)
        return [slice(0, count)] if self.backend.vectorised else [slice(k, k + 1) for k in range(count)]

    def _alive(self) -> list[int]:
        return [member for member in range(len(self.tasks)) if member not in self.diverged]

    def _advance(self, stop: int) -> None:
        """Some steps towards `stop`, which lies within the loaded block."""
        if self._replay:
            self.cursor.fill_(self.steps_done % BLOCK)
            for _ in range(self.steps_done, stop):
                self._replay()
            self.steps_done = stop
            return
        # Without vmap, each member takes several steps on a core of its own, with its weights in that core's cache.
        groups = [g for g in self._groups() if self.backend.vectorised or g.start not in self.diverged]
        steps = range(self.steps_done, min(stop, self.steps_done + (self.first.steps_at_once if self._threaded else 1)))
        inference = self.backend.traced and isinstance(self.update, RuleUpdate) and not self.backend.compiled

        def work(group: slice) -> None:
            with torch.inference_mode(inference), torch.no_grad():
                factors = self.factors[steps.start % BLOCK :, group][: len(steps)]
                for step, factor in zip(steps, factors, strict=True):
                    batch, draws = ahead[step] if self.shared else (self._prepared(self._batch(step, group)), ())
                    if self.habits.random and not self._threaded:
                        self._draw(step)
                    self._steppers[group.start](batch, draws, step, factor)

        workers = Workers.of(len(self.tasks) if self._threaded else 1, self.points.device)
        with workers.narrowed():
            batches = {step: self._batch(step, slice(None)) for step in steps if self.shared}
            ahead = {step: (self._prepared(batch), self._draw(step)) for step, batch in batches.items()}
            # Trace and compile before the threads start.
            if self._threaded and groups and "_steppers" not in vars(self):
                work(groups.pop())
        with workers.map(work, groups) as results:
            list(results)
        self.steps_done = steps.stop

    @cached_property
    def _steppers(self) -> dict[int, Stepper]:
        """One step of each group, by its first member. It is the only place where a cohort trains."""

        def stepper(group: slice) -> Stepper:
            points, move = self.points[group], self.update.stepper(group)
            unrotated, constants = program.part(0, points), program.part(1, rows(self.constants, group))
            basis = stacked([task.basis for task in self.tasks[group]])
            noises = [task.noise for task in self.tasks[group] if task.noise]

            def step(batch: Part, draws: Draws, step: int, factor: Tensor) -> None:
                weights = program.part(0, basis.push(points)) if basis else unrotated
                losses, grads = program.finish(weights, constants, batch, drawn=draws)
                grads = basis.pull(grads) if basis else grads
                if self.each_step:
                    self.each_step.note(step, group, losses, grads)
                if noises:
                    drawn = {noise: noise.at(step) for noise in set(noises)}
                    grads = grads + torch.stack([drawn[noise] for noise in noises])
                move(losses, grads, step, factor)

            return step

        with torch.inference_mode(False), torch.no_grad():
            program = self._program
            return {group.start: stepper(group) for group in self._groups()}

    @cached_property
    def _replay(self) -> Callable[[], None] | None:
        """On a GPU, the whole step as a CUDA graph, in which `cursor` walks through the block."""
        self_contained = isinstance(self.update, RuleUpdate) and not self.habits.random and len(self._groups()) == 1
        needs_host = self.each_step or self.first.noise  # both go by the number of the step
        if not (self.points.is_cuda and self.backend.traced and self_contained) or needs_host:
            return None

        def step() -> None:
            batch = self.first.batches.data.batch(self.draws.index_select(0, self.cursor)[0])
            self._steppers[0](self._prepared(batch), (), 0, self.factors.index_select(0, self.cursor)[0])
            self.cursor.add_(1)

        return capture(step, [self.cursor, self.points, *self.constants.values(), *self.update.tensors().values()])

    @property
    def _threaded(self) -> bool:
        return self.backend.traced and len(self._groups()) > 1 and not self.points.is_cuda

    @cached_property
    def _program(self) -> Program | Untraced:
        """The losses and gradients of a group, from its weights, its constants and its batch."""

        def function(weights: Tensor, constants: Tensors, batch: Batch) -> tuple[Tensor, Tensor]:
            return self.stepping.gradients(weights, constants, batch, self.backend, self.shared)

        if not self.backend.traced:
            return Untraced(function)
        group, key = self._groups()[0], ("gradients", self.shared, self.backend, self._threaded, bool(self.each_step))
        options = {"compiled": self.backend.compiled, "hoist": self._threaded and self.habits.random, "steady": [2]}
        with torch.inference_mode(False), torch.no_grad():
            arguments = self.points[group], rows(self.constants, group), self._batch(self.steps_done, group)
            return self.programs.of(
                (*key, group.stop), function, arguments, rewrites=operations(self.backend), **options
            )

    def _prepared(self, batch: Batch) -> Part:
        """A batch with all the work that depends on it alone, which members that share it need not repeat."""
        return self._program.part(2, batch)

    def _draw(self, step: int) -> Draws:
        """Seed the generators as a Task does, and make the draws that have been hoisted out of the program."""
        if not self.habits.random:
            return ()
        program = self._program  # tracing draws numbers too
        self.first.batches.seed_generators(step, Stream.FORWARD)
        return program.draw()

    def _weights(self, points: Tensor, group: slice) -> Tensor:
        basis = stacked([task.basis for task in self.tasks[group]])
        return basis.push(points[group]) if basis else points[group]

    def _batch(self, step: int, group: slice) -> Batch:
        """With a row for each member of the group, unless all members share it."""
        batches, draws = self.first.batches, self.draws[step % BLOCK]
        return batches.data.batch(draws if self.shared else draws[group]) if batches.in_memory else batches.at(step)

    def _draws(self, block: int) -> Tensor:
        """(BLOCK, batch size, k), or (BLOCK, K, batch size, k) if the members do not share their batches."""
        drawn = {task: task.batches.block(block) for task in set(self.tasks)}
        return drawn[self.first] if self.shared else torch.stack([drawn[task] for task in self.tasks], 1)

    def _load_block(self, step: int) -> None:
        if self.block == step // BLOCK:
            return
        self.block = step // BLOCK
        sources = self._draws(self.block), self.update.factors(range(self.block * BLOCK, (self.block + 1) * BLOCK))
        for target, source in zip((self.draws, self.factors), sources, strict=True):
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


@contextmanager
def _as_a_shortcut() -> Iterator[None]:
    """An error in here calls for a plainer route. If it is the user's own, the plain route raises it again."""
    try:
        yield
    except (ShortcutError, InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ShortcutError("backend", "a shortcut failed on this model", error) from error


def _aligned(rows: Tensor) -> Tensor:
    """The same rows, each starting on a boundary that lets a GPU use its fastest matrix kernels."""
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % 64))[:, : rows.shape[1]]
