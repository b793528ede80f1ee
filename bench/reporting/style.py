"""The look of every figure, in colours that colour-blind readers can tell apart, and its files for page and paper."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

import matplotlib
from cycler import cycler
from matplotlib.backends.backend_pdf import PdfPages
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
# Seven more, found by a search for those farthest from all the others under each kind of colour blindness.
COLOURS = (*PALETTE, "#223388", "#99AA55", "#990044", "#556666", "#AA5544", "#770066", "#554400")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", (0, (3.2, 1.3)), (0, (1, 1.2)), (0, (4, 1.2, 1, 1.2)))
FILLS: tuple[dict[str, str], ...] = ({}, {"markerfacecolor": "white"}, {"fillstyle": "left"}, {"fillstyle": "top"})
INK, MUTED, GRID = "#1f2328", "#656d76", "#e8eaed"
NOTE = "note:"  # starts the gid of an artist whose remaining words the page shows under the pointer

Look = dict[str, Any]  # the properties of a matplotlib line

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
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,  # or every drawing would measure the ticks to find it
    "font.size": 8,
    "grid.color": GRID,
    "grid.linewidth": 0.6,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.0,
    "legend.frameon": False,
    "legend.handlelength": 2.2,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.2,
    "lines.markeredgewidth": 0.8,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 160,
    "svg.fonttype": "none",  # text stays text, which a browser can search and show in any script
    "text.color": INK,
    "xtick.bottom": False,
    "xtick.color": MUTED,
    "xtick.major.pad": 3,
    "ytick.color": MUTED,
    "ytick.left": False,
    "ytick.major.pad": 2.5,
}
_LONG_FRACTION = re.compile(r"(\.\d\d)\d+")
UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"])}


@contextmanager
def styled(extra: dict[Any, Any] | None = None) -> Iterator[None]:
    """Build figures inside this. The user's own matplotlib settings neither enter it nor are changed by it."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE | (extra or {}))
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        yield


def nth_look(index: int, colours: Sequence[str] = COLOURS) -> Look:
    """Colour is never the only difference. Each time the markers run out, the dashes and their filling change."""
    lap, place = divmod(index, min(len(colours), len(MARKERS)))
    look = {"color": colours[index % len(colours)], "marker": MARKERS[(place + lap) % len(MARKERS)]}
    return look | {"linestyle": DASHES[lap % len(DASHES)]} | FILLS[lap % len(FILLS)]


def render(figure: Figure, kind: str, salt: str = "bench") -> bytes:
    """The figure as "png", "pdf" or "svg". The same figure and `salt` give the same bytes."""
    content = io.BytesIO()
    with styled({"svg.hashsalt": salt}):
        figure.savefig(content, format=kind, metadata=UNDATED.get(kind))
    return content.getvalue()


@styled()
def render_pages(figures: Iterable[Figure]) -> bytes:
    """One PDF with a page for each."""
    with PdfPages(content := io.BytesIO(), metadata=UNDATED["pdf"]) as pages:
        for figure in figures:
            pages.savefig(figure)
    return content.getvalue()


def inline_svg(figure: Figure, name: str) -> str:
    """The figure as an element of the page: short, with its notes, and with ids that are unique to its `name`."""
    root = ElementTree.fromstring(render(figure, "svg", salt=name))
    classes: dict[str, str] = {}
    for element in list(root.iter()):
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        element.text = element.text if element.tag in ("text", "tspan") else None
        element.attrib = found = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
        for key in found.keys() & {"d", "x", "y", "transform"}:
            found[key] = _LONG_FRACTION.sub(r"\1", " ".join(found[key].split()))
        if style := found.pop("style", None):
            found["class"] = classes.setdefault(style, f"{name}-{len(classes)}")
        if element.tag == "g" and (gid := found.pop("id", "")).startswith(NOTE):
            found["class"] = "point"
            ElementTree.SubElement(element, "title").text = gid.removeprefix(NOTE)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "style": f"--width: {root.attrib['width']}"}
    next(root.iter("style")).text = "".join(f".{short}{{{style}}}" for style, short in classes.items())
    return ElementTree.tostring(root, "unicode")


def is_plain_svg(text: str) -> bool:
    """Whether stored text is a drawing like those of `inline_svg`, and so may enter a page."""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError:
        return False
    tags = {"svg", "defs", "style", "g", "path", "use", "text", "tspan", "title", "clipPath", "rect"}
    return all(element.tag in tags for element in root.iter()) and ElementTree.tostring(root, "unicode") == text


def literal(name: str, letters: int = 200) -> str:
    """A name for a title or a legend, on one line, and with its middle cut out if it is long: names tend to differ at
    their ends. matplotlib reads `$x$` as mathematics, and hides a label that starts with `_`."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(text) > letters:
        text = f"{text[: (letters - 1) // 2]}…{text[-(letters // 2) :]}"
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")
