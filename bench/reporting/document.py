"""Write a report: the page, and each of its figures and tables as a file of its own."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline

import bench
from bench.reporting.chart import Look, Plate
from bench.reporting.scene import Scene, lay_out, outline, swatch
from bench.reporting.sheet import sheet
from bench.reporting.style import render
from bench.reporting.table import Table
from bench.results.files import read_json, write_bytes, write_csv, write_json
from bench.results.study_folder import REPORT

FIGURES, TABLES, CONTENTS = "figures", "tables", ".report.json"


@dataclass(frozen=True)
class Drawn:
    plate: Plate
    scenes: Sequence[Scene]

    @classmethod
    def of(cls, plate: Plate) -> "Drawn":
        return cls(plate, [lay_out(chart) for chart in plate.charts])

    def figure(self, title: str = "") -> Figure:
        return sheet(self.plate, self.scenes, title)


@dataclass
class Document:
    """Each method saves one thing, and returns what a template needs to show it."""

    folder: Path
    written: list[str] = field(default_factory=list)

    def plate(self, plate: Plate) -> Drawn:
        drawn = Drawn.of(plate)
        self.file(f"{FIGURES}/{plate.stem}.pdf", render(drawn.figure(), "pdf"))
        return drawn

    def image(self, stem: str, caption: str, figure: Figure) -> dict[str, str]:
        """For a figure that matplotlib laid out."""
        self.file(f"{FIGURES}/{stem}.pdf", render(figure, "pdf"))
        source = "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
        return {"stem": stem, "caption": caption, "source": source}

    def table(self, table: Table) -> Table:
        if table.rows:
            self.file(f"{TABLES}/{table.stem}.tex", table.latex().encode())
            self.written.append(f"{TABLES}/{table.stem}.csv")
            write_csv(self.folder / self.written[-1], table.records())
        return table

    def file(self, name: str, content: bytes) -> None:
        self.written.append(name)
        write_bytes(self.folder / name, content)

    def finish(self, template: str, **content: Any) -> Path:
        write_bytes(self.folder / REPORT, _templates().get_template(template).render(content).encode())
        self._remove_stale()
        return self.folder / REPORT

    def _remove_stale(self) -> None:
        """A table that an earlier report wrote, and this one does not, would go on saying what is no longer true."""
        record = self.folder / CONTENTS
        stale = set(read_json(record)["files"] if record.exists() else ()) - set(self.written)
        for path in [path for part in (FIGURES, TABLES) for path in self.folder.glob(f"{part}/*")]:
            if path.relative_to(self.folder).as_posix() in stale:
                path.unlink()
        write_json(record, {"files": self.written})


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
    moves = np.diff((path.vertices * [size, -size]).round(1), axis=0, prepend=0).round(1)
    codes = [Outline.MOVETO, Outline.LINETO] if path.codes is None else path.codes
    return "".join(commands[code].format(*move) for code, move in zip(codes, moves, strict=True))
