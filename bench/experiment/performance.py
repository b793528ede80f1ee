"""What each optimizer spends to reach a common target: details/performance.csv. docs/ranking.md has the rules."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

from bench.experiment.outcomes import Curve, steps_to_reach
from bench.experiment.standings import Measure, Standings


def performance_rows(standings: Standings) -> Iterator[dict[str, Any]]:
    """The target is the median, over the optimizers that learned, of the best value on their mean curve.

    An optimizer that failed, or diverged on any seed, never reaches it.
    """
    finished = {name: entry.curves for name, entry in standings.entries.items() if entry.finished}
    measure = standings.measure
    has_curves = all(len(_mean_curve(curves, measure)["step"]) > 2 for curves in finished.values())
    if not (standings.rule == "validation" and has_curves):
        measure = Measure("loss")
    means = {name: mean for name, curves in finished.items() if (mean := _mean_curve(curves, measure)).learned}
    bests = {name: float(mean["loss"].min()) for name, mean in means.items()}
    target = median(bests.values()) if bests else math.nan
    costs = dict.fromkeys(standings.entries, math.inf)
    for name in (name for name, best in bests.items() if best <= target):
        step = steps_to_reach(means[name], target, logarithmic=min(bests.values()) >= 0)
        costs[name] = fmean(curve.evaluations(step) for curve in finished[name])
    least = min(costs.values(), default=math.inf)
    for name, cost in costs.items():
        about = {"rule": standings.rule, "optimizer": name, **measure.columns, "target": measure.sign * target}
        yield about | {"cost": cost, "factor": cost / least if cost < math.inf else math.inf}


def _mean_curve(curves: Sequence[Curve], measure: Measure) -> Curve:
    """The seeds' mean at the steps where all of them have the measure. It is signed, and stands as the `loss`."""
    columns = [curve.by_step(measure.key) for curve in curves]
    steps = [step for step in columns[0] if all(step in column for column in columns)]
    means = [measure.sign * fmean(column[step] for column in columns) for step in steps]
    return Curve([], each_step={"step": steps, "loss": means})
