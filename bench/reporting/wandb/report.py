"""The W&B Report of a study, or of a folder of runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import wandb
from wandb_workspaces.reports import v2

from bench.metrics import METRICS, Metric, metric, shown
from bench.reporting.answer import answer
from bench.reporting.comparison_charts import ranking_caption
from bench.reporting.question import bears_on_the_paper, question
from bench.reporting.results_table import results_table
from bench.reporting.wandb.contents import RANKING_FIGURE, Contents, RunView
from bench.reporting.wording import OUTCOMES
from bench.results.study import Study
from bench.results.uploads import Destination, Receipt

wr: Any = v2  # it exports its names in a way that type checkers cannot follow
WIDTH, HEIGHT, COLUMNS = 24, 8, 3  # of a row of panels: its size in W&B's units, and the most panels in it
BAND = "in a band from the least to the greatest."
HEADLINE = (
    "Step sizes are tuned for the final loss. Above 0, the optimizer is ahead of the baseline, and 1 is a factor "
    "of two. The prediction is a ratio of bounds. A defeat on every seed has no finite figure: see the table."
)
DIALS = (
    "The charts show constructed problems, with a line for each network. Above 0, AdaGrad is ahead of SGD, and 1 is a "
    "factor of two. Each outcome has the step sizes that were tuned for it. The table of conditions says which "
    "speed-ups are only bounds, and has the other dials. Conditions with extra coordinates have no curves below."
)


def save_report(contents: Contents, receipt: Receipt, destination: Destination) -> str:
    """Create the Report, or replace the one that `receipt` stands for. Returns its address."""
    if contents.study:
        title, blocks = f"Study {contents.study.manifest['name']}", list(_of_study(contents.study, contents))
    else:
        title = contents.views[0].name if len(contents.views) == 1 else f"{len(contents.views)} runs"
        text = f"Runs that differ only in their seed are one line, their median, {BAND}"
        blocks = [wr.H1("Curves"), wr.P(text), _curves({"runs": contents.views}, "group")]
    receipt.save()
    report = wr.Report(
        project=destination.project,
        entity=destination.entity,
        title=title[:128],
        description=f"Written by bench.report, which replaces it on each upload. {receipt.id}",
        blocks=blocks,
        width="fluid",
    )
    # The server's list, not only our receipt: the Report may have been deleted, or saved just before a kill.
    known = receipt.copy_for(destination, "")
    for saved in wandb.Api().reports(f"{destination.entity}/{destination.project}"):
        if receipt.id in (saved.description or "") or (known and known.address.endswith(f"--{saved.id}")):
            report.id = saved.id
            break
    report.save()
    report.title = "report"  # the address has the title unescaped, and W&B reads only the id after it
    receipt.note_online(destination, "", report.url)
    return report.url


def _of_study(study: Study, contents: Contents) -> Iterator[Any]:
    """Paragraphs, not Markdown, so that the user's names stay text."""
    overview, by_id = contents.views[-1], {view.receipt.id: view for view in contents.views}
    own, rule = {overview.group: [overview]}, study.verdict["headline"]
    charts = {name: chart for name, table in overview.tables.items() if (chart := _chart(name, table))}
    path = [charts.pop(name) for name in list(charts) if name.startswith("path/")]

    def tables(*names: str) -> list[Sequence[Any]]:
        return [[wr.WeavePanelSummaryTable(table_name=name)] for name in names if len(overview.tables.get(name, ()))]

    def pictures(names: Iterable[str]) -> list[Sequence[Any]]:
        return _rows([wr.MediaBrowser(media_keys=[name], num_columns=1) for name in names])

    ranking, compared = [], []
    if "results" in overview.tables and (results := results_table(study)):
        ranking = [wr.H1("Ranking"), wr.P(results.caption.replace("Bold marks", "A star marks"))]
        ranking += [_grid(own, tables("results", "ranking"))]
        if RANKING_FIGURE in overview.figures:
            ranking += [wr.P(ranking_caption(study, rule)), _grid(own, pictures([RANKING_FIGURE]))]
        for family in contents.families:
            ranking += [wr.H1(family.title), wr.P(family.caption), _grid(own, pictures(family.charts))]
    if rows := [*_rows(list(charts.values())), *tables("dials", "conditions", "pairs")]:
        predicted = [wr.H1("Predicted and measured"), wr.P(DIALS if len(study.dials) else HEADLINE)]
        compared = [*(predicted if bears_on_the_paper(study) else [wr.H1("Against the baseline")]), _grid(own, rows)]
    yield from (wr.H1("The answer"), *map(wr.P, answer(study)))
    yield from [*ranking, *compared] if question(study) == "ranking" else [*compared, *ranking]
    if len(study.tuning):
        yield from (wr.H1("Tuning"), wr.P("Each optimizer's budget, and every setting that was tried."))
        yield _grid(own, tables("budgets", "tuning"))
    if path:
        yield from (wr.H1("Along the baseline's path"), _grid(own, _rows(path)))
    yield wr.H1("Curves")
    yield wr.P(f"Each line is the median of an optimizer's fresh seeds, {BAND} They are tuned by the {rule} rule.")
    # Runs are named by id, which leaves out those that an earlier state of the study had chosen.
    outcomes = overview.tables["outcomes"]
    outcomes = outcomes[(outcomes["rule"] == rule) & (outcomes["wandb_run"] != "")]
    for condition, table in (groups := outcomes.groupby("condition", sort=False)):
        arms = table.groupby("optimizer", sort=False)["wandb_run"]
        grid = _curves({str(optimizer): [by_id[key] for key in ids] for optimizer, ids in arms}, "config.optimizer")
        yield from [wr.H2(condition, collapsed_blocks=[grid])] if len(groups) > 6 else [wr.H1(condition), grid]


def _chart(name: str, table: pd.DataFrame) -> Any:
    """One of W&B's preset charts for a table of the overview, or None for a table that is shown as it is."""
    if name.startswith("headline_"):
        preset, title = "scatter", f"Measured {OUTCOMES[name.removeprefix('headline_')]} against the prediction"
        fields = {"x": table.columns[1], "y": table.columns[2]}
    elif name == "unpredicted":
        preset, title = "bar", "Speed-up where the paper predicts nothing"
        fields = {"label": "condition", "value": table.columns[1]}
    elif name.startswith("dial/"):
        preset, title = "lineseries", f"The {name.split('/')[1]} dial: {table.columns[1]}"
        fields = {"step": table.columns[0], "lineKey": "network", "lineVal": table.columns[1]}
    elif name.startswith("path/"):
        preset, title = "lineseries", metric(name.removeprefix("path/")).label
        fields = {"step": "step", "lineKey": "run", "lineVal": "value"}
    else:
        return None
    query, words = {"summaryTable": {"tableKey": name}}, {"title": title, "xname": fields.get("step", "step")}
    return wr.CustomChart(query=query, chart_name=f"wandb/{preset}/v0", chart_fields=fields, chart_strings=words)


def _curves(sets: Mapping[str, Sequence[RunView]], grouped_by: str) -> Any:
    """A plot for each column that was measured, and one for each family of columns, such as λ of every layer."""
    views = [view for each in sets.values() for view in each]
    values = pd.concat(view.run.metrics for view in views if view.run).dropna(axis="columns", how="all")
    families = {entry.key.removesuffix("*") for entry in METRICS if entry.key.endswith("/*")}
    plots: dict[str, list[Metric]] = {}
    for entry in shown(values.columns):
        plots.setdefault(entry.panel if entry.key.startswith(tuple(families)) else entry.key, []).append(entry)
    panels = [
        wr.LinePlot(
            title=title,
            x="step",
            y=[entry.key for entry in entries],
            log_y=all(entry.is_log(values[entry.key]) for entry in entries),
            groupby_aggfunc="median",
            groupby_rangefunc="minmax",
            max_runs_to_show=max(10, len(views)),  # W&B's default is ten, and it drops the rest without a word
        )
        for title, entries in plots.items()
    ]
    return _grid(sets, _rows(panels), grouped_by)


def _rows(panels: Sequence[Any]) -> list[Sequence[Any]]:
    return [panels[start : start + COLUMNS] for start in range(0, len(panels), COLUMNS)]


def _grid(sets: Mapping[str, Sequence[RunView]], rows: Sequence[Sequence[Any]], grouped_by: str = "") -> Any:
    for level, row in enumerate(rows):
        for place, panel in enumerate(row):
            panel.layout = wr.Layout(x=place * WIDTH // len(row), y=level * HEIGHT, w=WIDTH // len(row), h=HEIGHT)
    ids = {name: [view.receipt.id for view in each] for name, each in sets.items()}
    groups = [grouped_by] if grouped_by else []
    runsets = [wr.Runset(name=name, filters=f"ID in {each!r}", groupby=groups) for name, each in ids.items()]
    return wr.PanelGrid(runsets=runsets, panels=[panel for row in rows for panel in row], hide_run_sets=not grouped_by)
