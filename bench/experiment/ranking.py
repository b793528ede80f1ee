"""Rank the optimizers over all of a study's conditions: ranking.csv. docs/ranking.md has the rules.

Each workload weighs the same, however many conditions it has. No sum here is a matrix product, whose last bit depends
on the BLAS kernel.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bench.experiment.comparison import seed_ratios
from bench.experiment.outcomes import CONFIDENCE, Interval, counted, paired_interval, t_reach
from bench.experiment.standings import Standings, edges_of

Row = dict[str, Any]

DRAWS = 1000
RATIOS = ("speedup", "speedup_gradients", "ratio")


def rank(conditions: Sequence[Standings], baseline: str, confirming_seeds: int = 0) -> list[Row]:
    """The rows of one tuning rule. All are ranked on the same conditions, so one that lacks an optimizer is left out.

    The `validation` rule ranks by the held-out metric. The others rank by fewest conditions lost or failed, and then by
    the speed-up in gradient evaluations, unless the baseline failed everywhere and there is none.
    """
    optimizers = list(dict.fromkeys(name for condition in conditions for name in condition.entries))
    if not (complete := [condition for condition in conditions if len(condition.entries) == len(optimizers)]):
        return []
    rule, places = complete[0].rule, mean_ranks(complete)
    rows = [
        {"optimizer": name}
        | _ratios(complete, baseline, name)
        | places[name].columns("mean_rank")
        | _counts(complete, name, confirming_seeds)
        for name in optimizers
    ]
    held_out = rule == "validation" or not any(condition.entries[baseline].record for condition in complete)

    def order(row: Row) -> tuple[float, ...]:
        speed = row["lost"] + row["failed"], row["failed"], -np.nan_to_num(row["speedup_gradients"])
        place = round(row["mean_rank"], 9)
        return (place, *speed) if held_out else (*speed, place)

    by = {"by": "held_out" if held_out else "speedup"}
    return [{"rule": rule, "rank": place} | row | by for place, row in enumerate(sorted(rows, key=order), 1)]


def mean_ranks(conditions: Sequence[Standings]) -> dict[str, Interval]:
    """Each optimizer's mean rank, with an interval that holds both the one over seeds and the one over workloads.

    For the seeds', the conditions are ranked again with their means moved by draws of their error. The workloads' is
    a t interval whose sum of squares has that of one random rank added, since a few workloads often agree by chance.
    """
    names, seeds = list(conditions[0].entries), conditions[0].values.shape[1]
    weights, groups = _error_weights(seeds), _by_workload(conditions)
    ranks = np.array([np.mean([[own.ranks[name] for name in names] for own in group], 0) for group in groups])
    drawn = np.zeros((DRAWS, len(names)))
    for group in groups:
        for own in group:
            means = own.values.mean(1)
            errors = sum(weights[:, [seed]] * (own.values[:, seed] - means) for seed in range(seeds))
            drawn += own.ranked(means + errors) / (len(group) * len(groups))
    centre, reach = ranks.mean(0), 0.0
    if len(groups) > 1:
        reach = t_reach(ranks.var(0, ddof=1) + (len(names) ** 2 - 1) / 12 / (len(groups) - 1), len(groups))
    low, high = np.quantile(drawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0).round(9)
    low, high = np.minimum(low, centre - reach).clip(min=1), np.maximum(high, centre + reach).clip(max=len(names))
    return {name: Interval(*own) for name, own in zip(names, np.transpose([centre, low, high]).tolist(), strict=True)}


def mean_ratio(logs: np.ndarray) -> Interval:
    """The geometric mean from (workloads, seeds) logarithms, with the wider of the t intervals over either."""
    margins = [means for means in (logs.mean(0), logs.mean(1)) if len(means) > 1]
    reach = max(t_reach(means.var(ddof=1), len(means)) for means in margins)
    with np.errstate(over="ignore"):
        return Interval(*np.exp(logs.mean() + np.array([0, -reach, reach])).tolist())


def _error_weights(seeds: int) -> np.ndarray:
    """(draws, seeds): weights whose sum with the seeds' residuals is the mean's standard error times Student's t.

    All optimizers and conditions share them, which keeps the seeds paired.
    """
    random = np.random.RandomState(0)  # its stream is frozen
    return random.standard_normal((DRAWS, seeds)) / np.sqrt(seeds * random.chisquare(seeds - 1, (DRAWS, 1)))


def _by_workload(conditions: Iterable[Standings]) -> list[list[Standings]]:
    groups = defaultdict(list)
    for condition in conditions:
        groups[condition.workload].append(condition)
    return list(groups.values())


def _ratios(conditions: Sequence[Standings], baseline: str, name: str) -> Row:
    """The means over the conditions in which neither side failed. They leave out one that a side lost outright too."""
    sides = baseline, name
    groups = [
        [seed_ratios(*(own.entries[side].curves for side in sides)) for own in group]
        for group in _by_workload(own for own in conditions if all(own.entries[side].record for side in sides))
    ]
    row: Row = {}
    for outcome in RATIOS:
        values = [np.array([counted(pair[outcome]) for pair in group]) for group in groups]  # each (conditions, seeds)
        clean = [own[(np.isfinite(own) & (own > 0)).all(1)] for own in values]
        if logs := [np.log(own).mean(0) for own in clean if len(own)]:
            row |= mean_ratio(np.array(logs)).columns(outcome)
        else:
            row |= paired_interval(np.vstack(values).ravel().tolist() if values else [math.nan] * 2).columns(outcome)
    return row


def _counts(conditions: Sequence[Standings], name: str, confirming_seeds: int) -> Row:
    rule, entries = conditions[0].rule, [own.entries[name] for own in conditions if own.entries[name].record]
    records = [entry.record for entry in entries if entry.record]
    trials = [len(record["trials"]) for record in records]
    confirming = (
        record.get("confirming_runs", confirming_seeds * sum(t.get("confirmed", 0) for t in record["trials"]))
        for record in records
    )
    return {
        "conditions": len(conditions),
        "workloads": len({own.workload for own in conditions}),
        "defeats": sum(not all(curve.learned for curve in entry.curves) for entry in entries),
        "lost": sum(not any(curve.learned for curve in entry.curves) for entry in entries),
        "failed": len(conditions) - len(records),
        "seconds_per_step": _mean_of_known(record["seconds_per_step"] for record in records),
        "gradients_per_step": _mean_of_known(entry.gradients_per_step for entry in entries),
        "trials": sum(trials),
        "trials_least": min(trials, default=0),
        "trials_most": max(trials, default=0),
        "tuning_runs": sum(record["tuning_runs"] for record in records),
        "confirming_runs": sum(confirming),
        "comparison_runs": sum(len(record["choices"][rule]["runs"]) for record in records),
        "edges": sum(bool(edges_of(record, rule)) for record in records),
    }


def _mean_of_known(values: Iterable[float | None]) -> float:
    known = [value for value in values if value and not math.isnan(value)]
    return fmean(known) if known else math.nan
