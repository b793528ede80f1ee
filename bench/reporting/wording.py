"""How the report writes numbers and names its quantities."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bench.metrics import Metric

OUTCOMES = {"ratio": "‖∇F‖₁ ratio", "speedup": "speed-up"}
HYPOTHESES = {
    "h1": "across workloads, AdaGrad's lead over SGD rises with the predicted ratio",
    "h2": "where a basis moves one workload's prediction more than the others', it moves that lead more too",
    "h3": "the sparser the noise, the further AdaGrad is ahead of AdaGrad-Norm",
}
ABSENT = "–"
BOUND = "A speed-up after ≥ or ≤ is only a bound: on some seed, one side was defeated or reached the loss at once."


def number(value: float | None) -> str:
    """Three significant figures."""
    if value is None or math.isnan(value):
        return ABSENT
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if 999.5 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    return f"{value:#.3g}".removesuffix(".").replace("e-0", "e-").replace("e+0", "e+") if value else "0"


def rounded(value: float) -> str:
    """Two significant figures, for a positive estimate whose interval warrants no more."""
    value = float(f"{value:.2g}")
    return f"{value:,.0f}" if value >= 10 else f"{value:#.2g}"


def interval(value: float, low: float, high: float, bound: object = "") -> str:
    """`bound` is "lower" or "upper" if the value is only such a bound. An outright defeat needs no sign."""
    if math.isnan(value):
        return ABSENT
    sign = {"lower": "≥", "upper": "≤"}.get(str(bound), "") if 0 < value < math.inf else ""
    return f"{sign}{number(value)} [{number(low)}, {number(high)}]"


def measured_outcomes(table: Any) -> dict[str, str]:
    """The OUTCOMES that a table of comparisons holds. Without ∇F, only a defeat on every seed has a ratio."""
    skipped = table["ratio"].isna().any() and not (table["ratio_low"] < table["ratio_high"]).any()
    return {name: label for name, label in OUTCOMES.items() if name != "ratio" or not skipped}


def has_geometry(columns: Iterable[str]) -> bool:
    """Whether noise or curvature was measured. Without them there is no prediction, and its assumptions are idle."""
    return any(key.startswith(("noise/", "curvature/")) for key in columns)


def capitalised(label: str) -> str:
    """For a title. A symbol such as λ, or a user's key such as test/mae, stays as it is."""
    first = label.partition(" ")[0]
    return label[0].upper() + label[1:] if first.isascii() and first.replace("-", "").isalpha() else label


def score_name(metric: Metric) -> str:
    """In words, for a paper: "training loss", "test accuracy" or "test mae"."""
    return metric.label.removesuffix(" F").replace("test/", "test ").replace("validation/", "validation ")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def revisions(verdict: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """For each older protocol under which a study once had tables: where those are, and what has changed."""
    for earlier in verdict.get("earlier", ()):
        changed = [
            f"{test['hypothesis'].upper()} for the {OUTCOMES[test['outcome']]}, under the {test['rule']} rule, was "
            f"{test['before']} and is now {test['after']}."
            for test in earlier["changed_verdicts"]
        ]
        effect = f"and with them {counted(len(changed), 'verdict')}" if changed else "but no verdict has"
        summary = (
            f"The rules have changed since this study was first reported, {effect}."
            f" Its results under protocol {earlier['protocol_version']} are kept in {earlier['folder']}."
        )
        yield summary, [*earlier["changes"], *changed]
