"""How a cohort moves its (K, d) points: what our rules and other people's optimizers have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.engine.basis import parameters_in
from bench.engine.recipe import Recipe
from bench.state import State

if TYPE_CHECKING:
    from bench.engine.task import Task

# From the members' losses (k,) and gradients (k, d), the number of earlier steps and their schedules' factors (k, 1).
Step = Callable[[Tensor, Tensor, int, Tensor], None]


@dataclass(frozen=True)
class Members:
    """What an update moves."""

    tasks: Sequence[Task]
    recipes: Sequence[Recipe]
    points: Tensor  # u, (K, d)
    unused: frozenset[str] = frozenset()  # parameters that the loss does not reach, and that so have no gradient
    flat: bool = False  # each optimizer is given one flat parameter
    on_trial: bool = False  # a trial checks more than training can afford to


class Update:
    """Moves `members.points` in place."""

    def __init__(self, members: Members) -> None:
        self.members, self.points = members, members.points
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
