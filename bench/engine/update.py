"""How a cohort moves its (K, d) points, and the two ways in which any `torch.optim.Optimizer` can do so."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from bench.callbacks.subject import evaluation_weights
from bench.engine import stacking
from bench.engine.basis import parameters_in
from bench.engine.batches import Stream
from bench.engine.optimizers import Closure, flattened, has_overflowed
from bench.engine.recipe import Recipe
from bench.engine.route import ShortcutError
from bench.probes.isolation import generator_states
from bench.state import State

if TYPE_CHECKING:
    from bench.engine.task import Task

# From the members' losses (k,) and gradients (k, d), the number of earlier steps and their schedules' factors (k, 1).
Step = Callable[[Tensor, Tensor, int, Tensor], None]
DRAWS = "the optimizer draws random numbers, so its runs take turns to step"


@dataclass(frozen=True)
class Members:
    """What an update moves."""

    tasks: Sequence[Task]
    recipes: Sequence[Recipe]
    points: Tensor  # u, (K, d)
    unused: frozenset[str] = frozenset()  # parameters that the loss does not reach, and that so have no gradient


class Update:
    """Moves `members.points` in place."""

    def __init__(self, members: Members) -> None:
        self.members, self.points = members, members.points
        self.on_trial = False  # set before the first step of a trial, which checks more than training can afford to
        self.layout, self.schedules = members.tasks[0].layout, [recipe.schedule for recipe in members.recipes]
        self.constant = self.schedules[0].constant  # the members agree in this, and in whether they clip
        self.limits = self.points.new_tensor([[each.clip] if each.clip else [] for each in self.schedules])

    def stepper(self, rows: slice) -> Step:
        """One step of some members. Steppers of different members may run in different threads."""
        raise NotImplementedError

    def optimizers(self, member: int) -> list[Optimizer]:
        """Ordinary optimizers that hold one member's state, for reading."""
        raise NotImplementedError

    def parameters(self, member: int, optimizers: Sequence[Optimizer]) -> dict[str, nn.Parameter]:
        """The parameters that those optimizers hold, and stand-ins for any that they do not, by the model's names."""
        held = {
            p.data_ptr(): p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        }
        views = parameters_in(self.points[member], self.members.tasks[member].weights)
        return {name: held.get(view.data_ptr(), view) for name, view in views.items()}

    def judged(self) -> Tensor:
        """The points at which the members are measured. Those of a schedule-free optimizer are not where it trains."""
        return self.points

    def tensors(self) -> dict[str, Tensor]:
        """The state that a checkpoint holds by name."""
        return {}

    def state(self) -> State:
        """All other state."""
        return State()

    def verify(self) -> None:
        """Raise ShortcutError if the members have not been trained as they would have been alone."""

    def in_threads(self) -> AbstractContextManager[None]:
        """Within it, several steppers run at once, and nothing else draws from the global generators."""
        return nullcontext()

    def factors(self, steps: range) -> Tensor:
        """The schedules' factors on the step sizes: (steps, K, 1), on the host."""
        total, distinct = self.members.tasks[0].total_steps, list(dict.fromkeys(self.schedules))
        table = torch.tensor(
            [[each.factor(step, total) for each in distinct] for step in steps], dtype=self.points.dtype
        )
        return table[:, [distinct.index(each) for each in self.schedules], None]


def clipped(grads: Tensor, limits: Tensor) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_` does for a Task. `limits` is (k, 1), or (k, 0) for no clipping."""
    if not limits.numel():
        return grads
    return grads * ((grads.norm(dim=-1, keepdim=True) + 1e-6).reciprocal() * limits).clamp(max=1)


class SeparateUpdate(Update):
    """An optimizer for each member, on the gradient that the cohort computes.

    Optimizers share the global generators, which are seeded for each step. So members in different threads must take
    `turns` if the optimizer draws from those. Otherwise they step at once, and the generators are watched.
    """

    def __init__(self, members: Members, turns: bool) -> None:
        super().__init__(members)
        self.turns, self.at_once = turns, False
        self.each = [_Driver(members, member) for member in range(len(self.points))]
        self.points.copy_(torch.stack([driver.point() for driver in self.each]))  # building one may move the weights
        self.lock = threading.Lock()
        first, last = (State(optimizer=driver.optimizers.each) for driver in (self.each[0], self.each[-1]))
        shared = [value for value in first.objects if id(value) in last.numbers and first is not last]
        self.shared = State(shared=shared if len(self.each) > 1 else [])

    def stepper(self, rows: slice) -> Step:
        drivers, limits = self.each[rows], self.limits[rows]
        points = [list(self.layout.split(point).values()) for point in self.points[rows]]

        def step(losses: Tensor, grads: Tensor, step: int, factor: Tensor) -> None:
            members = zip(drivers, points, losses.unbind(), clipped(grads, limits).unbind(), strict=True)
            for driver, point, loss, grad in members:
                if self.at_once:
                    with _NoDraws() if self.on_trial else nullcontext():
                        driver.step_alone(loss, grad, step, seeded=False)
                else:
                    with self.lock:
                        driver.step_alone(loss, grad, step)
                torch._foreach_copy_(point, list(driver.parameters.values()))

        return step

    @contextmanager
    def in_threads(self) -> Iterator[None]:
        before, self.at_once = generator_states(self.points.device), not self.turns
        yield
        self.at_once = False
        if not self.turns and generator_states(self.points.device) != before:
            raise ShortcutError("threads", DRAWS)

    def optimizers(self, member: int) -> list[Optimizer]:
        return self.each[member].optimizers.each

    def parameters(self, member: int, optimizers: Sequence[Optimizer]) -> dict[str, nn.Parameter]:
        return self.each[member].parameters

    def judged(self) -> Tensor:
        return torch.stack([driver.judged() for driver in self.each])

    def state(self) -> State:
        return State(optimizers=[(driver.optimizers.each, driver.parameters) for driver in self.each])

    def verify(self) -> None:
        if self.shared.changes():
            raise ShortcutError("optimizer", "the optimizer keeps state in a global or a class, which runs would share")


class StackedUpdate(Update):
    """One optimizer under `vmap` for all members.

    At every step an ordinary optimizer, a witness, takes one member's step beside it, and the two must agree.
    It is also the one to find out if the optimizer asks its closure for a second gradient.
    """

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self.each = each = [_Driver(members, member) for member in range(len(self.points))]
        self.points.copy_(torch.stack([driver.point() for driver in each]))  # building one may move the weights
        self.stacked, self.witnesses = each[0], {member: each[member] for member in _witnesses(members.recipes)}
        views = {name: stacking.batched(part) for name, part in self.layout.split(self.points).items()}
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
            if self.each and self.on_trial:
                self.witnesses = dict(list(enumerate(self.each))[1:])
            self.each.clear()
            grads, checks = clipped(grads, self.limits), []
            for member, witness in self.witnesses.items():
                witness.move_to(before := self.points[member].clone())
                witness.step_alone(losses[member].clone(), grads[member].clone(), step)
                checks.append((member, witness.point(), before))
            # With other random numbers than the witness had, a randomised optimizer cannot pass for stackable.
            self.stacked.task.batches.seed_generators(step, Stream.BUILDING)
            parts = [stacking.batched(part) for part in self.layout.split(grads).values()]
            self._run(partial(self.stacked.step, stacking.batched(losses), parts, self._factor(step)))
            for member, expected, before in checks:
                self._compare(self.points[member], expected, before)

        return step

    def optimizers(self, member: int) -> list[Optimizer]:
        return [_OneRun(optimizer, member) for optimizer in self.stacked.optimizers.each]

    def judged(self) -> Tensor:
        def at_their_points() -> Tensor:
            with evaluation_weights(self.stacked.optimizers.each):
                return self.points.clone()

        points = self._run(at_their_points)
        for member, witness in self.witnesses.items():
            witness.move_to(self.points[member])
            self._compare(points[member], witness.judged(), self.points[member])
        return points

    def state(self) -> State:
        witnesses = [optimizer for witness in self.witnesses.values() for optimizer in witness.optimizers.each]
        return State(stacked=self.stacked.optimizers.each, witness=witnesses)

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
            raise ShortcutError("stacking", "vmap cannot run the optimizer", error) from error

    def _compare(self, found: Tensor, expected: Tensor, before: Tensor) -> None:
        """Rounding may flip the sign of a number near 0, and so a few coordinates of a step such as Lion's."""
        rounding, step = torch.finfo(found.dtype).eps, (expected - before).abs_()
        allowed = step.add_(step.mean()).mul_(max(1e3 * rounding, 1e-6)).add_(before.abs(), alpha=4 * rounding)
        if ((errors := (found - expected).abs_()) - allowed).amax() <= 0:
            return
        for part in (errors <= allowed).logical_not_().logical_and_(allowed.isfinite()).split(self.layout.sizes):
            if part.sum() > len(part) // 1000 + (len(part) >= 8):
                raise ShortcutError("stacking", "under vmap the optimizer takes another step than alone")


class _Driver:
    """One member's optimizers. Their parameters have memory of their own, which an optimizer may replace or keep."""

    def __init__(self, members: Members, member: int) -> None:
        self.task, self.recipe, self.unused = members.tasks[member], members.recipes[member], members.unused
        self.parameters = parameters_in(members.points[member].clone(), self.task.weights)
        self.optimizers = self.task.optimizer_for(self.parameters, self.recipe.optim, self.recipe.lr)

    def point(self) -> Tensor:
        return flattened(self.parameters.values())

    def move_to(self, point: Tensor) -> None:
        torch._foreach_copy_([parameter.data for parameter in self.parameters.values()], self._split(point))

    def factor(self, step: int) -> float | None:
        """On the step size. None without a schedule, so that an optimizer may change its own."""
        return None if self.recipe.schedule.constant else self.recipe.schedule.factor(step, self.task.total_steps)

    def step(self, loss: Tensor, grads: Sequence[Tensor], factor: float | None, closure: Closure | None = None) -> None:
        if factor is not None:
            self.optimizers.scale_lr(factor)
        for (name, parameter), grad in zip(self.parameters.items(), grads, strict=True):
            parameter.grad = None if name in self.unused else grad
        self.optimizers.follow(loss, closure)
        for parameter in self.parameters.values():
            parameter.grad = None

    def step_alone(self, loss: Tensor, grad: Tensor, step: int, seeded: bool = True) -> None:
        if seeded:
            self.task.batches.seed_generators(step, Stream.UPDATE)
        try:
            for optimizer in self.optimizers.clearing:
                before = self.point().nan_to_num()
                optimizer.zero_grad()
                if not torch.equal(before, self.point().nan_to_num()):
                    raise ShortcutError("optimizer", "the optimizer moves the weights before the gradient is taken")
            self.step(loss, self._split(grad), self.factor(step), _refuse_closure)
        except Exception as error:
            if not has_overflowed([grad]):
                raise ShortcutError.of("optimizer", "the optimizer fails on a cohort's gradient", error) from error
            self.move_to(torch.full_like(grad, math.nan))
        if not all(parameter.requires_grad for parameter in self.parameters.values()):
            raise ShortcutError("optimizer", "the optimizer freezes a parameter")

    def judged(self) -> Tensor:
        with evaluation_weights(self.optimizers.each):
            return self.point()

    def _split(self, flat: Tensor) -> Sequence[Tensor]:
        """As `Layout.split`, in one call."""
        return _unflatten_dense_tensors(flat, list(self.task.weights.values()))


class _NoDraws(TorchDispatchMode):
    """Notice draws from torch's global generator, even if its state is put back afterwards, as `fork_rng` does."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and (kwargs or {}).get("generator") is None:
            raise ShortcutError("threads", DRAWS)
        return func(*args, **(kwargs or {}))


class _OneRun(Optimizer):
    """One member's part of a stacked optimizer's groups and state. It cannot step."""

    def __init__(self, stacked: Optimizer, member: int) -> None:
        parameters = {p: nn.Parameter(stacking.one_run(p, member)) for g in stacked.param_groups for p in g["params"]}

        def own(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            part = parameters[value] if value in parameters else stacking.one_run(value, member)
            return part.item() if part is not value and not part.dim() and value not in parameters else part

        super().__init__([tree_map(own, group) for group in stacked.param_groups], {})
        self.state.update({own(key): tree_map(own, state) for key, state in stacked.state.items()})
        vars(self).update(tree_map(own, {key: value for key, value in vars(stacked).items() if key not in vars(self)}))
        self.defaults, self.kind = tree_map(own, stacked.defaults), type(stacked)


def _witnesses(recipes: Sequence[Recipe]) -> list[int]:
    """A number that `merge` misses stays that of the first member. So in each number that varies, a witness differs
    from the first. It has a smallish step size, since one that diverges checks nothing."""
    first, *others = (recipe.values() for recipe in recipes)
    differs = {m: {i for i, value in enumerate(own) if value != first[i]} for m, own in enumerate(others, 1)}
    chosen, unseen = [], set().union(*differs.values())
    while unseen:
        most = max(len(unseen & own) for own in differs.values())
        best = sorted((m for m in differs if len(unseen & differs[m]) == most), key=lambda m: recipes[m].lr or 0.0)
        chosen.append(best[len(best) // 4])
        unseen -= differs[chosen[-1]]
    return chosen or [1]


def _refuse_closure() -> Tensor:
    raise ShortcutError("optimizer", "the optimizer asks its closure for a second gradient")
