"""The figures of a paper that compares optimizers, with their names and captions. The page and W&B show the same."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bench.reporting.line_chart import Chart
from bench.reporting.optimizer_charts import ConditionCharts, performance_profile, sweeps
from bench.reporting.question import is_ranked, question
from bench.results.study import Study

MOST_DRAWN = 64  # conditions. With more, their own charts would take minutes, and make the page too large to open
MOST_ASIDE = 12  # the same, in a study that asks about the paper or its predictors, and not which optimizer is best
STEM = 60  # letters of a condition's name in a file's


@dataclass(frozen=True)
class Family:
    """Charts of one kind, by the stems of their files."""

    stem: str
    title: str
    caption: str
    charts: dict[str, Chart]


def families(study: Study, conditions: Mapping[str, ConditionCharts]) -> list[Family]:
    if not (conditions and is_ranked(study)):
        return []
    limit, protocol = MOST_DRAWN if question(study) == "ranking" else MOST_ASIDE, study.manifest["protocol"]
    each = list(conditions.values()) if len(conditions) <= limit else []
    seeds, swept = len(protocol["comparison_seeds"]), list(sweeps(conditions))
    bands = (
        f"Each line is the median of {seeds} seeds at the chosen settings, in a band from the least to the greatest."
    )
    tested = [own for own in each if own.reported != "loss" and own.reported in own.followed]
    budgets = (own.expected_best() for own in each)
    found = [
        _family(
            "training-curves",
            "Training curves",
            f"The training loss. {bands}",
            (own.over_training("loss") for own in each),
        ),
        _family(
            "test-curves",
            "Test curves",
            f"The held-out metric during training. {bands}",
            (own.over_training(own.reported) for own in tested),
        ),
        _family(
            "step-size-sensitivity",
            "Sensitivity to the step size",
            "Each trial's result on the tuning seeds against its step size. A ring marks the choice"
            + (", which the confirming seeds decided." if protocol.get("confirming_seeds") else "."),
            (own.sensitivity(own.rule) for own in each),
        ),
        _family(
            "tuning-budget",
            "Expected best result against tuning budget",
            "The best result on the tuning seeds to expect of so many trials, drawn at random from those that ran.",
            (chart for chart in budgets if any(len(line.x) > 1 for line in chart.lines)),
        ),
        _family(
            "performance-profile",
            "Performance profile",
            "The share of the conditions in which an optimizer reaches the target within a factor of the fewest "
            "gradient evaluations that any needs. A condition's target is the median of the optimizers' best results, "
            "so about half of them never reach it. Higher is better.",
            [performance_profile(study)],
            named=False,
        ),
        *(
            _family(
                f"sweep-{_stem(key)}",
                f"Results against {key}",
                f"The result at the last step against {key}, tuned anew for each value: the mean of {seeds} seeds, in "
                "a band of one standard deviation.",
                [chart for own, chart in swept if own == key][:limit],
            )
            for key in dict.fromkeys(key for key, _ in swept)
        ),
    ]
    return [family for family in found if family.charts]


def _family(stem: str, title: str, caption: str, charts: Iterable[Chart], named: bool = True) -> Family:
    found: dict[str, Chart] = {}
    for chart in (chart for chart in charts if chart.lines):
        name = f"{stem}-{_stem(chart.title)}".rstrip("-") if named else stem
        while name in found:
            name += f"-{len(found) + 1}"
        found[name] = chart
    roles = {line.role for chart in found.values() for line in chart.lines}
    if "other trials" in roles:
        caption += (
            " Other settings vary too: a line joins the best trials at or near each step size, and the rest are pale."
        )
    if "diverged" in roles:
        caption += " A cross on the frame is a run that diverged."
    if any(chart.higher is not None and chart.share < 1 for chart in found.values()):
        caption += " The worst values lie beyond the frame."
    return Family(stem, title, caption, found)


def _stem(name: str) -> str:
    """Safe for LaTeX, for a link, and where file names ignore case."""
    return re.sub("[^a-z0-9_]+", "-", name.lower())[:STEM].strip("-")
