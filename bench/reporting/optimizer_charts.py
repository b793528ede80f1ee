"""What the charts that compare optimizers hold: curves, step sizes, tuning budgets, swept keys and a profile."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bench import metrics
from bench.metrics import EVALUATIONS
from bench.reporting.drawing import by_step
from bench.reporting.line_chart import Axis, Chart, Line
from bench.reporting.question import headline, optimizer_looks, short_names
from bench.reporting.style import Look
from bench.reporting.wording import score_name
from bench.results.study import Study
from bench.results.study_records import tuned_for

BINS = 7  # of the step sizes of a search over several keys
FAR_MORE = 5  # times another's gradient evaluations, beyond which their axis is logarithmic
TUNED_FOR = {"loss": "final training loss", "gradient": "time-averaged ‖∇F‖₁"}

# A slice of an array costs far less than a DataFrame's, and a study needs thousands.
Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class ConditionCharts:
    """One condition's rows of a study's tables, and the charts of them."""

    stored: Mapping[str, Any]  # its entry in study.json
    title: str
    rule: str  # the headline's
    looks: dict[str, Look]
    outcomes: Columns
    tuning: Columns
    curves: Columns
    results: Columns
    budget: Columns

    @property
    def reported(self) -> str:
        """The column that the table of results shows."""
        return str(self.results["metric"][0])

    @cached_property
    def followed(self) -> list[str]:
        """The loss, and whatever else was measured whenever it was."""
        sound = np.isfinite(self.curves["loss"].astype(float))
        others = [key for key in self.curves if key not in ("condition", "optimizer", "rule", "seed", EVALUATIONS)]
        return ["loss", *(key for key in others if sound.any() and not pd.isna(self.curves[key][sound]).any())]

    def over_training(self, key: str, other_rules: bool = False) -> Chart:
        """The seeds that did not diverge, against gradient evaluations if any step takes several."""
        lines: list[Line] = []
        for optimizer, rule, rows, lost in (own for own in self._fresh_runs if other_rules or own[1] == self.rule):
            steps, median, least, greatest = by_step(rows["step"][~lost], rows[key][~lost])
            spent = dict(zip(*by_step(rows["step"][~lost], rows[EVALUATIONS][~lost])[:2], strict=True))
            line = Line(optimizer, [spent[step] for step in steps], median, least, greatest)
            if steps:
                lines.append(line if rule == self.rule else replace(line, low=(), high=(), role=f"{rule} rule"))
            if lost.any() and rule == self.rule:
                ends = [rows[EVALUATIONS][rows["seed"] == seed].max() for seed in np.unique(rows["seed"][lost])]
                lines.append(Line(optimizer, [float(end) for end in ends], role="diverged"))
        costs = [line.x[-1] for line in lines if not line.role]
        x = Axis("step" if (self.curves[EVALUATIONS] == self.curves["step"]).all() else "gradient evaluations", "count")
        if costs and max(costs) > FAR_MORE * min(costs):
            x, lines = replace(x, scale="log"), [_after_the_start(line) for line in lines]
        return self._chart(x, key, lines, score_name(metrics.metric(key)), share=0.85)

    def sensitivity(self, rule: str) -> Chart:
        """An optimizer that has no step size has no place on this axis."""
        figure, key, _ = tuned_for(self.stored, rule)
        trials = _where(self.tuning, self.tuning["lr"].astype(float) > 0)
        first, last = (trials[name].astype(float) for name in (f"first_{figure}", figure))
        groups = _grouped({**trials, "height": np.where(np.isnan(first), last, first)}, "optimizer")
        higher = self._higher(key) is True
        lines = [line for (name,), own in groups.items() for line in _trial_lines(name, own, rule, higher)]
        label = TUNED_FOR.get(rule) or score_name(metrics.metric(key))
        return replace(self._chart(Axis("step size", "log"), key, lines, label, share=0.75), shape="points")

    def expected_best(self) -> Chart:
        groups = _grouped(_where(self.budget, self.budget["rule"] == self.rule), "optimizer")
        lines = [Line(name, _floats(own["budget"]), _floats(own["expected"])) for (name,), own in groups.items()]
        key = tuned_for(self.stored, self.rule)[1]
        label = f"best {score_name(metrics.metric(key))}"
        return self._chart(Axis("tuning budget in trials", "count"), key, lines, label, share=0.85)

    def untrained(self, key: str) -> float:
        starts = self.curves.get(key, np.full(len(self.curves["step"]), math.nan))[self.curves["step"] == 0]
        return float(pd.Series(starts, dtype=float).median()) if pd.notna(starts).any() else math.nan

    def _chart(self, x: Axis, key: str, lines: Sequence[Line], label: str, share: float) -> Chart:
        y = Axis(label, metrics.metric(key).scale)
        return Chart(self.title, x, y, lines, self.looks, "curve", self._higher(key), share, self.untrained(key))

    def _higher(self, key: str) -> bool | None:
        """Whether more is better, where that is known."""
        known = {"loss": False, "accuracy": True, self.reported.rpartition("/")[2]: bool(self.results["higher"][0])}
        return known.get(key.rpartition("/")[2])

    @cached_property
    def _fresh_runs(self) -> list[tuple[str, str, Columns, np.ndarray]]:
        """Each optimizer's rows under each rule that chose anew, with whether each row's run diverged."""
        outcomes, curves = (_grouped(table, "optimizer", "rule") for table in (self.outcomes, self.curves))
        found: dict[tuple[str, str], tuple[str, str, Columns, np.ndarray]] = {}
        for optimizer, rule in sorted(curves, key=lambda pair: pair[1] != self.rule):
            runs, rows = outcomes[optimizer, rule], curves[optimizer, rule]
            lost = np.isin(rows["seed"], runs["seed"][runs["status"] == "diverged"])
            found.setdefault((optimizer, runs["folder"][0]), (optimizer, rule, rows, lost))
        return [*found.values()]


def condition_charts(study: Study) -> dict[str, ConditionCharts]:
    """For each condition in which an optimizer has finished."""
    tables = study.outcomes, study.tuning, study.curves, headline(study, study.results), study.budget
    split = [(_columns(table), table.groupby("condition", sort=False).indices) for table in tables]
    titles, about = short_names(study), (study.verdict["headline"], optimizer_looks(study))
    return {
        name: ConditionCharts(
            stored, titles[name], *about, *(_where(table, np.asarray(rows.get(name, []), int)) for table, rows in split)
        )
        for stored in study.manifest["conditions"]
        if (name := stored["name"]) in split[0][1]
    }


def performance_profile(study: Study) -> Chart:
    """Dolan and Moré's: the share of the conditions in which an optimizer is within a factor of the cheapest."""
    table, lines = headline(study, study.performance), []
    factors = table["factor"].astype(float)
    last, groups = max([2.0, *factors[np.isfinite(factors)]]), factors.groupby(table["optimizer"], sort=False)
    # Lines that end at the same height lie on each other, so each has a marker at its own place beyond the last rise.
    *apart, end = np.geomspace(last, last**1.35, len(groups) + 2)[1:].tolist()
    for (optimizer, own), mark in zip(groups, apart, strict=True):
        places = [1.0, *np.unique(own[np.isfinite(own)]).tolist(), mark, end]
        shares = np.searchsorted(np.sort(own), places, "right") / table["condition"].nunique()
        lines.append(Line(str(optimizer), places, shares.tolist()))
    x, y = Axis("gradient evaluations ÷ the fewest", "log"), Axis("share of conditions", "percent")
    return Chart("Performance profile", x, y, lines, optimizer_looks(study), "stairs")


def sweeps(conditions: Mapping[str, ConditionCharts]) -> Iterator[tuple[str, Chart]]:
    """For each swept key, a chart of each set of conditions that differ in that key alone."""
    groups: dict[tuple[str, str], list[ConditionCharts]] = defaultdict(list)
    for condition in conditions.values():
        stored = condition.stored
        for key in stored.get("swept", ()):
            others = [f"{other}={value}" for other, value in stored["swept"].items() if other != key]
            title = " ".join([stored["line"], *others]) + condition.title.removeprefix(stored["unit"])
            groups[key, title].append(condition)
    for (key, title), own in groups.items():
        if len(own) > 1 and len({condition.reported for condition in own}) == 1:
            yield key, replace(_sweep(key, own), title=title)


def _sweep(key: str, conditions: Sequence[ConditionCharts]) -> Chart:
    values = [condition.stored["swept"][key] for condition in conditions]
    numeric = all(isinstance(value, (int, float)) and not isinstance(value, bool) for value in values)
    places = [float(value) for value in (values if numeric else range(len(values)))]
    is_log = numeric and 0 < 4 * min(places) <= max(places)
    names = {place: f"{value:g}" if numeric else str(value) for place, value in zip(places, values, strict=True)}
    x = Axis(key, "log" if is_log else "linear", names if len(names) <= 8 or not numeric else {})
    points: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    lost = defaultdict(list)
    for place, condition in sorted(zip(places, conditions, strict=True), key=lambda pair: pair[0]):
        rows = condition.results
        for name, status, mean, sd in zip(*(rows[n] for n in ("optimizer", "status", "mean", "sd")), strict=True):
            if status == "finished":
                points[name].append((place, float(mean), float(mean - sd), float(mean + sd)))
            elif status == "diverged":
                lost[name].append(place)
    lines = [Line(name, *zip(*own, strict=True)) for name, own in points.items()]  # type: ignore[arg-type]
    lines += [Line(name, own, role="diverged") for name, own in lost.items()]
    first = conditions[0]
    higher, metric = bool(first.results["higher"][0]), metrics.metric(first.reported)
    untrained = (min if higher else max)(condition.untrained(metric.key) for condition in conditions)
    return Chart("", x, Axis(score_name(metric), metric.scale), lines, first.looks, "points", higher, 1.0, untrained)


def _trial_lines(optimizer: str, trials: Columns, rule: str, higher: bool) -> Iterator[Line]:
    """Where other keys vary too, the line joins the best trial at each step size, or in each range of step sizes."""
    rates, heights = trials["lr"].astype(float), trials["height"]
    stable = (trials["diverged"] == 0) & np.isfinite(heights)
    gated = stable & trials["gated"].astype(bool) & (rule == "gradient")
    groups = rates
    if len(set(trials["variant"])) > 1 and pd.notna(trials["number"]).any():
        groups = np.digitize(rates, np.geomspace(rates.min(), rates.max(), BINS + 1)[1:-1])
    order = np.flatnonzero(stable & ~gated)
    order = order[np.argsort(-heights[order] if higher else heights[order], kind="stable")]
    joined = order[np.unique(groups[order], return_index=True)[1]]
    chosen = np.flatnonzero([rule in rules.split() for rules in trials["chosen_by"]])
    parts = {"": joined, "other trials": np.setdiff1d(order, joined), "gated out": np.flatnonzero(gated)}
    for role, kept in (parts | {"chosen": chosen, "diverged": np.flatnonzero(~stable)}).items():
        if len(kept):
            yield Line(optimizer, _floats(rates[kept]), () if role == "diverged" else _floats(heights[kept]), role=role)


def _after_the_start(line: Line) -> Line:
    skip = int(line.x[0] == 0)
    return replace(line, x=line.x[skip:], y=line.y[skip:], low=line.low[skip:], high=line.high[skip:])


def _floats(values: np.ndarray) -> list[float]:
    return values.astype(float).tolist()


def _columns(table: pd.DataFrame) -> Columns:
    return {str(name): column.to_numpy() for name, column in table.items()}


def _grouped(table: Columns, *keys: str) -> dict[tuple[str, ...], Columns]:
    places = defaultdict(list)
    for place, group in enumerate(zip(*(table[key] for key in keys), strict=True)):
        places[group].append(place)
    return {group: _where(table, np.array(own)) for group, own in places.items()}


def _where(table: Columns, kept: np.ndarray) -> Columns:
    return {name: column[kept] for name, column in table.items()}
