"""Which W&B runs a study or a folder of runs becomes, with all that is private left out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bench.config.settings import digest
from bench.errors import InputError
from bench.metrics import Detail, shown
from bench.reporting import comparison_charts, study_tables
from bench.reporting.dial_findings import SYMBOLS, headlines
from bench.reporting.line_chart import chart_figure
from bench.reporting.optimizer_charts import condition_charts
from bench.reporting.paper_figures import Family, families
from bench.reporting.question import bears_on_the_paper, has_hypotheses, is_ranked
from bench.reporting.results_table import results_table
from bench.reporting.wandb.privacy import private_config, private_study, private_text
from bench.reporting.wording import OUTCOMES, measured_outcomes
from bench.results.dials import pair_of
from bench.results.run import Run, find_runs
from bench.results.run_folder import METRICS, RunFolder
from bench.results.study import Study, load_study
from bench.results.study_folder import StudyFolder
from bench.results.uploads import STUDY_RECEIPT, Copy, Destination, Histogram, Receipt, histograms, version_of

SUMMARY = ("status", "d", "sigma_exact", "seconds_per_step", "identity")  # not the notes, which name files and labels
RANKING_FIGURE = "ranking-figure"


@dataclass(frozen=True)
class RunView:
    """What one W&B run shows: a stored run, or a study's tables."""

    receipt: Receipt
    version: str  # it changes when the results do
    name: str
    group: str
    job_type: str
    config: dict[str, Any]
    summary: dict[str, Any]
    run: Run | None = None
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: dict[str, Callable[[], Figure]] = field(default_factory=dict)  # each is drawn only if it is sent

    def copy_in(self, destination: Destination) -> Copy | None:
        return self.receipt.copy_for(destination, self.version)

    def history(self, first: int) -> Iterator[tuple[int, dict[str, float], dict[str, Histogram]]]:
        """Each measured step from `first` on, with its row and its histograms."""
        if not self.run or not (self.run.folder / METRICS).exists():
            return
        rows, kept = RunFolder(self.run.folder).rows(), self.run.vector_steps
        live = self.receipt.all_histograms()  # after the rows, since a step's are written before its row
        for step, row in ((int(row["step"]), row) for row in rows if row["step"] >= first):
            yield step, row, live.get(step) or (histograms(vars(self.run.vectors(step))) if step in kept else {})


@dataclass(frozen=True)
class Contents:
    views: list[RunView]  # a study's overview comes last
    left_out: int  # runs that are unfinished or suspect, or whose folders are gone
    study: Study | None = None
    families: list[Family] = field(default_factory=list)


def contents_of(folder: Path) -> Contents:
    if StudyFolder(folder).exists:
        return _of_study(private_study(load_study(folder)))
    found = find_runs(folder)
    if not (views := [view_of(run) for run in found if run.summary and not run.fault]):
        raise InputError(f"{folder} holds no run to send to W&B: each is unfinished or suspect.")
    return Contents(views, len(found) - len(views))


def view_of(run: Run) -> RunView:
    """Runs of the same code that differ only in their seed form a group."""
    facts, config, receipt = run.summary or {}, private_config(run.config), Receipt.of_run(RunFolder(run.folder))
    summary = {key: facts[key] for key in SUMMARY if facts.get(key) is not None}
    summary["broken_assumptions"] = [private_text(text) for text in facts.get("broken_assumptions", [])]
    name = group = f"run {receipt.id[:6]}"  # the callbacks, in someone's own Trainer, know no more
    if choices := config.get("choices"):
        words = [config["problem"]["_target_"]] if "problem" in choices else [choices["model"], choices["data"]]
        words += [choices["optim"], choices["basis"] if choices["basis"] != "plain" else ""]
        words += [f"lr{lr:g}" if (lr := config["optim"]["lr"]) else ""]
        group = "-".join([*filter(None, words), digest([config | {"seed": None}, run.code])[:4]])
        name = f"{group}-seed{config['seed']}"
    return RunView(receipt, version_of(RunFolder(run.folder)), name, group, "train", config, summary, run)


def _of_study(study: Study) -> Contents:
    """A run that several rules or optimizers chose is sent once.

    A run with extra coordinates is not sent: its folder holds the network alone, and so not the figures compared.
    """
    named = study.outcomes.reindex(columns=["folder", "condition", "workload", "optimizer", "seed", "status"])
    extended = [condition["name"] for condition in study.manifest["conditions"] if condition.get("extra")]
    named["folder"] = named["folder"].mask(named["condition"].isin(extended), "")
    rows = [row for row in named.drop_duplicates("folder").to_dict("records") if row["folder"]]
    sound = [row for row in rows if row["status"] != "suspect" and RunFolder(study.folder / row["folder"]).done]
    views = {row["folder"]: _comparison(study, row) for row in sound}
    ids = named["folder"].map(lambda folder: views[folder].receipt.id if folder in views else "")
    outcomes = study.outcomes.drop(columns="folder", errors="ignore").assign(wandb_run=ids)
    drawn = families(study, condition_charts(study))
    return Contents([*views.values(), _overview(study, outcomes, drawn)], len(rows) - len(views), study, drawn)


def _comparison(study: Study, row: dict[Any, Any]) -> RunView:
    view = view_of(study.run(row["folder"]))
    labels = {"study": study.manifest["name"]} | {key: row[key] for key in ("condition", "workload", "optimizer")}
    name, group = (
        f"{row['condition']}: {row['optimizer']}, seed {row['seed']}",
        f"{labels['study']}: {row['condition']}",
    )
    return replace(view, name=name, group=group, job_type=row["optimizer"], config=view.config | labels)


def _overview(study: Study, outcomes: pd.DataFrame, drawn: list[Family]) -> RunView:
    """One run holds the tables, in its summary, where a study that has grown replaces them. It logs the figures."""
    tables = {"conditions": study.conditions, "tuning": study.tuning, "outcomes": outcomes}
    tables |= {"ranking": study.ranking} if is_ranked(study) else {}
    plotted = _dials(study) if len(study.dials) else _plotted(study) if bears_on_the_paper(study) else ()
    others = ("pairs", study.pairs), *_results(study), *plotted, *_path(study)
    tables |= {name: table for name, table in others if len(table)}
    charts = {stem: chart for family in drawn for stem, chart in family.charts.items()}
    figures: dict[str, Callable[[], Figure]] = {stem: partial(chart_figure, chart) for stem, chart in charts.items()}
    if is_ranked(study) and (ranking := comparison_charts.ranking_figure(study, study.verdict["headline"])):
        figures[RANKING_FIGURE] = ranking
    verdicts, name = _verdicts(study), study.manifest["name"]
    version = digest([verdicts, {key: table.to_csv() for key, table in tables.items()}, repr(charts)])
    about = Receipt.at(study.folder / STUDY_RECEIPT), version, f"{name}: overview", name, "overview", {"study": name}
    return RunView(*about, verdicts, tables=tables, figures=figures)


def _results(study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    """The paper's table as it is printed, the numbers behind it, and each optimizer's budget."""
    if is_ranked(study) and (table := results_table(study)):
        cells = {f"{column.name}: {column.measure}": [cell.text for cell in column.cells] for column in table.columns}
        yield "results", pd.DataFrame({"optimizer": table.optimizers, **cells})
        yield "scores", study.results
        yield "budgets", pd.DataFrame(study_tables.budgets(study).records())


def _verdicts(study: Study) -> dict[str, str]:
    if len(study.dials):
        rows = headlines(study.dials).to_dict("records")
        return {f"{row['dial']}/{row['version']}/{row['outcome']}": row["verdict"] for row in rows if row["verdict"]}
    outcomes = measured_outcomes(study.conditions) if has_hypotheses(study) and bears_on_the_paper(study) else {}
    return {f"{name}/{key}": study.verdict[name][key]["verdict"] for name in ("h1", "h2", "h3") for key in outcomes}


def _log2(figures: pd.DataFrame) -> pd.DataFrame:
    """W&B's preset charts have linear axes, so ratios come as logarithms."""
    figures = figures.astype(float)
    return figures.where((figures > 0) & (figures < math.inf)).map(math.log2)


def _dials(study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    """The table of slopes, and the points behind each slope that has a verdict."""
    yield "dials", study.dials
    table = study.comparing(*pair_of(study.manifest))
    judged = headlines(study.dials).query("version == 'paper' and verdict != ''").drop_duplicates(["dial", "outcome"])
    for row in judged.sort_values("outcome", kind="stable").to_dict("records"):
        own = table[(table["dial"] == row["dial"]) & (table["rule"] == row["rule"])].sort_values(row["predictor"])
        names = {
            row["predictor"]: f"log₂ {SYMBOLS[row['predictor']]}",
            row["outcome"]: f"log₂ {OUTCOMES[row['outcome']]}",
        }
        points = _log2(own[list(names)]).rename(columns=names).assign(network=own["workload"])
        yield f"dial/{row['dial']}/{row['outcome']}", points.dropna()


def _plotted(study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    """The tables behind the Report's charts of measured against predicted."""
    conditions = study.conditions[study.conditions["rule"] == "loss"]
    labels = conditions["condition"] + ": " + conditions["challenger"]
    logs = _log2(conditions[["predicted", *OUTCOMES]])
    for outcome, words in OUTCOMES.items():
        x, y = "log₂ predicted ratio", f"log₂ {words}"
        points = pd.DataFrame({"condition": labels, x: logs["predicted"], y: logs[outcome]})
        yield f"headline_{outcome}", points.dropna()
        if outcome == "speedup":
            yield "unpredicted", points[points[x].isna()].drop(columns=x).dropna()


def _path(study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    """Only the baseline's path has every probe, a user's own among them, and its runs are not sent."""
    path = study.geometry.drop(columns=["condition", "seed", *study.curves.columns], errors="ignore")
    lines = study.geometry["condition"] + ", seed " + study.geometry["seed"].astype(str)
    for entry in shown(path.columns, Detail.BRIEF):
        points = pd.DataFrame({"step": study.geometry["step"], "run": lines, "value": path[entry.key]})
        yield f"path/{entry.key}", points.dropna()
