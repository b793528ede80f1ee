"""One measurement, for someone who has not read the paper: in words, as a figure, and in a notebook."""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from html import escape
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench.reporting import geometry_charts as charts
from bench.reporting.drawing import POINTS, Panels, fit, name_rows, plot
from bench.reporting.run_figure import PROFILE_POINTS
from bench.reporting.style import MUTED, render, styled
from bench.reporting.wording import ABSENT, counted, listed, number
from bench.results.run import Vectors

# For each vector: its name, its symbol, and the columns of its sum and its density.
QUANTITIES = {
    "grad": ("gradient", "∇F", "grad/l1", "grad/phi"),
    "sigma": ("noise", "σ", "noise/l1", "noise/phi"),
    "smoothness": ("curvature", "L", "curvature/l1", "curvature/phi_tilde"),
}
MEANINGS = {
    "grad": "the slope of the loss",
    "sigma": "how much that slope varies from batch to batch",
    "smoothness": "a bound on how fast that slope changes",
}
MOST_LAYERS = 8
PANEL = (3.5, 3.0)

Cells = list[list[str]]  # a table, with its headings first
Block = str | Cells


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Point:
    """What the probes found at one set of weights."""

    row: Mapping[str, float]  # as in metrics.csv
    layers: pd.DataFrame  # as in layers.csv
    vectors: Vectors
    batch_size: float
    caveats: Sequence[str]

    def text(self) -> Text:
        return Text("\n\n".join(_wrapped(b) if isinstance(b, str) else _aligned(b) for b in self._blocks()))

    def html(self) -> str:
        parts = [f"<p>{escape(b)}</p>" if isinstance(b, str) else _html_table(b) for b in self._blocks()]
        if self._held:
            picture = base64.b64encode(render(self.figure(), "png")).decode()
            parts.append(
                f'<img alt="The same as a figure" style="max-width:100%" src="data:image/png;base64,{picture}">'
            )
        # The classes keep Jupyter from reading a name with $ in it as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    @styled()
    def figure(self) -> Figure:
        panels = Panels(PANEL)
        charts.by_layer(panels, self.layers.assign(step=0), self._held)
        profiles = {(name, 0): profile for name, profile in self.vectors.profiles(PROFILE_POINTS).items()}
        charts.sorted_sizes(panels, profiles, self._held)
        axes = panels.add("How evenly each is spread", own_legend=True)
        for place, name in enumerate(self._held):
            plot(axes, self.row[QUANTITIES[name][3]], place, charts.VECTORS[name][1] | POINTS | {"markersize": 6})
        spike = {"color": MUTED, "linestyle": "--", "linewidth": 0.8}
        plot(axes, [1 / self._dimension] * 2, [-0.6, len(self._held)], spike, "all in one coordinate")
        fit(axes, "x", "log", "density: 1 is perfectly even", reference=1)
        name_rows(axes, [" ".join(QUANTITIES[name][:2]) for name in self._held])
        facts = [f"d = {self._dimension:,}", self._batches, f"loss {number(self.row.get('loss'))}"]
        facts += [f"{label} = {number(self.row[key])}" for key, label in self._ratios.items()]
        figure = panels.arranged("The geometry at these weights", " · ".join(facts))
        figure.draw_without_rendering()  # ticks take their style when first drawn, which may be in the user's savefig
        vars(figure)["_repr_png_"] = partial(render, figure, "png")  # or a notebook shows it only beside pyplot
        return figure

    @property
    def _dimension(self) -> int:
        return int(self.layers["size"].sum())

    @property
    def _batches(self) -> str:
        return "full batches" if self.batch_size == math.inf else f"batches of {self.batch_size:,.0f}"

    @cached_property
    def _held(self) -> list[str]:
        """The vectors that were measured, and whose sum can be shared out."""
        return [name for name, about in QUANTITIES.items() if 0 < self.row.get(about[2], 0) < math.inf]

    @property
    def _ratios(self) -> dict[str, str]:
        both = {"predict/r1": "R₁", "predict/r2": "R₂"}
        return {key: label for key, label in both.items() if math.isfinite(self.row.get(key, math.nan))}

    def _blocks(self) -> Iterator[Block]:
        loss = self.row.get("loss", math.nan)
        yield (
            f"The loss is {number(loss) if math.isfinite(loss) else 'not finite'}, on "
            f"{counted(int(self.row.get('grad/examples', 0)), 'example')}. Each of the "
            f"{counted(self._dimension, 'measured weight')} is one coordinate, and training takes {self._batches}."
        )
        if self._held:
            meanings = [f"{' '.join(QUANTITIES[name][:2])} ({MEANINGS[name]})" for name in self._held]
            yield (
                f"Each coordinate has a {listed(meanings)}. A density of 1 means that all coordinates have as much, "
                f"and {number(1 / self._dimension)} that one has it all."
            )
            yield [["", "sum", "density", "half of the sum lies in"], *map(self._spread, self._held)]
            yield from self._by_layer()
        yield from filter(None, [self._comparison()])
        yield from (f"Caveat: {caveat}." for caveat in (*self._gaps(), *self.caveats))

    def _spread(self, name: str) -> list[str]:
        word, symbol, total, density = QUANTITIES[name]
        sums = np.sort(np.abs(getattr(self.vectors, name)))[::-1].cumsum(dtype=float)
        half = (np.searchsorted(sums, sums[-1] / 2) + 1) / len(sums)
        return [
            f"{word} {symbol}",
            number(self.row[total]),
            number(self.row[density]),
            f"{_share(half)} of coordinates",
        ]

    def _by_layer(self) -> Iterator[Block]:
        """A layer is a module with its own parameters. Those with the largest share of anything are listed."""
        modules = [name.rpartition(".")[0] or name for name in self.layers["parameter"]]
        modules = modules if len(set(modules)) > 1 else list(self.layers["parameter"])
        shares = self.layers[["size", *self._held]].groupby(np.array(modules, object), sort=False).sum()
        shares = shares / shares.sum()
        if len(shares) < 2:
            return
        tops = {name: str(shares[name].idxmax()) for name in self._held}
        sentences = []
        for layer in dict.fromkeys(tops.values()):
            held = [f"{QUANTITIES[name][0]} ({_share(shares[name][layer])})" for name in tops if tops[name] == layer]
            sentences.append(
                f"Layer {_printable(layer)} has {_share(shares['size'][layer])} of the coordinates, "
                f"and the largest share of the {listed(held)}."
            )
        yield " ".join(sentences)
        ranked = shares[self._held].rank(ascending=False, method="first").min(axis=1)
        shown = shares.index.isin(ranked.nsmallest(MOST_LAYERS + (len(shares) == MOST_LAYERS + 1)).index)
        rows = [[_printable(str(layer)), *map(_share, own)] for layer, own in shares[shown].iterrows()]
        rest = [[f"{sum(~shown):,} other layers", *map(_share, shares[~shown].sum())]] * (not shown.all())
        yield [["layer", "coordinates", *(QUANTITIES[name][0] for name in self._held)], *rows, *rest]

    def _comparison(self) -> str:
        if not (ratios := self._ratios):
            return ""
        where = {"predict/r1": "where noise is small", "predict/r2": "where it is large"}
        found = listed(f"{label} = {number(self.row[key])} {where[key]}" for key, label in ratios.items())
        above = [self.row[key] > 1 for key in ratios]
        favoured = "AdaGrad" if all(above) else "SGD" if not any(above) else "neither throughout"
        return (
            "In the paper's theory, AdaGrad beats SGD when the gradient is spread more evenly than the noise and the "
            f"curvature. SGD's bound over AdaGrad's is {found}, which favours {favoured}. A ratio of worst-case bounds "
            "is no forecast of training: bench.predict makes one."
        )

    def _gaps(self) -> Iterator[str]:
        row = self.row
        for name, (word, _, total, _) in QUANTITIES.items():
            if total not in row:
                yield f"The {word} was not measured" + ", so there is no R₁ or R₂" * (name == "smoothness")
            elif name not in self._held:
                yield f"The {word} is {'0' if row[total] == 0 else 'not finite'}"
        if row.get("grad/noise_floor", 0) > 0:
            yield (
                f"These examples are a sample, whose noise alone would give the gradient a sum of about "
                f"{number(row['grad/noise_floor'])}"
            )
        if row.get("curvature/l1", 0) > 1.0501 * row.get("curvature/l1_lower", 0) > 0:
            excess = row["curvature/l1"] / row["curvature/l1_lower"] - 1
            yield f"L is valid, but its sum may be {excess:.0%} above the least. A larger budget narrows that"


def _share(share: float) -> str:
    if math.isnan(share):
        return ABSENT
    return f"{share:.0%}" if share >= 0.0995 or not share else f"{100 * share:.2g}%" if share >= 1e-6 else "<0.0001%"


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name)


def _wrapped(text: str) -> str:
    return fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _aligned(cells: Cells) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  " + "  ".join(line) for line in lines)


def _html_table(cells: Cells) -> str:
    def line(row: list[str], tag: str) -> str:
        sides = ["left", *["right"] * (len(row) - 1)]
        parts = (f'<{tag} style="text-align:{side}">{escape(c)}</{tag}>' for c, side in zip(row, sides, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    return f"<table>{line(cells[0], 'th')}{''.join(line(row, 'td') for row in cells[1:])}</table>"
