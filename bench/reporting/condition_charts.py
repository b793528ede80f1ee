"""The panels of each condition of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench import metrics
from bench.config.settings import digest
from bench.metrics import EVALUATIONS
from bench.reporting import geometry_charts as geometry
from bench.reporting.drawing import Panels
from bench.reporting.line_chart import Chart, draw
from bench.reporting.optimizer_charts import ConditionCharts
from bench.reporting.style import render_pages, styled
from bench.reporting.wording import capitalised
from bench.results.run import Profile
from bench.results.study import Study

PATH_TABLES = ("geometry", "profiles", "layers")
# The baseline's path leaves these panels out. The fresh runs show how training went.
NOT_ALONG_THE_PATH = (metrics.LOSS, metrics.ACCURACY, metrics.NORMS)


@dataclass(frozen=True)
class ConditionPanels:
    """All that one condition's panels show."""

    name: str
    baseline: str
    suspect: str
    charts: Sequence[Chart]
    tables: Sequence[pd.DataFrame]  # its rows of each of PATH_TABLES
    fingerprint: str  # of all of the above


def condition_panels(study: Study, conditions: Mapping[str, ConditionCharts]) -> list[ConditionPanels]:
    baseline, tables = study.manifest["baseline"], [getattr(study, name) for name in PATH_TABLES]
    places = [table.groupby("condition", sort=False).indices for table in tables]
    hashes = [pd.util.hash_pandas_object(table, index=False).to_numpy() for table in tables]
    labels = [repr(replace(metric, formula=None)) for metric in metrics.METRICS]
    found = []
    for name, condition in conditions.items():
        rows = [np.asarray(own.get(name, []), int) for own in places]
        own = [table.iloc[kept] for table, kept in zip(tables, rows, strict=True)]
        contents = [[*table, *each[kept].tolist()] for table, each, kept in zip(tables, hashes, rows, strict=True)]
        charts, runs = _charts(condition, study.manifest["protocol"]["rules"]), condition.outcomes
        suspect = ", ".join(dict.fromkeys(runs["optimizer"][runs["status"] == "suspect"]))
        fingerprint = digest([name, baseline, suspect, repr(charts), labels, contents])
        found.append(ConditionPanels(name, baseline, suspect, charts, own, fingerprint))
    return found


def conditions_pdf(conditions: Sequence[ConditionPanels]) -> bytes:
    with styled():
        panels = Panels()
        return render_pages(condition_figure(condition, panels, condition.name) for condition in conditions)


def condition_figure(condition: ConditionPanels, panels: Panels, title: str = "") -> Figure:
    """It replaces what `panels` held."""
    path, profiles, layers = condition.tables
    panels.clear()
    for chart in condition.charts:
        draw(chart, panels.add(chart.title))
    without = [*NOT_ALONG_THE_PATH, *(score.panel for score in metrics.scores(path.columns))]
    along = path.drop(columns=["condition", "seed", EVALUATIONS], errors="ignore")
    geometry.over_time(panels, along, without, f" along {condition.baseline}'s path")
    geometry.sorted_sizes(panels, _profiles(profiles))
    geometry.by_layer(panels, layers)
    return panels.arranged(title, condition.suspect and f"Suspect, from a faulty release: {condition.suspect}")


def _charts(condition: ConditionCharts, rules: Sequence[str]) -> list[Chart]:
    """The curves on validation data are left out, since they are much like those on test data."""
    tuning = [replace(condition.sensitivity(rule), title=f"Tuning by the {rule} rule") for rule in rules]
    tested = {key.replace("test/", "validation/") for key in condition.followed if key.startswith("test/")}
    curves = [
        replace(chart, title=capitalised(metric.label), y=replace(chart.y, label=""))
        for metric in metrics.shown(key for key in condition.followed if key not in tested)
        for chart in [condition.over_training(metric.key, other_rules=True)]
    ]
    return [*(chart for chart in tuning if chart.lines), *curves]


def _profiles(table: pd.DataFrame) -> geometry.Profiles:
    columns = [table[name].to_numpy() for name in ("rank", "value", "share")]
    places = table.groupby(["vector", "step"], sort=False).indices
    return {key: Profile(*(column[rows] for column in columns)) for key, rows in places.items()}  # type: ignore[misc]
