"""What a plot shows, apart from how it is drawn: the page and the PDF files both draw these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bench.reporting.style import INK, MARKERS, MUTED, PALETTE

DASHED, DOTTED = (4.0, 2.5), (1.2, 2.2)
PANEL, LARGE = (320, 220), (470, 350)  # in the page's pixels


@dataclass(frozen=True)
class Look:
    colour: str = MUTED
    marker: str = ""
    width: float = 1.6  # of the line; 0 for points alone
    dashes: tuple[float, ...] = ()
    size: float = 4.5  # of the marker
    hollow: bool = False


@dataclass(frozen=True)
class Series:
    """`bounds` is a band around a line, or a bar through each point. A point that has a NaN is left out."""

    x: ArrayLike
    y: ArrayLike
    look: Look
    label: str = ""
    bounds: tuple[ArrayLike, ArrayLike] | None = None
    notes: Sequence[str] = ()  # one for each point, shown under the pointer


@dataclass(frozen=True)
class Axis:
    """With `names`, the values 0, 1, … are rows from the top. ∞, and 0 on a log scale, lie at the edge."""

    label: str = ""
    scale: Literal["linear", "count", "percent", "log", "log2"] = "linear"
    reference: float | None = None  # a value that is always in view, and has a line
    names: Sequence[str] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    size: tuple[int, int] = PANEL
    diagonal: bool = False  # draws y = x

    @property
    def empty(self) -> bool:
        return all(np.isnan(np.asarray(series.y, float)).all() for series in self.series)

    @property
    def legend(self) -> dict[str, Look]:
        return {series.label: series.look for series in self.series if series.label}


@dataclass(frozen=True)
class Plate:
    """A figure: charts side by side. With `shared`, they have one legend."""

    stem: str
    caption: str
    charts: Sequence[Chart]
    shared: bool = True

    @property
    def legend(self) -> dict[str, Look]:
        return {label: look for chart in self.charts for label, look in chart.legend.items()}


DIVERGED = Look(INK, "x", 0, size=6)


def nth_look(index: int) -> Look:
    """Colour is never the only difference. Each time the colours run out, the dashes and the markers shift."""
    lap, place = divmod(index, len(PALETTE))
    return Look(PALETTE[place], MARKERS[(place + lap) % len(MARKERS)], dashes=((), DASHED, DOTTED)[lap % 3])


def over_seeds(steps: ArrayLike, values: ArrayLike, look: Look, label: str = "") -> Series:
    """The median at each step, in a band from the least to the greatest."""
    x, y = np.asarray(steps, float), np.asarray(values, float)
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    y = y[np.lexsort((y, x))]
    places, counts = np.unique(x, return_counts=True)
    first = counts.cumsum() - counts
    median = y[first + (counts - 1) // 2] / 2 + y[first + counts // 2] / 2
    bounds = (y[first], y[first + counts - 1]) if len(y) > len(places) else None
    return Series(places, median, look, label if len(y) else "", bounds)
