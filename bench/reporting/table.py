"""A table of the report, for the page, for CSV and for LaTeX."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bench.reporting.wording import ABSENT, interval, number

Row = Mapping[str, Any]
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
        """A tabular for `\\input`, or a longtable. It needs booktabs."""
        columns, kind = self.shown, "longtable" if len(self.rows) > LONG else "tabular"
        header, *body = (
            " & ".join(map(latex_text, cells)) + r" \\"
            for cells in [[c.header for c in columns], *([c.text(row) for c in columns] for row in self.rows)]
        )
        alignment = "".join("l" if column.kind == "text" else "r" for column in columns)
        head = [r"\toprule", header, r"\midrule", *[r"\endhead"] * (kind == "longtable")]
        lines = [f"% {latex_text(self.caption)}", rf"\begin{{{kind}}}{{{alignment}}}", *head, *body]
        return "\n".join([*lines, r"\bottomrule", rf"\end{{{kind}}}", ""])


def latex_text(text: str) -> str:
    line = re.sub("-(?=-)", "-\u200c", " ".join(text.split()))
    return line.translate(LATEX).replace("$\\phi$\N{COMBINING TILDE}", r"$\tilde\phi$")
