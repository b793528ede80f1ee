"""Lay a chart out as strokes, marks and labels, in pixels from its top left corner.

A study has hundreds of panels, and a matplotlib Axes for each would take most of a minute.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from bench.reporting.chart import DOTTED, Chart, Look, Series
from bench.reporting.scale import Scale
from bench.reporting.style import GRID, INK, MUTED

TEXT, TITLE = 10.5, 12.0
TOP, RIGHT, BOTTOM, LEFT = 26, 14, 38, 56
MOST_MARKS = 24  # on a line


@dataclass(frozen=True)
class Stroke:
    paths: Sequence[np.ndarray]  # each (points, 2)
    look: Look
    filled: bool = False
    opacity: float = 1.0


@dataclass(frozen=True)
class Marks:
    points: np.ndarray
    look: Look
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Label:
    """`y` is the baseline. `anchor` is the share of the text that comes before the point."""

    x: float
    y: float
    text: str
    anchor: float = 0.0
    colour: str = MUTED
    size: float = TEXT
    bold: bool = False
    upright: bool = False


@dataclass
class Scene:
    width: float
    height: float
    strokes: list[Stroke] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


def lay_out(chart: Chart) -> Scene:
    scene = Scene(*chart.size)
    names = [shortened(name, scene.width * 0.36) for name in chart.y.names]
    left = max(map(text_width, names)) + 10 if names else LEFT
    bounds = [bound for series in chart.series for bound in series.bounds or ()]
    x = Scale(chart.x, [s.x for s in chart.series], bounds if names else [], left, scene.width - RIGHT)
    y = Scale(replace(chart.y, names=names), [s.y for s in chart.series], bounds, scene.height - BOTTOM, TOP)
    _frame(scene, x, y)
    scene.labels.append(Label(2, 14, shortened(chart.title, scene.width - 4, TITLE, True), 0, INK, TITLE, bold=True))
    if chart.diagonal:
        ends = 10 ** np.array([max(x.least, y.least), min(x.most, y.most)])
        scene.strokes.append(Stroke([np.column_stack([x(ends), y(ends)])], Look(MUTED, width=1, dashes=DOTTED)))
    for series in chart.series:
        _draw(scene, series, x, y)
    return scene


def swatch(look: Look) -> Scene:
    """A legend's sample of a line and its marker."""
    strokes = [Stroke([np.array([[1.0, 6], [21, 6]])], look)] if look.width else []
    return Scene(22, 12, strokes, [Marks(np.array([[11.0, 6]]), look)] if look.marker else [])


@cache
def font(size: float, bold: bool) -> FontProperties:
    return FontProperties(family=["DejaVu Sans"], weight="bold" if bold else "normal", size=size)


@cache
def text_width(text: str, size: float = TEXT, bold: bool = False) -> float:
    """In the font of the PDF files. Those of the page are no wider."""
    return text_to_path.get_text_width_height_descent(text, font(size, bold), ismath=False)[0]


@cache
def shortened(text: str, room: float, size: float = TEXT, bold: bool = False) -> str:
    """On one line, with its middle cut out if need be: names tend to differ at their ends."""
    short = text = " ".join(text.split())
    keep = min(len(text) // 2, int(room / size))
    while keep > 1 and text_width(short, size, bold) > room:
        keep -= 1
        short = f"{text[:keep]}…{text[-keep:]}"
    return short


@cache
def outline(marker: str) -> Path:
    """One unit across."""
    style = MarkerStyle(marker)
    return style.get_path().transformed(style.get_transform())


def _frame(scene: Scene, x: Scale, y: Scale) -> None:
    def upright(place: float) -> np.ndarray:
        return np.array([[place, y.start], [place, y.stop]])

    def level(place: float) -> np.ndarray:
        return np.array([[x.start, place], [x.stop, place]])

    across, up = x.ticks(), y.ticks()
    rules = [upright(x.start), level(y.start)]
    rules += [line(float(s(s.axis.reference))) for s, line in ((x, upright), (y, level)) if s.axis.reference]
    scene.strokes += [
        Stroke([*(upright(place) for place, _ in across), *(level(place) for place, _ in up)], Look(GRID, width=0.8)),
        Stroke(rules, Look(MUTED, width=0.7)),
    ]
    scene.labels += [Label(place, y.start + 14, text, 0.5) for place, text in across]
    scene.labels += [Label(x.start - 5, place + 3.5, text, 1, INK if y.axis.names else MUTED) for place, text in up]
    if x.axis.label:
        label = shortened(x.axis.label, x.stop - x.start + 2 * RIGHT)
        scene.labels.append(Label((x.start + x.stop) / 2, scene.height - 7, label, 0.5, INK))
    if y.axis.label:
        label = shortened(y.axis.label, y.start)
        scene.labels.append(Label(11, (y.start + y.stop) / 2, label, 0.5, INK, upright=True))


def _draw(scene: Scene, series: Series, x: Scale, y: Scale) -> None:
    look, points = series.look, np.column_stack([x(series.x), y(series.y)])
    known = ~np.isnan(points).any(axis=1)
    if not len(points := points[known]):
        return
    if series.bounds:
        along = 0 if y.axis.names else 1
        low, high = points.copy(), points.copy()
        low[:, along], high[:, along] = ((x, y)[along](bound)[known] for bound in series.bounds)
        if look.width:
            scene.strokes.append(Stroke([np.concatenate([low, high[::-1]])], look, filled=True, opacity=0.16))
        else:
            bars = [bar for bar in np.stack([low, high], axis=1) if not np.isnan(bar).any()]
            scene.strokes.append(Stroke(bars, Look(look.colour, width=1.2), opacity=0.55))
    if look.width and len(points) > 1:
        scene.strokes.append(Stroke([points], look))
        points = points[:: 1 + len(points) // MOST_MARKS]
    if look.marker or len(points) == 1:
        notes = [note for note, shown in zip(series.notes, known, strict=False) if shown]
        scene.marks.append(Marks(points, replace(look, marker=look.marker or "o"), notes))
