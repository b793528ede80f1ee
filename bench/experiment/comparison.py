"""Compare two finished arms of a condition, beside what the paper predicts for it."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bench import metrics
from bench.experiment.outcomes import (
    Curve,
    counted,
    defeat,
    last_figures,
    outcomes_of,
    paired_interval,
    quotient,
    speedup,
    speedup_bound,
)
from bench.results.study_records import BaselinePath, Choice, Race

RATIOS = {"ratio": "grad_l1", "ratio_l2": "grad_l2", "ratio_late": "grad_l1_late", "ratio_min": "grad_l1_min"}
SPEEDUPS = {"speedup": False, "speedup_gradients": True}  # whether each counts gradient evaluations, and not steps


def curves_of(choice: Choice | Race, seeds: Sequence[int]) -> list[Curve]:
    """An optimizer with no stable step size is defeated on every seed."""
    return [Curve.of(run) for run in choice["runs"]] or [Curve([], True)] * len(seeds)


def seed_ratios(baseline: Sequence[Curve], challenger: Sequence[Curve]) -> dict[str, list[float]]:
    """Each outcome on each seed. Above 1, the challenger is ahead."""
    found: dict[str, list[float]] = {name: [] for name in (*RATIOS, *SPEEDUPS)}
    for first, second in zip(baseline, challenger, strict=True):
        if first.diverged or second.diverged:
            pair = dict.fromkeys(RATIOS, defeat(first.diverged, second.diverged))
        else:
            top, bottom = outcomes_of(first), outcomes_of(second)
            pair = {name: quotient(top[key], bottom[key]) for name, key in RATIOS.items()}
        pair |= {name: speedup(first, second, in_gradients) for name, in_gradients in SPEEDUPS.items()}
        for name, value in pair.items():
            found[name].append(value)
    # Where the gradient was not measured, a defeat gives no ratio of gradients either.
    return {name: [math.nan] * len(values) if np.isnan(values).any() else values for name, values in found.items()}


def seed_rows(baseline: Choice, challenger: Choice, seeds: Sequence[int]) -> list[dict[str, Any]]:
    """Each seed's outcomes, as they count in the interval."""
    curves = curves_of(baseline, seeds), curves_of(challenger, seeds)
    ratios = seed_ratios(*curves)
    sides = [["both", "baseline"], ["challenger", ""]]
    return [
        {"seed": seed, "ratio": ratio, "speedup": speed, "defeat": sides[first.learned][second.learned]}
        for seed, ratio, speed, first, second in zip(
            seeds, counted(ratios["ratio"]), counted(ratios["speedup"]), *curves, strict=True
        )
    ]


def race(baseline: Race, challenger: Race, seeds: Sequence[int]) -> dict[str, float]:
    """The speed-up in a short race on the tuning seeds, and what it took to find it."""
    speedups = counted([*map(speedup, curves_of(baseline, seeds), curves_of(challenger, seeds))])
    return {
        "race": speedups[0] if speedups[0] in (0, math.inf) else _geometric_mean(speedups),
        "race_steps": baseline["steps"],
        "race_runs": baseline["tuning_runs"] + challenger["tuning_runs"],
    }


def compare(baseline: Choice, challenger: Choice, seeds: Sequence[int]) -> dict[str, Any]:
    """The measured columns of conditions.csv, for two arms' choices under one rule."""
    sides = {"baseline": baseline, "challenger": challenger}
    curves = {side: curves_of(choice, seeds) for side, choice in sides.items()}
    row: dict[str, Any] = {}
    for name, values in seed_ratios(curves["baseline"], curves["challenger"]).items():
        interval = paired_interval(values)
        row |= interval.columns(name) if name in ("ratio", *SPEEDUPS) else {name: interval.value}
    bounds = set(map(speedup_bound, *curves.values())) - {""}
    row["speedup_bound"] = bounds.pop() if len(bounds) == 1 else ""
    row["ratio_density"] = row["ratio"] / row["ratio_l2"] if 0 < row["ratio_l2"] < math.inf else math.nan
    for side, choice in sides.items():
        finished = [last_figures(curve) for curve in curves[side] if not curve.diverged]
        row |= {f"lr_{side}": choice["lr"], f"variant_{side}": choice["variant"], f"edge_{side}": choice["edge"]}
        row[f"diverged_{side}"] = len(curves[side]) - len(finished)
        for column in finished[0] if finished else ("loss", "test_loss", "test_accuracy"):
            row[f"{column}_{side}"] = fmean(own.get(column, math.nan) for own in finished) if finished else math.nan
    return row


def path_curves(path: BaselinePath, steps: int) -> list[Curve]:
    """The baseline's run on each tuning seed, with every predictor, also those that are newer than the run."""
    return [Curve(metrics.rows_with_predictors(run["rows"], d=path["d"], steps=steps)) for run in path["runs"]]


def predictions(path: BaselinePath | None, steps: int) -> dict[str, float]:
    """Means over the tuning seeds, on each predictor's scale: at their start, and with the maxima along their paths."""
    if not (path and path["runs"]):
        columns = [metric.column for metric in (*metrics.predictors(), *metrics.costs())]
        return dict.fromkeys([*columns, "predicted_path"], math.nan)
    curves = path_curves(path, steps)
    row = {}
    for metric in (*metrics.predictors(), *metrics.costs()):
        mean = _geometric_mean if metric.scale == "log" else fmean
        row[metric.column] = mean([curve[metric.key][0] for curve in curves])
    return row | {"predicted_path": _geometric_mean([_along_path(curve, path["d"], steps) for curve in curves])}


def for_pair(row: Mapping[str, float], baseline: str | None, challenger: str | None) -> dict[str, float]:
    """The paper compares AdaGrad with SGD, and with AdaGrad-Norm, whose bound is SGD's. It covers no other pair."""
    power = {"adagrad": 1}.get(challenger or "", 0) if baseline in ("sgd", "adagrad_norm") else 0
    power = -1 if baseline == "adagrad" and challenger in ("sgd", "adagrad_norm") else power
    return {**row, **{name: row[name] ** power if power else math.nan for name in ("predicted", "predicted_path")}}


def _along_path(curve: Curve, dimension: int, steps: int) -> float:
    """The paper's constants hold along a whole run: so take the largest φ(∇F), and the largest norms of σ and L."""
    names = ("grad/phi", "noise/l1", "noise/l2", "curvature/l1", "curvature/linf")
    grad_phi, noise_l1, noise_l2, total, peak = (float(np.fmax.reduce(curve[name])) for name in names)
    if not peak > 0:
        return math.nan
    worst = {
        "loss": float(np.fmin.reduce(curve["loss"])),
        "grad/phi": grad_phi,
        "noise/l1": noise_l1,
        "curvature/l1": total,
    }
    worst["noise/phi"] = noise_l1**2 / (dimension * noise_l2**2) if noise_l2 else math.nan
    worst["curvature/phi_tilde"] = total / (dimension * peak)
    return metrics.with_predictors(worst, d=dimension, steps=steps, first_loss=float(curve["loss"][0]))["predict/ratio"]


def _geometric_mean(values: Sequence[float]) -> float:
    return math.exp(fmean(map(math.log, values))) if all(value > 0 for value in values) else math.nan
