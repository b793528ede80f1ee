"""The table that every paper has: a row for each optimizer, and a column for each condition."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from bench import metrics
from bench.reporting.latex import escaped
from bench.reporting.question import headline, optimizers, short_names
from bench.reporting.table import Row
from bench.reporting.wording import ABSENT, counted, listed, score_name
from bench.results.study import Study

EDGE, DIVERGED = "†", "‡"
MARKS = {
    EDGE: "A chosen value lies at the edge of its range, so a better one may lie beyond.",
    DIVERGED: "A seed diverged, and counts as no better than the untrained model.",
}
WORDS = {
    "diverged": "Diverged means on every seed.",
    "failed": "Failed means that the optimizer stopped with an error.",
    "suspect": "Suspect results come from a faulty release, and are left out.",
}
MOST_DIGITS = 5  # significant ones, of a column's best mean
HEADER = 16  # letters on a line of a header
COLUMN, PAGE = 52, 124  # about the letters that fit across a paper's column, and across its page
MOST_COLUMNS, PAGE_LINES = 12, 48  # of a table on one page


@dataclass(frozen=True)
class Cell:
    value: str
    spread: str = ""
    marks: str = ""
    bold: bool = False

    @property
    def text(self) -> str:
        """Where there is no bold type, a star stands for it."""
        return self.value + f" ± {self.spread}" * bool(self.spread) + "*" * self.bold + self.marks

    def latex(self) -> str:
        """The marks take no room, so that the digits stay aligned."""
        value = rf"\textbf{{{escaped(self.value)}}}" if self.bold else escaped(self.value)
        spread = rf"{{\scriptsize\,$\pm$\,{escaped(self.spread)}}}" * bool(self.spread)
        return value + spread + rf"\rlap{{\textsuperscript{{{escaped(self.marks)}}}}}" * bool(self.marks)


@dataclass(frozen=True)
class Scores:
    """One column, with a cell for each optimizer."""

    name: str
    measure: str  # with its unit and its direction
    cells: Sequence[Cell]

    @property
    def header(self) -> list[str]:
        width = max(HEADER, len(self.name) // 4)
        return [*textwrap.wrap(self.name, width, break_on_hyphens=False), *textwrap.wrap(self.measure, HEADER + 4)]

    @cached_property
    def letters(self) -> int:
        return 2 + max(*(len(line) * 7 // 8 for line in self.header), *(len(cell.text) for cell in self.cells))


@dataclass(frozen=True)
class Results:
    caption: str
    optimizers: Sequence[str]
    columns: Sequence[Scores]
    scores: Sequence[Row]  # of details/scores.csv

    def records(self, figure: str) -> list[Row]:
        """The "mean" or the "sd", unrounded. A cell without a sound result is empty."""
        rows: dict[str, dict[str, object]] = {name: {"optimizer": name} for name in self.optimizers}
        for row in self.scores:
            rows[row["optimizer"]][row["condition"]] = None if row["status"] == "suspect" else row[figure]
        return [*rows.values()]

    def blocks(self) -> list[Sequence[Scores]]:
        """The columns, in the fewest equal groups that each fit across a page."""
        for most in range(MOST_COLUMNS, 0, -1):
            size = math.ceil(len(self.columns) / math.ceil(len(self.columns) / most))
            found = [self.columns[start : start + size] for start in range(0, len(self.columns), size)]
            if max(map(self._letters, found)) <= PAGE:
                break
        return found

    def latex(self) -> str:
        """Floats with the caption. Inside a float of the author's own, it gives the tabulars alone."""
        blocks = self.blocks()
        kind = "table" if len(blocks) == 1 and self._letters(blocks[0]) <= COLUMN else "table*"
        lines = len(self.optimizers) + max(len(column.header) for column in self.columns) + 2
        together, floats = max(1, PAGE_LINES // lines), []
        for start in range(0, len(blocks), together):
            caption = r"Table~\ref{tab:results}, continued." if start else escaped(self.caption)
            label = "tab:results" + f"-{start}" * bool(start)
            body = "\\par\\medskip\n".join(map(self._tabular, blocks[start : start + together]))
            floats.append(rf"\benchtable{{\caption{{{caption}}}\label{{{label}}}}}{{%" + f"\n{body}}}%")
        return "\n".join(
            [
                r"% It needs booktabs. Outside a float it makes its own, with a caption. Inside one, it is a tabular.",
                r"\ifcsname @captype\endcsname \long\def\benchtable#1#2{#2}%",
                rf"\else \long\def\benchtable#1#2{{\begin{{{kind}}}[tp]\centering#1\medskip#2\end{{{kind}}}}}\fi",
                r"% With graphicx, it shrinks if it would not fit.",
                r"\def\benchfit#1{{\footnotesize\setlength{\tabcolsep}{5pt}\sbox0{#1}\ifdim\wd0>\linewidth",
                r"  \ifdefined\resizebox \sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0}}%",
                *floats,
                "",
            ]
        )

    def _letters(self, columns: Sequence[Scores]) -> int:
        return max(9, *map(len, self.optimizers)) + sum(column.letters for column in columns)

    def _tabular(self, columns: Sequence[Scores]) -> str:
        def stacked(lines: Sequence[str]) -> str:
            return r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(map(escaped, lines)) + r"\end{tabular}"

        header = ["optimizer", *(stacked(column.header) for column in columns)]
        rows = [
            [escaped(name), *(column.cells[place].latex() for column in columns)]
            for place, name in enumerate(self.optimizers)
        ]
        first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
        opening = rf"\benchfit{{\begin{{tabular}}{{@{{}}l{'r' * len(columns)}}}"
        return "\n".join([opening, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}}"])


def results_table(study: Study) -> Results | None:
    """None until a condition is finished."""
    if not (scores := headline(study, study.results).to_dict("records")):
        return None
    names, short = optimizers(study), short_names(study)
    by_condition: dict[str, dict[str, Row]] = {}
    for row in scores:
        by_condition.setdefault(row["condition"], {})[row["optimizer"]] = row
    columns = [_column(short[name], [rows[each] for each in names]) for name, rows in by_condition.items()]
    ranks = {row["optimizer"]: row for row in headline(study, study.ranking).to_dict("records")}
    by_held_out = any(row["by"] == "held_out" for row in ranks.values())
    caption = " ".join(_caption(study, [cell for column in columns for cell in column.cells], by_held_out))
    if by_held_out and len(columns) > 1:
        cells = [Cell(f"{ranks[name]['mean_rank']:.1f}" if name in ranks else ABSENT) for name in names]
        columns.append(Scores("mean", "rank ↓", cells))
    return Results(caption, names, columns, scores)


def budget_in_words(study: Study) -> str:
    """How many trials each optimizer had, in a sentence."""
    tuned = headline(study, study.results).dropna(subset="trials")
    if tuned.empty:
        return "No optimizer finished its tuning."
    least, most = (int(tuned["trials"].agg(end)) for end in ("min", "max"))
    if not most:
        return "No optimizer was tuned: each had one given setting."
    how = "of quasi-random search" if study.manifest["protocol"].get("budget") else "on a grid"
    if study.verdict["equal_budgets"]:
        count = counted(most, "trial") if least == most else f"as many trials as the others, from {least} to {most},"
        return f"Each optimizer had {count} {how} in each condition."
    trials = tuned.groupby("condition", sort=False)["trials"]
    worst = tuned[tuned["condition"] == (trials.max() / trials.min()).idxmax()].sort_values("trials", kind="stable")
    few, many = worst.iloc[0], worst.iloc[-1]
    return (
        f"The tuning budgets are unequal: optimizers had from {least} to {most} trials {how} in a condition. In "
        f"{short_names(study)[few['condition']]}, {many['optimizer']} had {many['trials']:.0f} and {few['optimizer']} "
        f"{few['trials']:.0f}."
    )


def _caption(study: Study, cells: Sequence[Cell], by_held_out: bool) -> Iterator[str]:
    protocol = study.manifest["protocol"]
    seeds, confirming = len(protocol["comparison_seeds"]), len(protocol.get("confirming_seeds", ()))
    yield f"Results at the last step: the mean ± standard deviation over {seeds} seeds that tuning did not use."
    yield budget_in_words(study)
    steps = [f"A trial ran on {counted(len(protocol['tuning_seeds']), 'seed')}"]
    steps += [f"the leading ones on {confirming} more"] * bool(confirming)
    data = "on validation data" if study.verdict["headline"] == "validation" else "in training loss"
    if len(study.tuning):
        yield f"{listed(steps)}, and the best {data} was chosen."
    yield (
        "Bold marks the best of a column, and those that a paired t test does not show to be worse (5% level, with "
        "Holm's correction)."
    )
    if len(study.ranking):
        yield f"Rows are in order of {'mean rank' if by_held_out else 'how fast the training loss falls'}."
    for name, cost in headline(study, study.results).groupby("optimizer")["gradients_per_step"].mean().items():
        if cost > 1.005:
            yield f"A step of {name} takes {cost:.3g} gradient evaluations."
    yield from (f"{mark} {text}" for mark, text in MARKS.items() if any(mark in cell.marks for cell in cells))
    yield from (text for word, text in WORDS.items() if any(cell.value == word for cell in cells))


def _column(name: str, rows: Sequence[Row]) -> Scores:
    measured = next((row for row in rows if row["status"] != "failed"), None)
    if not measured:
        return Scores(name, "", [Cell("failed")] * len(rows))
    metric = metrics.metric(measured["metric"])
    scale, sign = 100 if metric.scale == "percent" else 1, -1 if measured["higher"] else 1
    sound = [row for row in rows if row["status"] in ("finished", "diverged") and math.isfinite(row["mean"])]
    better = sorted(sound, key=lambda row: (row["diverged"], sign * row["mean"]))[: (len(sound) + 1) // 2]
    places = decimals([scale * row["mean"] for row in better], [scale * row["sd"] for row in better])
    label = score_name(metric).replace(" accuracy", " acc.")
    measure = f"{label}{' (%)' * (scale > 1)} {'↑' if measured['higher'] else '↓'}"
    return Scores(name, measure, [_cell(row, scale, places) for row in rows])


def decimals(means: Sequence[float], spreads: Sequence[float]) -> int:
    """The places that show the usual spread to one digit, or to two if it starts with 1 or 2."""
    size = next((abs(mean) for mean in means if mean), 1.0)
    spread = median([spread for spread in spreads if spread > 0] or [size / 100])
    wanted = -math.floor(math.log10(spread / 3))
    return max(0, min(wanted, MOST_DIGITS - 1 - math.floor(math.log10(size))))


def _cell(row: Row, scale: float, places: int) -> Cell:
    if row["status"] in ("failed", "suspect") or not math.isfinite(row["mean"]):
        return Cell(row["status"])
    mean, spread = scale * row["mean"], scale * row["sd"]
    if abs(mean) >= 1e5 or (mean and abs(mean) < 1e-3) or places > 6:
        texts = [_scientific(mean, 2), _scientific(spread, 0)]
    else:
        places = max(places, 1 - math.floor(math.log10(abs(mean)))) if mean else places  # at least two digits
        texts = [f"{mean:.{places}f}", f"{spread:.{places}f}"]
    marks = EDGE * bool(row["edges"]) + DIVERGED * bool(row["diverged"])
    return Cell(re.sub("^-", "−", texts[0]), texts[1], marks, bool(row["tied"]))


def _scientific(value: float, places: int) -> str:
    return re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", f"{value:.{places}e}") if value else "0"
