"""What one run achieved, and by how much one optimizer is ahead of another on paired seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from bench import metrics
from bench.metrics import EVALUATIONS
from bench.results.study_records import StoredRun

CONFIDENCE = 0.95
DEFEAT = 2.0  # the factor by which a seed's defeat stands beyond the other seeds


@dataclass(frozen=True)
class Curve:
    """A run's rows of metrics. The columns that it has for every step take the place of the checkpoints'."""

    rows: Sequence[Mapping[str, Any]]
    diverged: bool = False
    each_step: Mapping[str, Sequence[float]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: StoredRun) -> "Curve":
        return cls(run["rows"], run["diverged"], run.get("each_step", {}))

    def __getitem__(self, metric: str) -> np.ndarray:
        if metric in self.each_step:
            return np.array(self.each_step[metric], dtype=float)
        return np.array([row.get(metric) for row in self.rows], dtype=float)

    def by_step(self, metric: str) -> dict[float, float]:
        """The metric's finite values, under the steps at which it has them."""
        steps = self["step"].tolist() if metric in self.each_step else [row["step"] for row in self.rows]
        return {step: value for step, value in zip(steps, self[metric].tolist(), strict=True) if math.isfinite(value)}

    def evaluations(self, step: float) -> float:
        """The gradients that training had evaluated by this step. Rows count them only if that is not one a step."""
        if not self.by_step(EVALUATIONS):
            return float(step)
        counts = [row.get(EVALUATIONS) or row["step"] for row in self.rows]
        return float(np.interp(step, [row["step"] for row in self.rows], counts))

    @property
    def learned(self) -> bool:
        return not self.diverged and bool(self["loss"].min() < self["loss"][0])


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def time_average(steps: np.ndarray, values: np.ndarray, start: float = 0) -> float:
    """The mean from `start` on. Each checkpoint stands for half of the steps to each of its neighbours."""
    places = np.concatenate([[start], steps[steps > start]])
    heights = np.interp(places, steps, values)
    areas = np.diff(places) * (heights[1:] + heights[:-1]) / 2
    return float(areas.sum() / (places[-1] - start))  # the last bit of a dot product depends on the BLAS kernel


def outcomes_of(curve: Curve) -> dict[str, float]:
    """The averages that a study compares, and the run's last figures."""
    if curve.diverged:
        return {}
    steps, sizes = curve["step"], curve["grad/l1"]
    averages = {
        "grad_l1": time_average(steps, sizes),
        "grad_l2": time_average(steps, curve["grad/l2"]),
        "grad_l1_late": time_average(steps, sizes, steps[-1] / 2),
        "grad_l1_min": float(sizes.min()),
        "loss": float(curve["loss"][-1]),
        "least_loss": float(curve["loss"].min()),
    }
    return averages | {column: value for column, value in last_figures(curve).items() if column not in averages}


def last_figures(curve: Curve) -> dict[str, float]:
    """The loss and every score at the last step, under their names in a study's tables."""
    keys = ["loss", "test/loss", "test/accuracy", *curve.rows[-1]]
    return {metric.column: float(curve[metric.key][-1]) for metric in metrics.scores(keys)}


def steps_to_reach(curve: Curve, target: float, logarithmic: bool) -> float:
    """When the loss first falls to `target`, interpolating it, or its logarithm, between checkpoints.

    Nothing is known before the first checkpoint after the start, so the answer is never earlier than that.
    """
    steps, losses = curve["step"], curve["loss"]
    if (index := int(np.argmax(losses <= target))) <= 1:
        return float(steps[1])
    levels = np.array([losses[index - 1], losses[index], target])
    before, after, goal = np.log(levels.clip(min=np.finfo(float).tiny)) if logarithmic else levels
    share = (before - goal) / (before - after) if before > after else 1.0
    return float(steps[index - 1] + share * (steps[index] - steps[index - 1]))


def speedup(baseline: Curve, challenger: Curve, in_gradients: bool = False) -> float:
    """The baseline's steps, or gradient evaluations, over the challenger's, to reach the worse of their least losses.

    A run that diverges, or never improves on its start, is defeated.
    """
    if not (baseline.learned and challenger.learned):
        return defeat(not baseline.learned, not challenger.learned)
    least, target = sorted([baseline["loss"].min(), challenger["loss"].min()])
    steps = [(curve, steps_to_reach(curve, target, logarithmic=least >= 0)) for curve in (baseline, challenger)]
    return quotient(*(curve.evaluations(step) if in_gradients else step for curve, step in steps))


def speedup_bound(baseline: Curve, challenger: Curve) -> str:
    """ "lower" or "upper" if the speed-up is only such a bound: one side was defeated, or was there at once."""
    if baseline.learned and challenger.learned:
        target = max(baseline["loss"].min(), challenger["loss"].min())
        first, second = (curve["loss"][1] <= target for curve in (baseline, challenger))
    else:
        first, second = baseline.learned, challenger.learned
    return "" if first == second else "lower" if second else "upper"


def quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else 1.0


def defeat(baseline: bool, challenger: bool) -> float:
    """A pair's ratio, given which sides were defeated: ∞ for the baseline, 0 for the challenger, and a tie for both."""
    return 1.0 if baseline and challenger else math.inf if baseline else 0.0


def counted(ratios: Sequence[float]) -> list[float]:
    """The seeds' ratios, with each defeat a factor of 2 beyond the other seeds and beyond a tie.

    So a defeat counts against its side without erasing the other seeds. A side that lost every seed has lost outright,
    and the ratios stay 0 or ∞.
    """
    if set(ratios) in ({0}, {math.inf}):
        return list(ratios)
    others = [1.0, *(ratio for ratio in ratios if 0 < ratio < math.inf)]
    return np.clip(ratios, min(others) / DEFEAT, max(others) * DEFEAT).tolist()


def t_reach(variance: Any, count: int) -> Any:
    """Half the width of the t interval for the mean of `count` values with this sample variance."""
    return special.stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.sqrt(variance) / math.sqrt(count)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's correction: of m tests, the k-th smallest p is multiplied by m − k + 1, and their order is kept."""
    order, raised = np.argsort(p, kind="stable"), np.empty(len(p))
    raised[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return raised.clip(max=1)


def paired_interval(ratios: Sequence[float]) -> Interval:
    """The geometric mean of the seeds' ratios as they are `counted`, with a t interval on their logarithms."""
    values = counted(ratios)
    if values[0] in (0, math.inf):
        return Interval(*[values[0]] * 3)
    logs = np.log(values)
    with np.errstate(over="ignore"):
        factor = np.exp(t_reach(logs.var(ddof=1), len(logs)))
    mean = math.exp(logs.mean())
    return Interval(mean, float(mean / factor), float(mean * factor))
