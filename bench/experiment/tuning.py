"""Choose among trials: grow a grid until the choice is inside it, refine it there, and confirm the leaders."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean

from bench.experiment.design import Protocol, Score, TuningRule
from bench.experiment.outcomes import Curve, time_average

GROWTH = 3  # step sizes added beyond an edge at a time
LEADERS = 3  # trials that each rule has confirmed at a time

Point = tuple[str, float | None]  # a variant and a step size


@dataclass(frozen=True)
class Trial:
    """One step size of one variant, averaged over the seeds that it was tried on."""

    variant: str
    lr: float | None
    diverged: int  # on so many seeds; one is enough to make it ineligible
    loss: float = math.nan
    drop: float = math.nan
    gradient: float = math.nan
    validation: float = math.nan
    confirmed: bool = False  # whether the confirming seeds are among them
    score: float = math.nan  # of the study's metric, on the validation set
    higher: bool = False  # whether a higher score is better

    @classmethod
    def of(cls, variant: str, lr: float | None, curves: Sequence[Curve], metric: Score | None = None) -> "Trial":
        if diverged := sum(curve.diverged for curve in curves):
            return cls(variant, lr, diverged)
        loss = fmean(curve["loss"][-1] for curve in curves)
        drop = fmean(curve["loss"][0] for curve in curves) - loss
        gradient = fmean(time_average(curve["step"], curve["grad/l1"]) for curve in curves)
        trial = cls(variant, lr, 0, loss, drop, gradient, fmean(curve["validation/loss"][-1] for curve in curves))
        if not metric:
            return trial
        score = fmean(curve[f"validation/{metric.name}"][-1] for curve in curves)
        return replace(trial, score=score, higher=metric.higher)

    @property
    def point(self) -> Point:
        return self.variant, self.lr

    def order(self, rule: TuningRule) -> tuple[float, ...]:
        """The least is the best. Of equal scores the lower validation loss wins, and then the smaller step size."""
        score = math.inf if rule != "validation" or math.isnan(self.score) else self.score * (-1) ** self.higher
        return score, getattr(self, rule), self.lr or 0


# Trains these points on these seeds, and gives a trial for each point.
Try = Callable[[Sequence[Point], Sequence[int]], list[Trial]]


def eligible(trials: Sequence[Trial], rule: TuningRule, gate: float) -> list[Trial]:
    """The `gradient` rule admits only runs that learn: a saturated network has a tiny gradient too."""
    stable = [trial for trial in trials if not trial.diverged and not math.isnan(getattr(trial, rule))]
    if rule != "gradient" or not stable:
        return stable
    best = max(trial.drop for trial in stable)
    return [trial for trial in stable if trial.drop >= min(best, gate * best)]


def ranked(trials: Sequence[Trial], rule: TuningRule, gate: float) -> list[Trial]:
    """The eligible trials, from the best."""
    return sorted(eligible(trials, rule, gate), key=lambda trial: trial.order(rule))


def finalists(trials: Sequence[Trial]) -> Sequence[Trial]:
    """Means over different seeds cannot be compared, so only the confirmed count, unless none of them is stable."""
    found = [trial for trial in trials if trial.confirmed]
    return found if any(not trial.diverged for trial in found) else trials


def choose(trials: Sequence[Trial], rule: TuningRule, gate: float) -> Trial | None:
    return next(iter(ranked(finalists(trials), rule, gate)), None)


def edge(trials: Sequence[Trial], choice: Trial | None) -> str:
    """ "low" or "high" if the choice lies at an end of its grid. With no choice, all step sizes were too large."""
    if choice is None:
        return "low"
    rates = [trial.lr for trial in trials if trial.variant == choice.variant and trial.lr]
    if len(rates) < 2:
        return ""
    return "low" if choice.lr == min(rates) else "high" if choice.lr == max(rates) else ""


def search(centres: Mapping[str, float], protocol: Protocol, attempt: Try) -> list[Trial]:
    """Give each variant a grid of its own on the lattice 2ᵏ."""
    return [trial for variant, centre in centres.items() for trial in _grow(variant, centre, protocol, attempt)]


def refined(trials: Sequence[Trial], protocol: Protocol, attempt: Try) -> list[Trial]:
    """With the step sizes a factor of √2 to either side of each rule's choice, where a variant's grid has room."""
    found = []
    for variant in dict.fromkeys(trial.variant for trial in trials):
        own = [trial for trial in trials if trial.variant == variant]
        grid = {round(math.log2(trial.lr)) for trial in own if trial.lr}
        chosen = [choose(own, rule, protocol.gate) for rule in protocol.rules]
        powers = {round(math.log2(trial.lr)) + half for trial in chosen if trial and trial.lr for half in (-0.5, 0.5)}
        rates = [2.0**power for power in sorted(powers) if min(grid) < power < max(grid)]
        finer = attempt([(variant, lr) for lr in rates[: protocol.grid_limit - len(own)]], protocol.tuning_seeds)
        found += sorted([*own, *finer], key=lambda trial: trial.lr or 0)
    return found


def confirmed(trials: Sequence[Trial], protocol: Protocol, attempt: Try) -> list[Trial]:
    """Try each rule's leaders on more seeds, since a step size at the edge of stability may pass a few by luck.

    If all of a grid's diverge there, the next ones follow. A budget has one round, as large for every optimizer.
    """
    done: dict[Point, Trial] = {}
    while protocol.confirming_seeds and all(trial.diverged for trial in done.values()):
        if not (leaders := _leaders([trial for trial in trials if trial.point not in done], protocol)):
            break
        points = [trial.point for trial in trials if trial.point in leaders]
        again = attempt(points, (*protocol.tuning_seeds, *protocol.confirming_seeds))
        done |= {trial.point: replace(trial, confirmed=True) for trial in again}
        if protocol.budget:
            break
    return [done.get(trial.point, trial) for trial in trials]


def _leaders(trials: Sequence[Trial], protocol: Protocol) -> set[Point]:
    """Each rule's best three. Under a budget, the next best fill the places that two rules share or that stay empty."""
    orders = [ranked(trials, rule, protocol.gate) for rule in protocol.rules]
    if not protocol.budget:
        return {trial.point for order in orders for trial in order[:LEADERS]}
    in_turn = [trial for place in zip_longest(*orders) for trial in place if trial]
    return set(list(dict.fromkeys(trial.point for trial in (*in_turn, *trials)))[: LEADERS * len(orders)])


def _grow(variant: str, centre: float, protocol: Protocol, attempt: Try) -> list[Trial]:
    low = round(math.log2(centre)) - protocol.grid // 2
    powers, trials = list(range(low, low + protocol.grid)), []
    tried: list[int] = []
    while powers := powers[: protocol.grid_limit - len(tried)]:
        trials += attempt([(variant, 2.0**power) for power in powers], protocol.tuning_seeds)
        tried += powers
        trials.sort(key=lambda trial: trial.lr or 0)
        choices = [choose(trials, rule, protocol.gate) for rule in protocol.rules]
        edges = {edge(trials, choice) for choice in choices}
        # Above a step size that diverges, one may survive by blowing the network up until it is dead.
        if any(trial.diverged for c in choices if c for trial in trials[: min(GROWTH, trials.index(c))]):
            edges.add("low")
        powers = [
            end + sign * step
            for step in range(1, GROWTH + 1)
            for side, end, sign in (("low", min(tried), -1), ("high", max(tried), 1))
            if side in edges
        ]
    return trials
