"""A table of the report, for the page, for CSV and for LaTeX."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bench.reporting.wording import ABSENT, interval, number

Row = Mapping[Any, Any]
FORMATS: dict[str, Callable[..., str]] = {
    "interval": interval,
    "text": str,
    "number": number,
    "count": "{:,.0f}".format,
    "exact": "{:g}".format,
    "percent": "{:.1%}".format,
    "signed": "{:+.2f}".format,
}
LONG = 40  # rows, beyond which LaTeX must break pages
WIDE = 40  # characters, beyond which a column of text is wrapped
# Braces keep [ and * from being read as arguments of the \\ before them, and -- or !` from becoming ligatures.
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", ABSENT: "--", "\u200c": "{}"}
    | {"‖": r"$\|$", "∇": r"$\nabla$", "₁": "$_1$", "₂": "$_2$", "∞": r"$\infty$", "−": "$-$", "×": r"$\times$"}
    | {"φ": r"$\phi$", "σ": r"$\sigma$", "κ": r"$\kappa$", "λ": r"$\lambda$", "δ": r"$\delta$", "η": r"$\eta$"}
)


@dataclass(frozen=True)
class Column:
    """An interval also reads `KEY_low` and `KEY_high`."""

    key: str
    header: str
    kind: Literal["text", "number", "count", "exact", "percent", "signed", "interval"] = "number"

    @property
    def keys(self) -> list[str]:
        return [self.key, f"{self.key}_low", f"{self.key}_high"] if self.kind == "interval" else [self.key]

    def text(self, row: Row) -> str:
        if not self.filled(row):
            return "" if self.kind == "text" else ABSENT
        return FORMATS[self.kind](*(row[key] for key in self.keys))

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

    @property
    def shown(self) -> list[Column]:
        return [column for column in self.columns if any(map(column.filled, self.rows))] or list(self.columns)

    @property
    def keys(self) -> list[str]:
        return [key for column in self.columns for key in column.keys]

    def records(self) -> list[Row]:
        """Unrounded, for CSV."""
        return [{key: row.get(key) for key in self.keys} for row in self.rows]

    def latex(self) -> str:
        """A tabular for `\\input`, or a longtable, set tight enough for the width of a page. It needs booktabs."""
        columns, kind = self.shown, "longtable" if len(self.rows) > LONG else "tabular"
        header = " & ".join(map(_latex_header, columns))
        body = [" & ".join(_latex_cell(column, row) for column in columns) + r" \\" for row in self.rows]
        lines = [
            f"% {latex_text(self.caption)}",
            r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}%",
            rf"\begin{{{kind}}}{{@{{}}{''.join(map(self._alignment, columns))}@{{}}}}",
            *(r"\toprule", header + r" \\", r"\midrule" + r"\endhead" * (kind == "longtable")),
            *body,
            *(r"\bottomrule", rf"\end{{{kind}}}%", r"\endgroup", ""),
        ]
        return "\n".join(lines)

    def _alignment(self, column: Column) -> str:
        if column.kind != "text":
            return "r"
        return "l" if all(len(column.text(row)) <= WIDE for row in self.rows) else r"p{0.3\linewidth}"


def _latex_header(column: Column) -> str:
    """On two lines where the column is narrow."""
    first, _, last = map(latex_text, column.header.rpartition(" "))
    stacked = first and column.kind not in ("text", "interval")
    return rf"\shortstack[r]{{{first}\\{last}}}" if stacked else latex_text(column.header)


def _latex_cell(column: Column, row: Row) -> str:
    text = latex_text(column.text(row))
    if column.kind == "interval":
        value, _, bounds = text.partition(" ")
        return rf"{value} {{\tiny {bounds}}}"
    return f"$-${text[1:]}" if column.kind != "text" and text != "--" and text.startswith("-") else text


def latex_text(text: str) -> str:
    line = re.sub("-(?=-)", "-\u200c", " ".join(text.split()))
    return line.translate(LATEX).replace("$\\phi$\N{COMBINING TILDE}", r"$\tilde\phi$")
