"""The report's part on how well each predictor foretells the outcomes. docs/predictors.md defines the scores."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bench import metrics
from bench.reporting.document import Captioned
from bench.reporting.drawing import HOLLOW, LARGE, POINTS, Panels, bar, fit, name_rows, plot
from bench.reporting.style import BLUE, MUTED, VERMILION, Look
from bench.reporting.table import Column, Table
from bench.reporting.wording import OUTCOMES, counted, interval, listed, number

BASELINES = {"constant": "a constant", "is_text": "is it text?", "race": "a short race"}
LOOKS: dict[str, Look] = {
    "predicts": {"color": BLUE, "marker": "o"},
    "reversed": {"color": VERMILION, "marker": "X"},
    "not shown": {"color": MUTED, "marker": "o", **HOLLOW},
}
NAME = Column("name", "predictor", "text")
SCORES = [
    Column("verdict", "verdict", "text"),
    Column("error", "error"),
    Column("over_constant", "less a constant's", "difference"),
    Column("correlation", "rank correlation", "difference"),
    Column("p_holm", "corrected p"),
    Column("cost", "cost in runs"),
]
AGAINST_BASELINES = [
    Column("beaten", "beats", "text"),
    Column("over_is_text", "error less text's", "difference"),
    Column("over_race", "error less the race's", "difference"),
    Column("unfitted", "unfitted error"),
]


def sentences(scores: pd.DataFrame) -> Iterator[str]:
    """What predicts the headline's outcome, for each pair of optimizers."""
    names = _names()
    for _, outcome, pairs in list(_by_outcome(scores))[:1]:
        for pair in pairs:
            good = [names.get(row["predictor"], row["predictor"]) for row in pair if row["verdict"] == "predicts"]
            found = f"is predicted by {listed(good)}" if good else "is not shown to follow any predictor"
            yield f"On {_evidence(pair[0])}, the {OUTCOMES[outcome]} of {_sides(pair[0])} {found}."


def tables(scores: pd.DataFrame) -> Iterator[Table]:
    """For each rule, outcome and pair of optimizers in details/predictors.csv, the headline's first."""
    names = _names()
    for index, (rule, outcome, pairs) in enumerate(_by_outcome(scores), 1):
        for place, pair in enumerate(pairs, 1):
            first = pair[0]
            caption = (
                f"The predictors of the {OUTCOMES[outcome]} of {_sides(first)}, tuned by the {rule} rule, on "
                f"{_evidence(first)}. They are ranked by their root-mean-square error in the log outcome on a "
                f"{first['left_out']} that the fit left out, and one helps only if it beats a constant."
            )
            if pd.notna(first["error_low"]):
                caption += " The 95% intervals resample whole datasets."
            if first["bounds"]:
                caption += f" Speed-ups that are only bounds, and count as they stand: {first['bounds']}."
            rows = [
                row | {"name": names.get(row["predictor"], row["predictor"]), "beaten": _beaten(row)} for row in pair
            ]
            stem = "predictors" + f"-{outcome}-{rule}" * (index > 1) + f"-{place}" * (place > 1)
            yield Table(stem, caption, [NAME, *SCORES], rows)
            if any(row["predictor"] in ("is_text", "race") for row in pair):
                caption = (
                    f"The same predictors for {_sides(first)}, against the other baselines: whether the inputs are "
                    "text, and a short race. Below 0 the predictor is better. The unfitted error takes a predictor as "
                    "the outcome itself, and the constant as 1."
                )
                yield Table(f"{stem}-baselines", caption, [NAME, *AGAINST_BASELINES], rows)


def figures(scores: pd.DataFrame) -> Iterator[Captioned]:
    """For the headline's rule and outcome, if the study has enough datasets for intervals."""
    for rule, outcome, pairs in list(_by_outcome(scores))[:1]:
        if pairs := [pair for pair in pairs if len(pair) > 1 and pd.notna(pair[0]["error_low"])]:
            caption = (
                f"Which figure at the start foretells the {OUTCOMES[outcome]}, under the {rule} rule? Each point is a "
                "predictor's error in the log outcome on a dataset that its fit left out, less that of a constant. "
                f"Left of 0 it is better. Bars are 95% intervals that resample whole datasets, and one that "
                "reaches the frame goes on beyond it. A verdict "
                f"also needs a rank correlation that survives Holm's correction. There are {_evidence(pairs[0][0])}."
            )
            yield "predictor-scores", caption, _against_a_constant(pairs)


def _against_a_constant(pairs: list[list[dict[Any, Any]]]) -> Figure:
    names, panels = _names(), Panels((LARGE[0], 0.8 + 0.17 * max(map(len, pairs))))
    every = pd.DataFrame([row for pair in pairs for row in pair])
    span = [every["over_constant_low"].min(), every["over_constant"].max()]  # in view in every panel
    for pair in pairs:
        constant = next(row["error"] for row in pair if row["predictor"] == "constant")
        axes, rows = panels.add(_sides(pair[0])), [row for row in pair if row["predictor"] != "constant"]
        plot(axes, [0, 0], [-1, len(rows)], {"color": MUTED, "linewidth": 0.6})
        plot(axes, span, [0, 0], POINTS)
        for verdict, look in LOOKS.items():
            plot(axes, [], [], look | POINTS, verdict * any(row["verdict"] == verdict for row in rows))
        for place, row in enumerate(rows):
            value, low, high = (row[f"over_constant{end}"] for end in ("", "_low", "_high"))
            look = LOOKS.get(row["verdict"], LOOKS["not shown"]) | POINTS | {"markersize": 4.5}
            bar(axes, [low, high], [place, place], look)
            plot(axes, value, place, look, note=interval(value, low, high))
        fit(axes, "x", "linear", f"error, less a constant's error of {number(constant)}")
        name_rows(axes, [names.get(row["predictor"], row["predictor"]) for row in rows])
    return panels.arranged()


def _by_outcome(scores: pd.DataFrame) -> Iterator[tuple[str, str, list[list[dict[Any, Any]]]]]:
    """Each rule and outcome with its pairs' rows. The speed-up under the loss rule comes first."""
    for rule in sorted(scores["rule"].unique(), key=lambda rule: rule != "loss"):
        for outcome in reversed(OUTCOMES):
            if len(own := scores[(scores["rule"] == rule) & (scores["outcome"] == outcome)]):
                pairs = own.groupby(["baseline", "challenger"], sort=False)
                yield rule, outcome, [rows.to_dict("records") for _, rows in pairs]


def _names() -> dict[str, str]:
    return {each.column: each.label for each in metrics.candidates()} | BASELINES | {"basis": "the basis alone"}


def _sides(row: dict[Any, Any]) -> str:
    return f"{row['challenger']} over {row['baseline']}"


def _evidence(row: dict[Any, Any]) -> str:
    return f"{counted(row['workloads'], 'condition')} of {counted(row['datasets'], 'dataset')}"


def _beaten(row: dict[Any, Any]) -> str:
    """Whatever predicts has beaten the constant."""
    return ", ".join(word for name, word in (("is_text", "text"), ("race", "race")) if name in str(row["beats"]))
