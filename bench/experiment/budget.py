"""The best result to expect of n tuning trials: details/budget.csv. docs/ranking.md has the rules."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bench.experiment.standings import Measure, Standings, untrained, with_stand_ins
from bench.results.study_records import StoredCondition, tuned_for

NEGLIGIBLE = 1e-30  # a chance


def expected_best(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of the least of n of these N values, over all subsets, for n = 1 to N.

    With the values sorted, the least lies beyond the i-th with chance C(N − i, n) / C(N, n), and its mean is the
    first value plus the gaps times those chances. They fall like exp(−ni/N), so the work is O(N log N).
    """
    ordered, count = np.sort(values), len(values)
    above = ordered - ordered[0]
    gaps, square_gaps = np.diff(above), np.diff(np.square(above))
    beyond, means, deviations = np.ones(count - 1), np.empty(count), np.empty(count)
    for drawn in range(count):
        beyond = beyond * (count - drawn - np.arange(1, len(beyond) + 1)) / (count - drawn)
        beyond = beyond[beyond > NEGLIGIBLE]
        mean, square = ((steps[: len(beyond)] * beyond).sum() for steps in (gaps, square_gaps))
        means[drawn], deviations[drawn] = ordered[0] + mean, math.sqrt(max(square - mean**2, 0))
    return means, deviations


def budget_rows(condition: StoredCondition, standings: Standings) -> Iterator[dict[str, Any]]:
    """An optimizer that was not tuned has no rows."""
    figure, key, higher = tuned_for(condition, standings.rule)
    measure = Measure(key, higher)
    start = untrained([curve for entry in standings.entries.values() for curve in entry.curves], measure)
    for name, entry in standings.entries.items():
        if not (entry.record and entry.record["trials"]):
            continue
        values = measure.sign * np.array([_result(trial, figure) for trial in entry.record["trials"]])
        means, deviations = expected_best(with_stand_ins(values, start))
        about = {"rule": standings.rule, "optimizer": name, **measure.columns}
        for budget, (mean, sd) in enumerate(zip(means.tolist(), deviations.tolist(), strict=True), 1):
            yield about | {"budget": budget, "expected": measure.sign * mean, "sd": sd}


def _result(trial: Mapping[str, Any], figure: str) -> float:
    """On the tuning seeds alone, where the record has that. It is NaN for a trial that could not be chosen."""
    value = trial.get(f"first_{figure}", trial.get(figure))
    gated = figure == "gradient" and trial["gated"] and not trial["diverged"]
    return math.nan if value is None or gated else value
