"""The figure of a `bench.lower_bound` replay."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from bench.reporting.style import BLUE, MUTED, VERMILION, literal, styled
from bench.theory.adversary import Replay
from bench.theory.hard_function import HardFunction

SAMPLES = 2000
MOST_MARKS = 2000
CLOSE_KNOTS = 8


@styled()
def replay_figure(found: Replay, optimizer: str) -> Figure:
    """p along its first coordinate: over all the queries and a period, and close to its first bumps."""
    function, queries = found.function, found.points[:, 0]
    figure = Figure(figsize=(10, 6), layout="constrained")
    (whole, close), (whole_slope, close_slope) = figure.subplots(2, 2, sharex="col")
    period = function.period / function.scale
    left, right = min(0.0, queries.min().item()), min(max(period, queries.max().item()), 8 * period)
    margin = (right - left) / 20
    _draw(whole, whole_slope, function, queries, max(left, -period) - margin, right + margin)
    _draw(close, close_slope, function, queries, *_first_bumps(function))
    whole.set(title="Across the queries and a whole period", ylabel="$f_1(\\sqrt{d}\\,x_1)$")
    close.set(title="Close up: stationary points lie just past queries")
    whole_slope.set_ylabel("$\\partial p / \\partial x_1$")
    whole.legend()
    close_slope.legend()
    title = f"{optimizer} meets ‖∇p‖₁ = {function.eps:g} at each of its {len(queries):,} queries (d = {function.dim:,})"
    figure.suptitle(literal(title))
    return figure


def _first_bumps(function: HardFunction) -> tuple[float, float]:
    """A range of x₁ with the first few bumps, or with the foot of the first if that one dwarfs all before it."""
    knots, first = function.knots[0] / function.scale, int(function.bumps[0].nonzero()[0])
    start, unit = knots[first].item(), function.slope / function.scale
    if first + CLOSE_KNOTS >= len(knots) - 1:
        return start - 24 * unit, start + 6 * unit
    stop = knots[first + CLOSE_KNOTS].item()
    return start - (stop - start) / 10, stop


def _draw(values: Axes, slopes: Axes, function: HardFunction, queries: Tensor, left: float, right: float) -> None:
    grid = torch.linspace(left, right, SAMPLES, dtype=torch.float64)
    shown = queries[(left <= queries) & (queries <= right)]
    shown = shown[:: 1 + len(shown) // MOST_MARKS]
    for axes, curve in ((values, function.parts), (slopes, function.gradient)):
        for places, look in ((grid, {"color": BLUE}), (shown, {"color": VERMILION, "ls": "", "marker": ".", "ms": 6})):
            chunks = places.split(max(1, 2**20 // function.dim))
            heights = torch.cat([curve(chunk[:, None].expand(-1, function.dim))[:, 0].clone() for chunk in chunks])
            axes.plot(places, heights, label="queries" if places is shown and axes is values else None, **look)
    slopes.axhline(0, color=MUTED, linewidth=0.8, linestyle="--", label="stationary")
    slopes.set_xlabel("$x_1$")
