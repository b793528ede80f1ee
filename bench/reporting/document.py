"""Write a report: the page, and each of its figures and tables as a file of its own.

Drawing takes most of a report's time, so what the last report drew from the same source is kept.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure
from xxhash import xxh3_64_hexdigest

import bench
from bench.errors import InputError
from bench.reporting import latex
from bench.reporting.results_table import Results
from bench.reporting.style import inline_svg, is_plain_svg, render
from bench.reporting.table import Table
from bench.results.files import read_json, write_bytes, write_csv, write_json
from bench.results.study_folder import REPORT, REPORT_FIGURES, REPORT_LATEX, REPORT_TABLES

CONTENTS = ".report.json"
SIGNATURE = b"by adagrad-bench"  # in the footer of every page, and on the first line of REPORT_LATEX

Captioned = tuple[str, str, Figure]  # the stem of its file, its caption, and the figure


@dataclass(frozen=True)
class SavedFigure:
    stem: str
    caption: str
    svg: Markup

    @property
    def size(self) -> list[float]:
        """Its width and height in points."""
        return [float(length) for length in self.svg.partition('viewBox="')[2].partition('"')[0].split()[2:]]


class Document:
    """Each method saves one thing, and returns what a template needs to show it."""

    def __init__(self, folder: Path) -> None:
        if not _is_ours(folder / REPORT):
            raise InputError(f"{folder / REPORT} was not written by this program. Move it, or choose another out.")
        self.folder = folder
        last = read_json(folder / CONTENTS) if (folder / CONTENTS).exists() else {}
        self.earlier: dict[str, str] = last.get("files", {})  # by name, a checksum of each file with its source
        self.earlier_pictures: dict[str, str] = last.get("pictures", {})
        self.written: dict[str, str] = {}
        self.pictures: dict[str, str] = {}
        self.drawn: dict[str, Figure] = {}  # by stem

    def figures(self, figures: Iterable[Captioned]) -> list[SavedFigure]:
        saved = []
        for stem, caption, figure in figures:
            saved.append(SavedFigure(stem, caption, Markup(inline_svg(figure, stem))))
            self.save(f"{stem}.pdf", saved[-1].svg, partial(render, figure, "pdf"))
            self.drawn[stem] = figure
        return saved

    def figure(self, stem: str, source: str, draw: Callable[[], Figure]) -> SavedFigure:
        """One that is not even built unless `source` has changed, which it must whenever the figure would."""
        once = cache(draw)
        self.save(f"{stem}.pdf", source, lambda: render(once(), "pdf"))
        return SavedFigure(stem, "", self.picture(f"{stem} {source}", once))

    def headline(self, saved: SavedFigure) -> None:
        """One of those given to `figures`."""
        self.save("headline.png", saved.svg, partial(render, self.drawn[saved.stem], "png"))

    def picture(self, source: str, draw: Callable[[], Figure]) -> Markup:
        """A figure for the page alone. `source` must change whenever the figure would."""
        name = "p" + _checksum(source)[:10]
        earlier = self.earlier_pictures.get(name, "")
        self.pictures[name] = earlier if is_plain_svg(earlier) else inline_svg(draw(), name)
        return Markup(self.pictures[name])

    def has(self, file: str, source: str) -> bool:
        """Whether this file of figures/ was made from this very source, and is intact."""
        path = self.folder / (name := f"{REPORT_FIGURES}/{file}")
        return path.exists() and self.earlier.get(name) == _checksum(source, path.read_bytes())

    def save(self, file: str, source: str, content: Callable[[], bytes]) -> None:
        path = self.folder / (name := f"{REPORT_FIGURES}/{file}")
        if not self.has(file, source):
            write_bytes(path, content())
        self.written[name] = _checksum(source, path.read_bytes())

    def table(self, table: Table) -> Table:
        if table.rows:
            write_bytes(self._own(f"{REPORT_TABLES}/{table.stem}.tex"), table.latex().encode())
            write_csv(self._own(f"{REPORT_TABLES}/{table.stem}.csv"), table.records())
        return table

    def results(self, table: Results) -> Results:
        write_bytes(self._own(f"{REPORT_TABLES}/results.tex"), table.latex().encode())
        for stem, figure in (("results", "mean"), ("results-sd", "sd")):
            write_csv(self._own(f"{REPORT_TABLES}/{stem}.csv"), table.records(figure))
        return table

    def paper(self, floats: Sequence[str]) -> None:
        """The table of results and these figures, for LaTeX."""
        if _is_ours(path := self.folder / REPORT_LATEX):
            write_bytes(self._own(REPORT_LATEX), latex.report_tex(floats).encode())
        else:
            self.earlier.pop(REPORT_LATEX, None)
            warnings.warn(
                f"{path} was not written by this program, and is left alone. Move it to get ours.", stacklevel=2
            )

    def finish(self, template: str, **content: Any) -> Path:
        """A file that only an earlier report wrote would go on saying what is no longer true, and is deleted."""
        page = _templates().get_template(template).render(content, files=sorted(self.written))
        write_bytes(self.folder / REPORT, page.encode())
        for path in [
            path
            for own in (f"{REPORT_FIGURES}/*", f"{REPORT_TABLES}/*", REPORT_LATEX)
            for path in self.folder.glob(own)
        ]:
            if path.relative_to(self.folder).as_posix() in self.earlier.keys() - self.written.keys():
                path.unlink()
        write_json(self.folder / CONTENTS, {"files": self.written, "pictures": self.pictures})
        return self.folder / REPORT

    def _own(self, name: str) -> Path:
        self.written[name] = ""
        return self.folder / name


def _is_ours(path: Path) -> bool:
    return not path.exists() or SIGNATURE in path.read_bytes()


def _checksum(source: str, content: bytes = b"") -> str:
    return xxh3_64_hexdigest(f"{bench.__version__} {source}".encode() + content)


@cache
def _templates() -> Environment:
    loader = PackageLoader("bench.reporting")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals.update(version=bench.__version__)
    templates.filters["headings"] = _headings
    return templates


def _headings(page: Markup) -> list[tuple[str, Markup]]:
    """The anchor and the title of each section of a rendered page."""
    return [(anchor, Markup(title)) for anchor, title in re.findall(r'<h2 id="([a-z]+)">([^<]*)</h2>', page)]
