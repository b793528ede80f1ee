"""A table of the report, for the page, for CSV and for LaTeX."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from bench.metrics import Metric
from bench.reporting.latex import escaped
from bench.reporting.wording import ABSENT, interval, number

Row = Mapping[Any, Any]
FORMATS: dict[str, Callable[..., str]] = {
    "interval": interval,
    "places": "{:.1f} [{:.1f}, {:.1f}]".format,
    "text": str,
    "number": number,
    "count": "{:,.0f}".format,
    "exact": "{:g}".format,
    "percent": "{:.1%}".format,
    "signed": "{:+.2f}".format,
    "difference": lambda value, low, high: f"{value:+.2f}" + f" [{low:+.2f}, {high:+.2f}]" * (low == low),
}
LONG = 40  # rows, beyond which LaTeX must break pages
WIDE = 40  # characters, beyond which a column of text is wrapped


@dataclass(frozen=True)
class Column:
    """An interval, which is of a ratio, a difference or a place in a ranking also reads `KEY_low` and `KEY_high`."""

    key: str
    header: str
    kind: Literal["text", "number", "count", "exact", "percent", "signed", "interval", "difference", "places"] = (
        "number"
    )

    @classmethod
    def of(cls, metric: Metric, key: str = "") -> "Column":
        return cls(key or metric.key, metric.short, metric.scale if metric.scale in ("percent", "count") else "number")

    @property
    def keys(self) -> list[str]:
        return [self.key, f"{self.key}_low", f"{self.key}_high"] if self.has_bounds else [self.key]

    @property
    def has_bounds(self) -> bool:
        return self.kind in ("interval", "difference", "places")

    def text(self, row: Row) -> str:
        if not self.filled(row):
            return "" if self.kind == "text" else ABSENT
        bound = [row.get(f"{self.key}_bound")] if self.kind == "interval" else []
        return FORMATS[self.kind](*(row[key] for key in self.keys), *bound)

    def filled(self, row: Row) -> bool:
        value = row.get(self.key)
        return value is not None and value == value and value != ""

    def side(self, row: Row) -> str:
        """Whether an interval lies wholly above or below 1."""
        if self.kind != "interval":
            return ""
        return "ahead" if row[self.keys[1]] > 1 else "behind" if row[self.keys[2]] < 1 else ""


@dataclass(frozen=True)
class Table:
    stem: str
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    idle: Collection[str] = ()  # keys of columns that say nothing in this study, and are in the CSV file alone

    @property
    def shown(self) -> list[Column]:
        wanted = [column for column in self.columns if column.key not in self.idle]
        return [column for column in wanted if any(map(column.filled, self.rows))] or wanted

    @property
    def keys(self) -> list[str]:
        """Those of the columns, each followed by `KEY_bound` if a row says that its figure is only a bound."""
        bounds = {key for row in self.rows for key in row if str(key).endswith("_bound")}
        return [key for column in self.columns for key in (*column.keys, *bounds & {f"{column.key}_bound"})]

    def records(self) -> list[Row]:
        """Unrounded, for CSV."""
        return [{key: row.get(key) for key in self.keys} for row in self.rows]

    def latex(self) -> str:
        """A tabular for `\\input`, or a longtable, set tight enough for the width of a page. It needs booktabs."""
        columns = self.shown
        cells = [[_one_line(column.text(row), column.kind != "text") for column in columns] for row in self.rows]
        styler = pd.DataFrame(cells, columns=[_one_line(column.header) for column in columns]).style.hide()
        styler.format(lambda text: escaped(str(text))).format_index(_on_two_lines, axis=1)
        styler.format(_small_bounds, [column.header for column in columns if column.has_bounds])
        body = styler.to_latex(
            column_format=f"@{{}}{''.join(map(self._alignment, columns))}@{{}}",
            environment="longtable" if len(self.rows) > LONG else None,
            hrules=True,
        )
        tight = r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}%"
        return f"% {_one_line(self.caption)}\n{tight}\n{body.rstrip()}%\n\\endgroup\n"

    def _alignment(self, column: Column) -> str:
        if column.kind != "text":
            return "r"
        return "l" if all(len(column.text(row)) <= WIDE for row in self.rows) else r"p{0.3\linewidth}"


def _one_line(text: str, numeric: bool = False) -> str:
    return re.sub("^-", "−", text) if numeric else " ".join(text.split())


def _on_two_lines(header: object) -> str:
    first, _, last = map(escaped, str(header).rpartition(" "))
    return rf"\shortstack[r]{{{first}\\{last}}}" if first else last


def _small_bounds(interval: object) -> str:
    value, _, bounds = map(escaped, str(interval).partition(" "))
    return rf"{value} {{\tiny {bounds}}}"
