"""The look of every figure: colours that colour-blind readers can tell apart, and names that stay text."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

# Okabe and Ito's colours, without the yellow that is lost on white.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK = PALETTE = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
)
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
INK, MUTED, GRID = "#1f2328", "#656d76", "#e8eaed"

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.color": GRID,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 160,
    "svg.hashsalt": "bench",  # so that the same figure gives the same bytes
    "text.color": INK,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}
UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"])}


@contextmanager
def styled() -> Iterator[None]:
    """Build figures inside this. The user's own matplotlib settings neither enter it nor are changed by it."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        yield


def render(figure: Figure, kind: str) -> bytes:
    """The figure as "png", "pdf" or "svg"."""
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format=kind, metadata=UNDATED.get(kind))
    return content.getvalue()


def literal(name: str) -> str:
    """A name for a title or a legend. matplotlib reads `$x$` as mathematics, and hides a label that starts with `_`."""
    return ("\u200b" if name.startswith("_") else "") + name.replace("$", r"\$")
