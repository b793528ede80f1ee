"""What a module that is being trained tells the callbacks, from which they take a Snapshot of each of its runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import torch

from bench.probes.examples import Examples
from bench.probes.gradient import Gradient
from bench.probes.objective import Objective
from bench.probes.optimizer_state import OptimizerState
from bench.probes.scores import Means, may_be_no_mean
from bench.probes.snapshot import Snapshot
from bench.problem import Scores

T = TypeVar("T")


class Together(Protocol):
    """A cohort's shortcut: it finds these for many members at once."""

    def gradients(self, examples: Examples, members: Sequence[int]) -> list[Gradient]: ...

    def scores(self, members: Sequence[int], loss: bool, held_out: bool) -> list[dict[str, float]]:
        """F on the whole training set as `loss`, and the held-out figures under names such as `test/loss`."""


@dataclass(frozen=True)
class Subject:
    """One run, or the members of a cohort, at one step. Members are numbered from 0."""

    objective: Callable[[int], Objective]
    size: int = 1
    held_out: Mapping[str, Examples] = field(default_factory=dict)
    scores: Scores | None = None
    optimizer: Callable[[int], OptimizerState | None] = lambda member: None
    together: Together | None = None


@dataclass
class MemberSnapshot(Snapshot):
    """One of a cohort's. The first to need a gradient or a loss has it found for all, who share `found`.

    On a stranger's model that member also takes the plain route. If the two disagree, all the others take it too.
    """

    together: Any = None
    member: int = 0
    members: Sequence[int] = ()
    found: dict[str, list[Any] | None] = field(default_factory=dict)

    def _gradient(self) -> Gradient:
        def agree(fast: Gradient, plain: Gradient) -> bool:
            differing = self.layout.differing(fast.vector.cpu(), plain.vector.cpu(), 1e-3)
            return _agree({"loss": fast.loss}, {"loss": plain.loss}) and not differing

        shortcut = partial(self.together.gradients, self.sample.examples, self.members)
        return self._own("gradients", shortcut, super()._gradient, agree)

    def _losses(self, split: str) -> dict[str, float]:
        if split == "train":
            shortcut = partial(self.together.scores, self.members, True, False)
            return self._own("loss", shortcut, partial(super()._losses, split), _agree)
        if may_be_no_mean(self.scores):
            return super()._losses(split)

        def all_plainly() -> dict[str, float]:
            return {
                f"{each}/{name}": value for each, means in self._plain.items() for name, value in means.values.items()
            }

        def agree(fast: dict[str, float], plain: dict[str, float]) -> bool:
            """The shortcut counts examples alike. A member that gives every label one loss would not show that."""
            return all(means.even for means in self._plain.values()) and _agree(fast, plain)

        row = self._own("held out", partial(self.together.scores, self.members, False, True), all_plainly, agree)
        return {key.removeprefix(f"{split}/"): value for key, value in row.items() if key.startswith(f"{split}/")}

    @cached_property
    def _plain(self) -> dict[str, Means]:
        return {split: self._means(split) for split in self.held_out}

    def _own(
        self, name: str, shortcut: Callable[[], list[T]], plain: Callable[[], T], agree: Callable[[T, T], bool]
    ) -> T:
        index = self.members.index(self.member)
        if name not in self.found and self.objective.trusted:
            self.found[name] = shortcut()
        elif name not in self.found:
            own, self.found[name] = plain(), None
            with suppress(Exception):  # vmap refuses scores that call .item(), for one
                each = shortcut()
                self.found[name] = each if agree(each[index], own) else None
            if self.found[name] is None:
                return own
        return plain() if (shared := self.found[name]) is None else shared[index]


def _agree(fast: Mapping[str, float], plain: Mapping[str, float]) -> bool:
    """NaN agrees with nothing: a member that has overflowed is no witness."""
    return fast.keys() == plain.keys() and all(math.isclose(fast[key], plain[key], rel_tol=1e-5) for key in plain)


@contextmanager
def evaluation_weights(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """A schedule-free optimizer trains at one point and is judged at another. Going there and back
    would round, so the training point is put back from a copy. One that is in evaluation mode stays in it.

    Pass none before the first step, when there may be no second point to go to.
    """
    switching = [o for o in optimizers if callable(getattr(o, "eval", None)) and callable(getattr(o, "train", None))]
    switching = [o for o in switching if o.param_groups[0].get("train_mode", True)]
    before = [(p, p.detach().clone()) for o in switching for group in o.param_groups for p in group["params"]]
    with ExitStack() as stack:
        for parameter, saved in before:
            stack.callback(lambda p, values: p.data.copy_(values), parameter, saved)
        for optimizer in switching:
            optimizer.eval()  # type: ignore[attr-defined]
            stack.callback(optimizer.train)  # type: ignore[attr-defined]
        yield
