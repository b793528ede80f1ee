"""What the reports' matplotlib figures share: a grid of panels, bands over seeds, and axes with room for 0 and ∞."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.path import Path
from matplotlib.ticker import FixedFormatter, FixedLocator, LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from bench.metrics import Scale
from bench.reporting.style import INK, MUTED, NOTE, Look, literal

PANEL, COLUMN, LARGE = (3.2, 2.25), (3.25, 2.35), (4.6, 3.4)  # in inches, as are all lengths here
LEFT, RIGHT, BOTTOM, TOP = 0.62, 0.12, 0.45, 0.3
LETTER, LINE = 0.066, 0.17  # about the room that text takes
CROWDED, SMALLER = 8, 7 / 8  # a narrow legend with more entries has its type scaled by this
MOST_MARKS = 24  # on a line
MARGIN, EDGE = 0.04, 0.12  # shares of an axis: around the data, and between the data and a tick for 0 or ∞
REACH = 0.5  # how far an interval may stretch an axis, as a share of the points' range
FAR = 1000  # how many times its range beyond an axis a line that leaves the frame is followed
DECADES = 150  # on either side of 1
LEADING_DIGITS = {3: (1,), 2: (1, 3), 1.3: (1, 2, 5), 0: (1, 2, 3, 5)}  # of the ticks, by the decades in view
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

HEADING: dict[str, Any] = {"weight": "bold", "size": 11}
POINTS: Look = {"linestyle": ""}
HOLLOW: Look = {"markerfacecolor": "none"}
DIVERGED: Look = {"color": INK, "marker": "x", "markersize": 4.5, **POINTS}
ARROW = np.array([(0, 0.25), (0, 1), (-0.2, 0.7), (0, 1), (0.2, 0.7), (0, 1)])  # from just above a point
ARROWS: dict[str, Look] = {
    side: {"marker": Path(ARROW * sign), "markersize": 20, **POINTS, **HOLLOW}
    for side, sign in (("lower", 1), ("upper", -1))
}


class Panels:
    """A figure of equal panels. Add them one by one, draw on each, and then call `arranged`.

    A study has hundreds of panels. So they are placed by arithmetic, since a layout engine draws a figure once more to
    measure it, and `clear` keeps them for the next page, since making an Axes costs more than drawing it.
    """

    def __init__(self, size: tuple[float, float] = PANEL) -> None:
        self.figure, self.size = Figure(), size
        self.own_legend: dict[Axes, bool] = {}

    def add(self, title: str, own_legend: bool = False) -> Axes:
        """The panels that have no legend of their own share one."""
        spare = self.figure.axes[len(self.own_legend) :]
        axes = spare[0] if spare else self.figure.add_axes((0, 0, 1, 1))
        axes.set_title(literal(title, int(self.size[0] / LETTER / 1.15)), loc="center")  # `_place` moves it
        self.own_legend[axes] = own_legend
        return axes

    def arranged(self, title: str = "", subtitle: str = "", columns: int = 0) -> Figure:
        figure, (width, height), used = self.figure, self.size, list(self.own_legend)
        columns = columns or (4 if len(used) in (7, 8) else math.ceil(len(used) / math.ceil(len(used) / 3)))
        rows = [used[start : start + columns] for start in range(0, len(used), columns)]
        headings = [(text, look) for text, look in ((title, HEADING), (subtitle, {})) if text]
        shared = _Legend([axes for axes in used if not self.own_legend[axes]], columns * width)
        own = {axes: _Legend([axes] * self.own_legend[axes], width) for axes in used}
        heights = [height + max(own[axes].height for axes in row) for row in rows]
        top = sum(heights) + shared.height + 1.3 * LINE * len(headings)
        figure.set_size_inches(columns * width, top + 0.1)
        for text, look in headings:
            words = literal(text, int(columns * width / LETTER / (1.5 if look else 1)))
            figure.text(0.1, top, words, va="top", transform=figure.dpi_scale_trans, **look)
            top -= 1.3 * LINE
        shared.place(figure, 0, top)
        top -= shared.height
        for row, row_height in zip(rows, heights, strict=True):
            for column, axes in enumerate(row):
                _place(axes, column * width, top - height, width, height)
                own[axes].place(figure, column * width, top - height)
            top -= row_height
        for axes in figure.axes:
            axes.set_visible(axes in own)
        return figure

    def clear(self) -> None:
        drawn: list[Artist] = [*self.figure.legends, *self.figure.texts]
        drawn += [artist for axes in self.own_legend for artist in (*axes.lines, *axes.patches, *axes.texts)]
        for artist in drawn:
            artist.remove()
        self.own_legend = {}


class _Legend:
    """The labelled lines of some panels, in as many columns as fit in `width`."""

    def __init__(self, panels: Iterable[Axes], width: float) -> None:
        self.letters = int(width / LETTER) - 8
        self.lines = {label: line for axes in panels for line in axes.lines if (label := str(line.get_label()))}
        self.scale = SMALLER if len(self.lines) > CROWDED and width < LARGE[0] else 1
        widths = [self.scale * (0.45 + LETTER * min(len(label), self.letters)) for label in self.lines]
        fitting = (n for n in range(len(widths), 1, -1) if sum(map(max, np.array_split(widths, n))) < width - 0.1)
        self.columns = next(fitting, 1)
        self.height = self.scale * LINE * math.ceil(len(widths) / self.columns) + 0.05 * bool(widths)

    def place(
        self, figure: Figure, left: float, top: float, anchor: Literal["upper left", "upper center"] = "upper left"
    ) -> None:
        if self.lines:
            labels = [literal(label, self.letters) for label in self.lines]
            corner: dict[str, Any] = {"bbox_to_anchor": (left + 0.1, top), "bbox_transform": figure.dpi_scale_trans}
            figure.legend(
                list(self.lines.values()), labels, loc=anchor, ncols=self.columns, fontsize=8 * self.scale, **corner
            )


def legend_alone(looks: Mapping[str, Look], width: float) -> Figure:
    axes = Figure().add_axes((0, 0, 1, 1))
    for label, look in looks.items():
        plot(axes, [], [], look, label)
    legend = _Legend([axes], width)
    figure = Figure((width, legend.height + 0.05))
    legend.place(figure, width / 2, legend.height, "upper center")
    return figure


def plot(axes: Axes, x: ArrayLike, y: ArrayLike, look: Look, label: str = "", note: str = "") -> None:
    """A line or points. One with no points only enters the legend. The page shows a `note` under the pointer."""
    across, up = np.atleast_1d(np.asarray(x, float)), np.atleast_1d(np.asarray(y, float))
    known = ~(np.isnan(across) | np.isnan(up))
    if label or known.any():
        line = Line2D(across[known], up[known], label=label, **look)
        if line.get_linestyle() != "None" and known.sum() > MOST_MARKS and not line.get_markevery():
            line.set_markevery(1 + int(known.sum()) // MOST_MARKS)
        if note:
            line.set_gid(NOTE + "".join(filter(str.isprintable, note)))
        axes.add_artist(line)


def bar(axes: Axes, x: Sequence[float], y: Sequence[float], look: Look) -> None:
    """An interval, from its two ends."""
    if not np.isnan([x, y]).any():
        ends = np.column_stack([x, y])
        axes.add_artist(Polygon(ends, closed=False, fill=False, color=look["color"], alpha=0.55, linewidth=0.9))


def mark_bound(axes: Axes, x: float, y: float, side: object, look: Look) -> None:
    """If a point is only a "lower" or an "upper" bound, an arrow from it towards the true value."""
    if (arrow := ARROWS.get(str(side))) and 0 < y < math.inf:
        plot(axes, x, y, arrow | {"color": look["color"], "clip_on": False})
        plot(
            axes,
            [],
            [],
            arrow | {"color": INK, "markersize": 12},
            f"only {'a lower' if side == 'lower' else 'an upper'} bound",
        )


def equality(axes: Axes, label: str) -> None:
    """The line y = x, on axes that have been fitted."""
    ends = [max(axes.get_xlim()[0], axes.get_ylim()[0]), min(axes.get_xlim()[1], axes.get_ylim()[1])]
    plot(axes, ends, ends, {"color": MUTED, "linewidth": 0.8, "linestyle": ":"}, label)


def band(axes: Axes, x: Sequence[float], low: Sequence[float], high: Sequence[float], look: Look, alpha: float) -> None:
    if (np.asarray(low) < np.asarray(high)).any():
        outline = np.column_stack([[*x, *x[::-1]], [*low, *high[::-1]]])
        axes.add_artist(Polygon(outline[~np.isnan(outline).any(1)], color=look["color"], alpha=alpha, linewidth=0))


def by_step(steps: ArrayLike, values: ArrayLike) -> tuple[list[float], ...]:
    """The steps that have a value, and at each the median, the least and the greatest."""
    x, y = np.asarray(steps, float), np.asarray(values, float)
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    y = y[np.lexsort((y, x))]
    places, counts = np.unique(x, return_counts=True)
    first = counts.cumsum() - counts
    medians = y[first + (counts - 1) // 2] / 2 + y[first + counts // 2] / 2
    return tuple(each.tolist() for each in (places, medians, y[first], y[first + counts - 1]))


def over_seeds(axes: Axes, steps: ArrayLike, values: ArrayLike, look: Look, label: str = "") -> None:
    """The median at each step, in a band from the least to the greatest."""
    places, medians, least, greatest = by_step(steps, values)
    plot(axes, places, medians, look, label if places else "")
    band(axes, places, least, greatest, look, 0.16)


def fit(
    axes: Axes,
    which: Literal["x", "y"],
    scale: Scale | Literal["log2"],
    label: str = "",
    reference: float | None = None,
    beside: tuple[ArrayLike, ArrayLike] = ((), ()),
    within: tuple[float, float] = (-math.inf, math.inf),
) -> None:
    """Set an axis to what has been drawn. A `reference` is always in view, and has a line.

    `beside` holds the points and the intervals' ends of all the panels that are to have the same scale. What is
    not `within` these limits leaves the frame.

    matplotlib would drop ∞, and 0 on a log scale, which are how a defeat shows. They are moved to a tick at the edge.
    """
    index, shapes = "xy".index(which), [patch for patch in axes.patches if isinstance(patch, Polygon)]
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    values = np.concatenate([[] if reference is None else [reference], *(line.get_data()[index] for line in lines)])
    bounds = np.concatenate([[], *(shape.get_xy()[:, index] for shape in shapes)])
    values, bounds = np.append(values, beside[0]), np.append(bounds, beside[1])
    values, bounds = values[~((values < within[0]) | (values > within[1]))], bounds.clip(*within)
    log = scale.startswith("log") and not (values < 0).any() and not (bounds < 0).any()
    values, bounds = _spaced(values, log), _spaced(bounds, log)
    least, most = _range(values[np.isfinite(values)], bounds[np.isfinite(bounds)], log)
    under, over, span = bool((values == -np.inf).any()), bool((values == np.inf).any()), most - least
    ends = np.array([least - span * EDGE * under, most + span * EDGE * over])
    view = ends + np.array([-span, span]) * MARGIN
    ticks = _ticks(least - span * MARGIN, most + span * MARGIN, scale, log)
    far = view + np.array([-span, span]) * FAR
    ends, view, far = (10**ends, 10**view, 10 ** far.clip(-300, 300)) if log else (ends, view, far)
    ticks |= {ends[0]: "0" if log else "−∞"} if under else {}
    ticks |= {ends[1]: "∞"} if over else {}
    limits = np.where([under, over], ends, np.where(np.isfinite(within), far, view))
    for line in lines:
        (line.set_xdata, line.set_ydata)[index](np.clip(line.get_data()[index], *limits))
    for shape in shapes:
        shape.get_xy()[:, index] = shape.get_xy()[:, index].clip(*limits)
    _set_axis(axes, which, "log" if log else "linear", view, ticks, label)
    if reference:
        along, across = ([reference] * 2, [0, 1]), ([0, 1], [reference] * 2)
        transform = axes.get_yaxis_transform() if index else axes.get_xaxis_transform()
        axes.add_artist(Line2D(*(across if index else along), transform=transform, color=MUTED, lw=0.6, zorder=0.9))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Make the heights 0, 1, … rows from the top."""
    ticks = {float(row): literal(name, 20) for row, name in enumerate(names)}
    _set_axis(axes, "y", "linear", np.array([len(names) - 0.4, -0.6]), ticks, "")


def name_columns(axes: Axes, names: Sequence[str], label: str) -> None:
    """Name the places 0, 1, … from the left."""
    ticks = {float(column): literal(name, max(5, 28 // len(names))) for column, name in enumerate(names)}
    _set_axis(axes, "x", "linear", np.array([-0.4, len(names) - 0.6]), ticks, label)


def _set_axis(axes: Axes, which: str, scale: str, view: np.ndarray, ticks: dict[float, str], label: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    (axes.set_xlim if which == "x" else axes.set_ylim)(1, 2)  # valid on either scale
    if axis.get_scale() != scale:
        (axes.set_xscale if which == "x" else axes.set_yscale)(scale)
    (axes.set_xlim if which == "x" else axes.set_ylim)(*view)
    axis.set_major_locator(FixedLocator(list(ticks)))
    axis.set_major_formatter(FixedFormatter(list(ticks.values())))
    axis.set_minor_locator(NullLocator())
    axis.set_label_text(literal(label, 44))


def _place(axes: Axes, left: float, bottom: float, width: float, height: float) -> None:
    """With room for its ticks and labels inside these bounds."""
    names = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    margin = max(LEFT, 0.15 + LETTER * max(map(len, names), default=0) + LINE * bool(axes.get_ylabel()))
    inner = np.array([width - margin - RIGHT, height - BOTTOM - TOP])
    size = np.array(axes.figure.bbox.size) / axes.figure.dpi
    axes.set_position((*np.array([left + margin, bottom + BOTTOM]) / size, *inner / size))
    axes.title.set(x=(0.1 - margin) / inner[0], horizontalalignment="left")
    axes.xaxis.set_label_coords(0.5, -0.25 / inner[1])
    axes.yaxis.set_label_coords((0.21 - margin) / inner[0], 0.5)


def _spaced(values: np.ndarray, log: bool) -> np.ndarray:
    """As the axis spaces them. A value that would overflow in matplotlib's own arithmetic counts as infinite."""
    with np.errstate(divide="ignore"):
        spaced = np.log10(values) if log else values
    return np.where(np.abs(spaced) > (DECADES if log else 10.0**DECADES), np.copysign(np.inf, spaced), spaced)


def _range(values: np.ndarray, bounds: np.ndarray, log: bool) -> tuple[float, float]:
    least, most = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    reach = REACH * max(most - least, 1.0 if log else abs(most))
    least, most = max(bounds.min(initial=least), least - reach), min(bounds.max(initial=most), most + reach)
    if log:
        pad = max(0.0, 0.1 - (most - least)) / 2  # rounding must not look like a change
        return least - pad, most + pad
    return (least, most) if most - least > 1e-9 * max(1e-9, abs(most)) else (least, least + max(1, abs(least)))


def _ticks(low: float, high: float, scale: str, log: bool) -> dict[float, str]:
    """On a log scale, `low` and `high` are exponents. The labels are plain text: mathtext takes far longer to draw."""
    decades, base = high - low, 2 if scale == "log2" else 10
    low, high = (10.0**low, 10.0**high) if log else (low, high)
    if log and (base == 2 or decades >= 0.8):
        leads = next(leads for least, leads in LEADING_DIGITS.items() if base == 2 or decades >= least)
        found = LogLocator(base, leads, numticks=7).tick_values(low, high)
    else:
        found = MaxNLocator(6, steps=[1, 2, 5, 10], integer=scale == "count").tick_values(low, high)
    values = [float(value) + 0.0 for value in found if low <= value <= high]
    if log and (base == 2 or (decades >= 3 and not 1e-4 < low < high < 1e5)):
        return {value: str(base) + str(round(math.log(value, base))).translate(SUPERSCRIPTS) for value in values}
    if scale == "percent":
        return {value: f"{100 * value:g}%" for value in values}
    return {value: f"{value:,g}".replace("e-0", "e-").replace("e+0", "e") for value in values}
