"""A chart with a line for each optimizer. Every figure and panel that compares optimizers along an axis is one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedFormatter, FixedLocator

from bench.metrics import Scale
from bench.reporting.drawing import COLUMN, DIVERGED, HOLLOW, POINTS, Panels, band, fit, legend_alone, plot
from bench.reporting.style import INK, Look, literal

MARKS = 5  # on a line whose points are not all marked
# Lines that are not an optimizer's main one, by their words in a legend.
ROLES: dict[str, Look] = {
    "chosen": {"marker": "o", "markersize": 8, "zorder": 3, **POINTS, **HOLLOW, "fillstyle": "full"},
    "other trials": {"markersize": 2.4, "alpha": 0.4, "zorder": 1.5, **POINTS},
    "gated out": {"alpha": 0.3, **POINTS},
    "diverged": {key: value for key, value in DIVERGED.items() if key != "color"} | {"fillstyle": "full"},
    "loss rule": {"linewidth": 0.7, "linestyle": "-.", "marker": ""},
    "gradient rule": {"linewidth": 0.7, "linestyle": "--", "marker": ""},
}


@dataclass(frozen=True)
class Axis:
    label: str
    scale: Scale | Literal["log2"]
    ticks: Mapping[float, str] = field(default_factory=dict)  # in place of round numbers


@dataclass(frozen=True)
class Line:
    """With `low` and `high`, it lies in a band. The points of a "diverged" line lie on the frame, and need no `y`."""

    optimizer: str
    x: Sequence[float]
    y: Sequence[float] = ()
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    role: str = ""


@dataclass(frozen=True)
class Chart:
    """Its repr says all that is drawn."""

    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    looks: Mapping[str, Look]  # by optimizer, in the legend's order
    shape: Literal["curve", "points", "stairs"] = "curve"
    higher: bool | None = None  # whether a larger y is better. If that is known, the worst values may leave the frame
    share: float = 1.0  # of the points, the best of which are then in view
    untrained: float = math.nan  # the y before training. Nothing worse needs to be in view


def chart_figure(chart: Chart) -> Figure:
    """At the width of a paper's column, with its legend below it."""
    panels = Panels(COLUMN)
    draw(chart, axes := panels.add(chart.title, own_legend=True))
    axes.title.set_fontweight("normal")  # embedding a second font would take a third more time
    return panels.arranged()


def legend_figure(looks: Mapping[str, Look]) -> Figure:
    """For several charts side by side."""
    return legend_alone(looks, 2 * COLUMN[0])


def draw(chart: Chart, axes: Axes) -> None:
    main = {line.optimizer for line in chart.lines if not line.role}
    places = {name: place for place, name in enumerate(chart.looks)}
    for line in sorted(chart.lines, key=lambda line: places[line.optimizer]):
        look = _look(chart, line, places[line.optimizer])
        band(axes, line.x, line.low, line.high, look, 0.16 if len(main) <= 4 else 0.08)
        if line.role != "diverged":
            plot(axes, line.x, line.y, look, "" if line.role else line.optimizer, line.optimizer)
        elif line.optimizer not in main:
            plot(axes, [], [], chart.looks[line.optimizer], line.optimizer)
    for role in (role for role in ROLES if any(line.role == role for line in chart.lines)):
        plot(axes, [], [], {"color": INK, "marker": "o"} | ROLES[role], role)
    fit(axes, "x", chart.x.scale, chart.x.label, beside=([x for line in chart.lines for x in line.x], ()))
    fit(axes, "y", chart.y.scale, chart.y.label, within=_view(chart))
    if chart.x.ticks:
        axes.xaxis.set_major_locator(FixedLocator(list(chart.x.ticks)))
        letters = max(5, 36 // len(chart.x.ticks))
        axes.xaxis.set_major_formatter(FixedFormatter([literal(name, letters) for name in chart.x.ticks.values()]))
    _mark_on_the_frame(chart, axes)


def _look(chart: Chart, line: Line, place: int) -> Look:
    """The better optimizers lie on top, and each has its markers at other places than its neighbours."""
    look = chart.looks[line.optimizer] | {"linewidth": 1.0, "markersize": 3.4, "zorder": 2.9 - place / 1000}
    if chart.shape == "curve" and (every := len(line.x) // MARKS) > 1:
        look["markevery"] = (1 + place % every, every)
    if chart.shape == "stairs":
        look |= {"drawstyle": "steps-post", "markevery": list(range(1, len(line.x) - 1))}
    return look | ({"markevery": None} | ROLES[line.role] if line.role else {})


def _view(chart: Chart) -> tuple[float, float]:
    """One optimizer that blows up must not flatten the others. Each one that learned keeps its result in view."""
    sign = -1 if chart.higher else 1
    costs = [own[np.isfinite(own)] for line in chart.lines if not line.role for own in [sign * np.array(line.y, float)]]
    if chart.higher is None or not (costs := [own for own in costs if len(own)]):
        return -math.inf, math.inf
    results = np.array([own[-1] if chart.shape == "curve" else own.min() for own in costs])
    ceiling = sign * chart.untrained if results.min() < sign * chart.untrained else math.inf
    every = np.concatenate(costs)
    most = np.quantile(every[every <= ceiling], chart.share, method="higher")
    worst = float(max(most, results[results <= ceiling].max()))
    return (-worst, math.inf) if chart.higher else (-math.inf, worst)


def _mark_on_the_frame(chart: Chart, axes: Axes) -> None:
    """A cross where a run diverged, and an optimizer's marker where its result lies beyond the frame."""
    bottom, top = axes.get_ylim()
    for line in chart.lines:
        look = chart.looks[line.optimizer] | POINTS | {"clip_on": False, "zorder": 3}
        if line.role == "diverged":
            heights = [bottom if chart.higher else top] * len(line.x)
            plot(axes, line.x, heights, look | ROLES["diverged"], note=f"{line.optimizer} diverged")
        elif not line.role and (y := np.array(line.y, float)).size:
            beyond = np.flatnonzero((y < bottom) | (y > top))
            if len(beyond) == len(y) or (chart.shape == "curve" and len(y) - 1 in beyond):
                plot(axes, line.x[-1], y[-1].clip(bottom, top), look, note=f"{line.optimizer}: {y[-1]:.3g}")
