"""The panels of each condition of a study."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from bench.reporting import geometry_charts as geometry
from bench.reporting.chart import DASHED, DIVERGED, DOTTED, Axis, Chart, Look, Series, over_seeds
from bench.reporting.comparison_charts import optimizer_looks
from bench.reporting.style import INK
from bench.results.run import Profile
from bench.results.study import Study

CHOSEN = Look(INK, "o", 0, size=11, hollow=True)
CURVES = {"loss": "Loss F", "grad/l1": "‖∇F‖₁", "grad/phi": "Gradient density φ(∇F)"}
SENSITIVITY = {"loss": "final loss", "gradient": "time-averaged ‖∇F‖₁"}
RULE_DASHES = {"loss": (), "gradient": DASHED}

# A slice of an array costs far less than a DataFrame's, and a study needs thousands.
Columns = Mapping[str, np.ndarray]


def condition_charts(study: Study) -> Iterator[tuple[str, list[Chart]]]:
    """Each finished condition's name and panels."""
    looks, along = optimizer_looks(study), f" along {study.manifest['baseline']}'s path"
    tables = (study.outcomes, study.tuning, study.curves, study.geometry, study.profiles, study.layers)
    places = [table.groupby("condition", sort=False).indices for table in tables]
    for name in study.outcomes["condition"].unique():
        outcomes, tuning, curves, path, profiles, layers = (
            table.iloc[rows.get(name, [])] for table, rows in zip(tables, places, strict=True)
        )
        trials, runs = _columns(tuning), list(_runs(_columns(outcomes), _columns(curves), looks))
        charts = [
            *(_sensitivity(trials, rule, looks) for rule in SENSITIVITY),
            *(_curves(runs, metric) for metric in CURVES),
            *(replace(c, title=c.title + along) for c in (geometry.densities(path), geometry.predictors(path))),
            geometry.sorted_sizes(_profiles(_columns(profiles))),
            geometry.by_layer(layers),
        ]
        yield name, [chart for chart in charts if not chart.empty]


def _columns(table: pd.DataFrame) -> Columns:
    return {str(name): column.to_numpy() for name, column in table.items()}


def _where(table: Columns, kept: np.ndarray) -> Columns:
    return {name: column[kept] for name, column in table.items()}


def _sensitivity(trials: Columns, rule: str, looks: Mapping[str, Look]) -> Chart:
    """A line for each variant. An optimizer that has no step size has no place on this axis."""
    trials, series = _where(trials, trials["lr"].astype(float) > 0), []
    heights = np.where(trials["diverged"] > 0, np.inf, trials[rule].astype(float))
    rates, stable = trials["lr"].astype(float), trials["diverged"] == 0
    gated = stable & trials["gated"].astype(bool) & (rule == "gradient")
    for optimizer, variant in dict.fromkeys(zip(trials["optimizer"], trials["variant"], strict=True)):
        own, look = (trials["optimizer"] == optimizer) & (trials["variant"] == variant), looks[optimizer]
        series += [
            Series(rates[own & stable], heights[own & stable], replace(look, marker="", width=1.3)),
            Series(rates[own & stable & ~gated], heights[own & stable & ~gated], replace(look, width=0), optimizer),
            Series(rates[own & gated], heights[own & gated], replace(look, width=0, hollow=True)),
            Series(rates[own & ~stable], heights[own & ~stable], replace(DIVERGED, colour=look.colour)),
        ]
    chosen = np.array([rule in rules.split() for rules in trials["chosen_by"]], bool)
    series.append(Series(rates[chosen], heights[chosen], CHOSEN, "chosen"))
    series += [Series([], [], Look(INK, "o", 0, hollow=True), "gated out")] * bool(gated.any())
    series += [Series([], [], DIVERGED, "diverged")] * bool((~stable).any())
    return Chart(f"Tuning by the {rule} rule", Axis("step size", "log2"), Axis(SENSITIVITY[rule], "log"), series)


def _runs(outcomes: Columns, curves: Columns, looks: Mapping[str, Look]) -> Iterator[tuple[str, str, Look, Columns]]:
    """Each optimizer's fresh runs, under each rule that chose anew, with whether each row's run diverged."""
    for optimizer, look in looks.items():
        seen = set()
        for rule in sorted(set(outcomes["rule"]), key=lambda rule: (rule != "loss", rule)):
            runs = _where(outcomes, (outcomes["optimizer"] == optimizer) & (outcomes["rule"] == rule))
            if runs["folder"][0] not in seen:
                seen.add(runs["folder"][0])
                rows = _where(curves, (curves["optimizer"] == optimizer) & (curves["rule"] == rule))
                diverged = np.isin(rows["seed"], runs["seed"][runs["status"] == "diverged"])
                yield optimizer, rule, look, {**rows, "diverged": diverged}


def _curves(runs: list[tuple[str, str, Look, Columns]], metric: str) -> Chart:
    series, keys = [], {}
    for optimizer, rule, look, rows in runs:
        steps, lost = rows["step"], rows["diverged"]
        if rule == "loss":
            series.append(over_seeds(steps[~lost], rows[metric][~lost], replace(look, size=3), optimizer))
        else:
            keys[f"{rule} rule"] = line = Look(INK, width=1, dashes=RULE_DASHES.get(rule, DOTTED))
            median = over_seeds(steps[~lost], rows[metric][~lost], replace(line, colour=look.colour))
            series.append(replace(median, bounds=None))
        if lost.any() and metric != "grad/phi":
            ends = [steps[rows["seed"] == seed].max() for seed in np.unique(rows["seed"][lost])]
            series.append(Series(ends, [np.inf] * len(ends), replace(DIVERGED, colour=look.colour)))
            keys["diverged"] = DIVERGED
    series += [Series([], [], look, label) for label, look in keys.items()]
    return Chart(CURVES[metric], geometry.STEPS, Axis(scale="log"), series)


def _profiles(table: Columns) -> geometry.Profiles:
    found = {}
    for vector, step in dict.fromkeys(zip(table["vector"], table["step"], strict=True)):
        own = _where(table, (table["vector"] == vector) & (table["step"] == step))
        found[vector, step] = Profile(own["rank"], own["value"], own["share"])
    return found
