"""Write a report: the page, and each of its figures and tables as a file of its own."""

import base64
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

import bench
from bench.errors import InputError
from bench.reporting.chart import Look, Plate
from bench.reporting.scene import Scene, lay_out, outline, swatch
from bench.reporting.sheet import sheet
from bench.reporting.style import render
from bench.reporting.table import Table
from bench.results.files import read_json, write_bytes, write_csv, write_json
from bench.results.study_folder import REPORT

FIGURES, TABLES, CONTENTS = "figures", "tables", ".report.json"
SIGNATURE = b"by adagrad-bench"  # in the footer of every page


@dataclass(frozen=True)
class Drawn:
    plate: Plate
    scenes: Sequence[Scene]

    @classmethod
    def of(cls, plate: Plate) -> "Drawn":
        return cls(plate, [lay_out(chart) for chart in plate.charts])

    def figure(self, title: str = "") -> Figure:
        return sheet(self.plate, self.scenes, title)


class Document:
    """Each method saves one thing, and returns what a template needs to show it."""

    def __init__(self, folder: Path) -> None:
        if (folder / REPORT).exists() and SIGNATURE not in (folder / REPORT).read_bytes():
            raise InputError(f"{folder / REPORT} was not written by this program. Move it, or choose another out.")
        self.folder = folder
        self.earlier: dict[str, str] = read_json(folder / CONTENTS)["files"] if (folder / CONTENTS).exists() else {}
        self.written: dict[str, str] = {}

    def plate(self, plate: Plate) -> Drawn:
        drawn = Drawn.of(plate)
        self.paint(f"{plate.stem}.pdf", drawn, lambda: render(drawn.figure(), "pdf"))
        return drawn

    def headline(self, drawn: Drawn) -> None:
        self.paint("headline.png", drawn, lambda: render(drawn.figure(), "png"))

    def image(self, stem: str, caption: str, figure: Figure) -> dict[str, str]:
        """For a figure that matplotlib laid out."""
        picture = render(figure, "svg")
        self.paint(f"{stem}.pdf", picture, lambda: render(figure, "pdf"))
        source = "data:image/svg+xml;base64," + base64.b64encode(picture).decode()
        return {"stem": stem, "caption": caption, "source": source}

    def paint(self, file: str, source: object, content: Callable[[], bytes]) -> None:
        """Painting takes most of a report's time. So keep a file that was made from this very source, and is intact."""
        name = f"{FIGURES}/{file}"
        path, fingerprint = self.folder / name, _fingerprint(source)
        if not path.exists() or self.earlier.get(name) != xxh3_64_hexdigest(fingerprint + path.read_bytes()):
            write_bytes(path, content())
        self.written[name] = xxh3_64_hexdigest(fingerprint + path.read_bytes())

    def table(self, table: Table) -> Table:
        if table.rows:
            latex, numbers = (f"{TABLES}/{table.stem}.{kind}" for kind in ("tex", "csv"))
            write_bytes(self.folder / latex, table.latex().encode())
            write_csv(self.folder / numbers, table.records())
            self.written |= {latex: "", numbers: ""}
        return table

    def finish(self, template: str, **content: Any) -> Path:
        """A file that only an earlier report wrote would go on saying what is no longer true, and is deleted."""
        write_bytes(self.folder / REPORT, _templates().get_template(template).render(content).encode())
        for path in [path for part in (FIGURES, TABLES) for path in self.folder.glob(f"{part}/*")]:
            if path.relative_to(self.folder).as_posix() in self.earlier.keys() - self.written.keys():
                path.unlink()
        write_json(self.folder / CONTENTS, {"files": self.written})
        return self.folder / REPORT


def _fingerprint(source: object) -> bytes:
    content = io.BytesIO()
    pickler = pickle.Pickler(content)
    pickler.fast = True  # equal values give equal bytes, whether or not they are one object
    pickler.dump((bench.__version__, source))
    return xxh3_64_digest(content.getvalue())


@cache
def _templates() -> Environment:
    loader = PackageLoader("bench.reporting")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(path=_path, marks=_marks)
    templates.globals.update(swatch=swatch, version=bench.__version__)
    return templates


def _path(paths: Sequence[np.ndarray]) -> str:
    return "".join("M" + " ".join(map("{:g}".format, points.round(1).ravel().tolist())) for points in paths)


def _marks(points: np.ndarray, look: Look) -> str:
    shape = _shape(look.marker, look.size)
    return "".join(f"M{x:g} {y:g}{shape}" for x, y in np.reshape(points, (-1, 2)).round(1).tolist())


@cache
def _shape(marker: str, size: float) -> str:
    """A marker as SVG path data, relative to its centre."""
    if marker == "o":
        return "m-{0:g} 0a{0:g} {0:g} 0 1 0 {1:g} 0a{0:g} {0:g} 0 1 0-{1:g} 0".format(size / 2, size)
    path, commands = (
        outline(marker),
        {Outline.MOVETO: "m{:g} {:g}", Outline.LINETO: "l{:g} {:g}", Outline.CLOSEPOLY: "z"},
    )
    moves = np.diff(np.multiply(path.vertices, [size, -size]).round(1), axis=0, prepend=0).round(1)
    codes = [Outline.MOVETO, Outline.LINETO] if path.codes is None else np.asarray(path.codes).tolist()
    return "".join(commands[code].format(*move) for code, move in zip(codes, moves, strict=True))
