"""One member's `torch.optim.Optimizer` within a cohort, and the ordinary ones that check a shortcut beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from bench.callbacks.subject import evaluation_weights
from bench.engine import stacking
from bench.engine.basis import parameters_in
from bench.engine.batches import Stream
from bench.engine.elementwise import Elementwise, require_plain_state
from bench.engine.optimizers import flattened, has_overflowed
from bench.engine.recipe import Recipe
from bench.engine.route import Shortcut, ShortcutError
from bench.engine.update import Members


class Driver:
    """One member's optimizers. Their parameters have memory of their own, which an optimizer may replace or keep.

    If the members are `flat`, the one parameter is the member's point itself. Only a `witness` has the model's shapes.
    """

    def __init__(self, members: Members, member: int, witness: bool = False) -> None:
        self.task, self.recipe, self.unused = members.tasks[member], members.recipes[member], members.unused
        self.flat = members.flat and not witness
        point = members.points[member] if self.flat else members.points[member].clone()
        self.guard: Callable[[], Any] = (
            partial(Elementwise, len(point) if witness else None) if members.flat else nullcontext
        )
        self.parameters = {"": nn.Parameter(point)} if self.flat else parameters_in(point, self.task.weights)
        with self.guard():
            self.optimizers = self.task.optimizer_for(self.parameters, self.recipe.optim, self.recipe.lr)

    def point(self) -> Tensor:
        return flattened(self.parameters.values())

    def write(self, parts: Sequence[Tensor]) -> None:
        """Make these views of the member's point hold the parameters' values."""
        if not self.flat:
            torch._foreach_copy_(list(parts), list(self.parameters.values()))
        elif parts[0].data_ptr() != self.parameters[""].data_ptr():
            raise ShortcutError("flat", "the optimizer gives its parameters new memory")

    def move_to(self, point: Tensor) -> None:
        torch._foreach_copy_([parameter.data for parameter in self.parameters.values()], list(self.split(point)))

    def factor(self, step: int) -> float | None:
        """On the step size. None without a schedule, so that an optimizer may change its own."""
        return None if self.recipe.schedule.constant else self.recipe.schedule.factor(step, self.task.total_steps)

    def step(self, loss: Tensor, grads: Sequence[Tensor], factor: float | None, stacked: bool = False) -> None:
        """A `stacked` optimizer's closure always gives this loss: its witnesses find out if it needs another."""
        if factor is not None:
            self.optimizers.scale_lr(factor)
        for (name, parameter), grad in zip(self.parameters.items(), grads, strict=True):
            parameter.grad = None if name in self.unused else grad
        with self.guard() as guard:
            if stacked:
                self.optimizers.follow(loss, lambda: loss, spared=False)
            elif self.flat:
                self.optimizers.follow(loss, partial(guard.first_loss, loss), spared=False)
            else:
                self.optimizers.follow(loss, _refuse_closure)
        for parameter in self.parameters.values():
            parameter.grad = None

    def step_alone(self, loss: Tensor, grad: Tensor, step: int) -> None:
        self.task.batches.seed_generators(step, Stream.UPDATE)
        try:
            for optimizer in self.optimizers.clearing:
                before = self.point().nan_to_num()
                optimizer.zero_grad()
                if not torch.equal(before, self.point().nan_to_num()):
                    raise ShortcutError("optimizer", "the optimizer moves the weights before the gradient is taken")
            self.step(loss, self.split(grad), self.factor(step))
        except Exception as error:
            if getattr(error, "shortcut", None) == "flat" or not has_overflowed([grad]):
                shortcut: Shortcut = "flat" if self.flat else "optimizer"
                raise ShortcutError.of(shortcut, "the optimizer fails on a cohort's gradient", error) from error
            self.move_to(torch.full_like(grad, math.nan))
        if not all(parameter.requires_grad for parameter in self.parameters.values()):
            raise ShortcutError("optimizer", "the optimizer freezes a parameter")

    def judged(self) -> Tensor:
        with evaluation_weights(self.optimizers.each):
            return self.point()

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        """Views of (d,), one for each of the optimizer's parameters."""
        return [flat] if self.flat else _unflatten_dense_tensors(flat, list(self.task.weights.values()))


class Witnesses:
    """Ordinary optimizers that take a few members' steps beside a shortcut. The two must agree at every step.

    They are made before the first step, from the points as they are before any optimizer is built on them.
    """

    def __init__(self, members: Members, shortcut: Shortcut, failure: str) -> None:
        self.members, self.shortcut, self.failure = members, shortcut, failure
        chosen = range(len(members.points)) if members.on_trial else _witnesses(members.recipes)
        self.each = {member: Driver(members, member, witness=True) for member in chosen}

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for witness in self.each.values() for optimizer in witness.optimizers.each]

    def step(self, member: int, loss: Tensor, grad: Tensor, step: int) -> Callable[[], None]:
        """Take one member's step. Call the result when the shortcut has taken it too."""
        point, witness = self.members.points[member], self.each[member]
        witness.move_to(before := point.clone())
        witness.step_alone(loss.clone(), grad.clone(), step)
        return partial(self._compare, point, witness.point(), before)

    def require_judged(self, points: Tensor) -> None:
        """Compare the points at which the shortcut has the members measured."""
        for member, witness in self.each.items():
            witness.move_to(self.members.points[member])
            self._compare(points[member], witness.judged(), self.members.points[member])

    def verify(self) -> None:
        if self.members.flat:
            require_plain_state(self.optimizers())

    def _compare(self, found: Tensor, expected: Tensor, before: Tensor) -> None:
        """Rounding may flip the sign of a number near 0, and so a few coordinates of a step such as Lion's."""
        rounding, step, errors = torch.finfo(found.dtype).eps, (expected - before).abs_(), (found - expected).abs_()
        usual, share = step.mean(), max(1e3 * rounding, 1e-6)
        if errors.amax() <= usual * share:  # the least that any coordinate is allowed
            return
        allowed = step.add_(usual).mul_(share).add_(before.abs(), alpha=4 * rounding)
        for part in (
            (errors <= allowed)
            .logical_not_()
            .logical_and_(allowed.isfinite())
            .split(self.members.tasks[0].layout.sizes)
        ):
            if part.sum() > len(part) // 1000 + (len(part) >= 8):
                raise ShortcutError(self.shortcut, self.failure)


class OneRun(Optimizer):
    """One member's part of a stacked or flat optimizer, as an ordinary one would hold it. It cannot step."""

    def __init__(self, source: Optimizer, members: Members, member: int) -> None:
        task, held = members.tasks[member], [p for group in source.param_groups for p in group["params"]]
        views = list(parameters_in(members.points[member], task.weights).values()) if members.flat else []
        parameters = {p: views or [nn.Parameter(stacking.one_run(p, member))] for p in held}

        def own(value: Any, index: int | None = None) -> Any:
            """With an `index`, only that parameter's part of a flat vector."""
            if not isinstance(value, Tensor):
                return value
            if value in parameters:
                return parameters[value][index or 0]
            part = stacking.one_run(value, member)
            if not part.dim():
                return part.item() if part is not value else part.clone()
            return part if index is None or not views else list(task.layout.split(part).values())[index]

        groups = [
            tree_map(own, group) | {"params": [each for p in group["params"] for each in parameters[p]]}
            for group in source.param_groups
        ]
        super().__init__(groups, {})
        for key, state in source.state.items():
            for index, each in enumerate(parameters.get(key, [key])):
                self.state[each] = tree_map(partial(own, index=index), state)
        vars(self).update(tree_map(own, {key: value for key, value in vars(source).items() if key not in vars(self)}))
        self.defaults, self.kind = tree_map(own, source.defaults), type(source)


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
