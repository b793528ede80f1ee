"""An axis fitted to its data: where a value lies, and which values get a tick."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from bench.reporting.chart import Axis

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
TICKS = 6
MARGIN, EDGE = 0.04, 0.12  # shares of the axis around the data, and between the data and a tick for 0 or ∞
REACH = 0.5  # how far an interval may stretch the axis, as a share of the points' range


class Scale:
    """Maps values to the pixels from `start` to `stop`."""

    def __init__(
        self, axis: Axis, values: Sequence[ArrayLike], bounds: Sequence[ArrayLike], start: float, stop: float
    ) -> None:
        self.axis, self.start, self.stop = axis, start, stop
        points = np.concatenate([[], *values, *([[axis.reference]] if axis.reference is not None else [])])
        self.log = axis.scale.startswith("log") and not (points < 0).any()
        points = self._warp(points)
        self.under, self.over = bool((points == -np.inf).any()), bool((points == np.inf).any())
        self.least, self.most = self._range(points, self._warp(np.concatenate([[], *bounds])))
        span = self.most - self.least
        self.low = self.least - span * (MARGIN + EDGE * self.under)
        self.high = self.most + span * (MARGIN + EDGE * self.over)
        if axis.names:
            self.low, self.high = len(axis.names) - 0.4, -0.6

    def __call__(self, values: ArrayLike) -> np.ndarray:
        shares = (self._warp(values) - self.low) / (self.high - self.low)
        inset = MARGIN / (1 + 2 * MARGIN + EDGE * (self.under + self.over))
        return self.start + (self.stop - self.start) * shares.clip(inset * self.under, 1 - inset * self.over)

    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's pixel and text."""
        if self.axis.names:
            return list(zip(self(range(len(self.axis.names))), self.axis.names, strict=True))
        slack = (self.most - self.least) * MARGIN * 0.99
        low, high = self.least - slack, self.most + slack
        found = self._log_ticks(low, high) if self.log else self._even_ticks(low, high)
        found |= {0.0: "0"} if self.under and self.log else {}
        found |= {math.inf: "∞"} if self.over else {}
        return list(zip(self(list(found)), found.values(), strict=True))

    def _warp(self, values: ArrayLike) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log10(np.asarray(values, float).clip(0)) if self.log else np.asarray(values, float)

    def _range(self, points: np.ndarray, bounds: np.ndarray) -> tuple[float, float]:
        points, bounds = points[np.isfinite(points)], bounds[np.isfinite(bounds)]
        least, most = (points.min(), points.max()) if len(points) else (0.0, 0.0)
        reach = REACH * max(most - least, 1.0 if self.log else abs(most))
        least, most = max(bounds.min(initial=least), least - reach), min(bounds.max(initial=most), most + reach)
        if self.log:
            pad = max(0.0, 0.1 - (most - least)) / 2  # rounding must not look like a change
            return least - pad, most + pad
        return (least, most) if most - least > 1e-9 * max(1e-9, abs(most)) else (least, least + max(1, abs(least)))

    def _log_ticks(self, low: float, high: float) -> dict[float, str]:
        if self.axis.scale == "log2":
            return {2.0**k: "2" + str(k).translate(SUPERSCRIPTS) for k in _integers(low, high, math.log10(2))}
        if len(powers := _integers(low, min(high, 308), 1)) >= 3:
            plain = powers[0] > -4 and powers[-1] < 5
            return {10.0**k: f"{10.0**k:,g}" if plain else "10" + str(k).translate(SUPERSCRIPTS) for k in powers}
        if high - low < 0.8:
            return self._even_ticks(10**low, 10**high)
        leads = (1, 2, 3, 5) if high - low < 1.3 else (1, 2, 5) if high - low < 2 else (1, 3)
        decades = range(math.floor(low), math.ceil(high))
        values = [lead * 10.0**k for k in decades for lead in leads if low <= k + math.log10(lead) <= high]
        return {value: _plain(value) for value in values}

    def _even_ticks(self, low: float, high: float) -> dict[float, str]:
        locator = MaxNLocator(TICKS, steps=[1, 2, 5, 10], integer=self.axis.scale == "count")
        values = [float(value) + 0.0 for value in locator.tick_values(low, high) if low <= value <= high]
        return {value: f"{100 * value:g}%" if self.axis.scale == "percent" else _plain(value) for value in values}


def _integers(low: float, high: float, unit: float) -> list[int]:
    """The multiples of `unit` in a range, thinned to a few."""
    first, last = math.ceil(low / unit), math.floor(high / unit)
    stride = max(1, math.ceil((last - first + 1) / (TICKS + 1)))
    return [k for k in range(first, last + 1) if k % stride == 0]


def _plain(value: float) -> str:
    return f"{value:,g}".replace("e-0", "e-").replace("e+0", "e")
