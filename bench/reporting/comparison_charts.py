"""A study's comparisons at a glance: measured against predicted, and the ranking."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench import metrics
from bench.reporting.document import Captioned
from bench.reporting.drawing import (
    COLUMN,
    HOLLOW,
    LARGE,
    POINTS,
    Panels,
    bar,
    equality,
    fit,
    mark_bound,
    name_rows,
    plot,
)
from bench.reporting.point_labels import label_points
from bench.reporting.question import bears_on_the_paper, optimizer_looks
from bench.reporting.style import Look, nth_look
from bench.reporting.table import Row
from bench.reporting.wording import OUTCOMES, interval, measured_outcomes, number
from bench.results.study import Study

TITLES = {"ratio": "Time-averaged ‖∇F‖₁", "speedup": "Steps to reach the same loss"}
DEFEATS = (
    "A defeat on every seed lies at 0 or ∞, an arrow marks a speed-up that is only a bound, and a bar that reaches the "
    "frame goes on beyond it."
)


def against_prediction(stem: str, table: pd.DataFrame, rule: str) -> Iterator[Captioned]:
    """One for each pair of optimizers in `table` that the paper covers."""
    covered = table[(table["rule"] == rule) & table["predicted"].notna()]
    for index, ((baseline, challenger), rows) in enumerate(covered.groupby(["baseline", "challenger"], sort=False), 1):
        unknown = ((table["rule"] == rule) & (table["challenger"] == challenger)).sum() - len(rows)
        caption = (
            f"Measured against predicted ratio, {baseline}'s figure over {challenger}'s, tuned by the {rule} rule. "
            f"Above 1, {challenger} is ahead. Each point is a condition, with its 95% interval over fresh seeds. "
            "The prediction is a ratio of bounds on ‖∇F‖₁, so only that outcome has a dotted line where the two are "
            f"equal. {DEFEATS}"
        )
        caption += " Hollow points are left out of the verdict." * _partly_judged(rows)
        caption += f" Conditions with no prediction, shown in the tables alone: {unknown}." * bool(unknown)
        yield f"{stem}-{rule}" + f"-{index}" * (index > 1), caption, _scatter(rows, metrics.metric("predict/ratio"))


def against_noise(control: pd.DataFrame) -> Iterator[Captioned]:
    """What H3 judges."""
    rows = control[(control["rule"] == "loss") & (control["basis"] == "plain") & control["noise_phi"].notna()]
    if len(rows):
        baseline, challenger = rows[["baseline", "challenger"]].iloc[0]
        caption = (
            f"H3: {baseline}'s figure over {challenger}'s against the density of the noise at the start, in the plain "
            f"basis, tuned by the loss rule. H3 expects the points to fall from left to right. {DEFEATS}"
        )
        yield "noise-density", caption, _scatter(rows, metrics.metric("noise/phi"))


def ranking(study: Study, rule: str) -> Iterator[Captioned]:
    if draw := ranking_figure(study, rule):
        yield f"ranking-{rule}", ranking_caption(study, rule), draw()


def ranking_caption(study: Study, rule: str) -> str:
    first = study.ranking[study.ranking["rule"] == rule].iloc[0]
    held_out = first["by"] == "held_out"
    return (
        f"The optimizers in order of rank, tuned by the {rule} rule. The 95% intervals reflect the spread between "
        f"{'workloads and between ' * int(first['workloads'] > 1)}seeds. "
        f"{'A mean rank of 1 is the best everywhere. ' * held_out}A speed-up above 1 is ahead of "
        f"{study.manifest['baseline']} in training loss. It leaves out conditions that either side lost on every "
        f"seed{', which the rank counts first' * (not held_out)}."
    )


def ranking_figure(study: Study, rule: str) -> Callable[[], Figure] | None:
    """What draws it, if there are optimizers to compare."""
    table, baseline = study.ranking[study.ranking["rule"] == rule], study.manifest["baseline"]
    if len(table) < 2:
        return None
    held_out = table["by"].iloc[0] == "held_out"
    shown = {"mean_rank": ("Held-out results", "mean rank")} if held_out else {}
    if (table["gradients_per_step"] > 1).any():
        shown["speedup_gradients"] = "Gradients to reach the same loss", f"speed-up over {baseline}"
    else:
        shown["speedup"] = TITLES["speedup"], f"speed-up over {baseline}"
    if not held_out and "ratio" in measured_outcomes(study.conditions) and bears_on_the_paper(study):
        shown["ratio"] = TITLES["ratio"], f"{OUTCOMES['ratio']} over {baseline}"
    shown = {key: words for key, words in shown.items() if table[key].notna().any()}
    return partial(_places, table.to_dict("records"), shown, optimizer_looks(study)) if shown else None


def _places(rows: Sequence[Row], shown: Mapping[str, tuple[str, str]], looks: Mapping[str, Look]) -> Figure:
    """A panel for each of the columns `shown`, with its title and its axis's label."""
    panels = Panels((COLUMN[0], 0.95 + 0.17 * len(rows)))
    for key, (title, label) in shown.items():
        axes = panels.add(title)
        for place, row in enumerate(rows):
            value, low, high = (row[key + end] for end in ("", "_low", "_high"))
            look = looks[row["optimizer"]] | POINTS | {"markersize": 5}
            bar(axes, [low, high], [place, place], look)
            plot(axes, value, place, look, note=f"{row['optimizer']}: {interval(value, low, high)}")
        if key == "mean_rank":
            fit(axes, "x", "count", label, beside=([1, len(rows)], ()))
        else:
            fit(axes, "x", "log", label, reference=1)
        name_rows(axes, [row["optimizer"] for row in rows])
    return panels.arranged()


def _partly_judged(rows: pd.DataFrame) -> bool:
    return rows["judged"].nunique() > 1


def _scatter(rows: pd.DataFrame, predictor: metrics.Metric) -> Figure:
    """Both outcomes of one pair of optimizers against a predictor."""
    panels, sides = Panels(LARGE), "{baseline} ÷ {challenger}".format(**rows.iloc[0])
    named: list[tuple[Axes, list[tuple[str, Line2D]]]] = []
    is_prediction, partly_judged = predictor.column == "predicted", _partly_judged(rows)
    for outcome in measured_outcomes(rows):
        axes = panels.add(TITLES[outcome])
        named.append((axes, []))
        for index, (basis, own) in enumerate(rows.groupby("basis", sort=False)):
            look = nth_look(index) | POINTS | {"markersize": 4.2}
            plot(axes, [], [], look, str(basis))
            for row in own.to_dict("records"):
                x, y, low, high = (row[key] for key in (predictor.column, outcome, f"{outcome}_low", f"{outcome}_high"))
                bound = row.get(f"{outcome}_bound")
                note = f"{row['condition']}: {predictor.short} {number(x)}, measured {interval(y, low, high, bound)}"
                mark_bound(axes, x, y, bound, look)
                bar(axes, [x, x], [low, high], look)
                plot(axes, x, y, look | (HOLLOW if partly_judged and not row["judged"] else {}), note=note)
                if pd.notna(x) and pd.notna(y):
                    named[-1][1].append((row["unit"], axes.lines[-1]))
        fit(axes, "x", "log", predictor.label, reference=1 if is_prediction else None)
        fit(axes, "y", "log", f"{OUTCOMES[outcome]}, {sides}", reference=1)
        if is_prediction and outcome == "ratio":
            equality(axes, "measured = predicted (left)")
    figure = panels.arranged()
    for axes, points in named:
        label_points(axes, points)
    return figure
