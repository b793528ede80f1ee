"""All that the commands print: progress, and the figures of a run or a study. Importing it is quick."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from bench import metrics
from bench.reporting.wording import (
    BOUND,
    HYPOTHESES,
    counted,
    has_geometry,
    interval,
    measured_outcomes,
    number,
    revisions,
)

if TYPE_CHECKING:
    from bench.callbacks.record import Reading
    from bench.engine.plan import Job
    from bench.experiment.design import Design
    from bench.launchers.estimate import Estimate
    from bench.reporting.results_table import Scores
    from bench.results.run_folder import RunFolder
    from bench.results.study import Study

BOUNDS = (
    "The predicted ratio is a ratio of bounds, SGD's over AdaGrad's, and no measured speed-up. "
    "Above 1 it favours AdaGrad."
)


def terminal() -> Console:
    """Names and paths are the user's text: never markup, and never wrapped."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """At its full width, however narrow the terminal: a cut number is a wrong one."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, TextColumn("{task.fields[note]}", markup=False), console=Console(stderr=True))


class StepBar:
    """An observer of training, with one line for each cohort."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def started(self, jobs: Sequence[Job], step: int) -> None:
        settings, self.alone = jobs[0].settings, len(jobs) == 1
        label = f"{' on '.join(settings.workload)}, {settings.optim.name}"
        label += ("" if self.alone else f", {len(jobs)} runs") + (f", resumed at {step}" if step else "")
        self.line = self.progress.add_task(label, total=settings.steps, completed=step, note="")

    def advanced(self, step: int) -> None:
        self.progress.update(self.line, completed=step)

    def measured(self, job: Job, reading: Reading) -> None:
        if self.alone:
            self.progress.update(self.line, note=f"loss {reading.row['loss']:.4g}")

    def finished(self, job: Job) -> None:
        """Its line stays as it is."""


def print_run(folder: RunFolder) -> None:
    summary, rows = folder.summary(), folder.rows()
    rows = metrics.rows_with_predictors(rows, d=summary["d"], steps=folder.config()["steps"])
    ends = [rows[0], rows[-1]][: len(rows)]
    shown = metrics.shown(["loss", *(key for row in ends for key in row if not math.isnan(row[key]))])
    headers = [f"d = {summary['d']:,}", *(f"step {row['step']:,.0f}" for row in ends)]
    print_table(headers, [[metric.label, *(metric.text(row.get(metric.key)) for row in ends)] for metric in shown])
    _explain(shown)
    measured = has_geometry(metric.key for metric in shown)
    for remark in [*summary["notes"], *(f"{text}." for text in summary["broken_assumptions"] if measured)]:
        terminal().print(remark)
    if route := _slow_route(summary):
        terminal().print(f"This run {route}")
    if summary["status"] == "diverged":
        terminal().print(f"The run diverged by step {rows[-1]['step']:,.0f}. Try a smaller optim.lr.")


def print_runs(folders: Mapping[str, RunFolder]) -> None:
    """The last figures of each run of a multirun."""
    ends = {name: folder.rows()[-1] for name, folder in folders.items()}
    summaries = {name: folder.summary() for name, folder in folders.items()}
    shown = metrics.shown((key for row in ends.values() for key in row), metrics.Detail.BRIEF)
    rows = [
        [name, summaries[name]["status"], *(metric.text(row.get(metric.key)) for metric in shown)]
        for name, row in ends.items()
    ]
    print_table(["run", "status", *(metric.label for metric in shown)], rows, text_columns=2)
    _explain(shown)
    for route, count in Counter(filter(None, map(_slow_route, summaries.values()))).items():
        terminal().print(f"{counted(count, 'run')} {route}")


def print_estimate(design: Design, cost: Estimate) -> None:
    runs = cost.tuning_runs + cost.comparison_runs + cost.path_runs
    terminal().print(
        f"{counted(len(design.conditions), 'condition')} × {counted(len(design.conditions[0].arms), 'optimizer')}. "
        f"Still to do: about {runs:,} runs ({cost.tuning_runs:,} to tune, {cost.comparison_runs:,} to compare, "
        f"{cost.path_runs:,} to measure the baseline).\n"
        f"Estimated time on this machine: {timedelta(seconds=round(cost.seconds))} (h:mm:ss). "
        f"Disk: {decimal(cost.disk_bytes)}. Nothing was trained."
    )


def print_study(study: Study) -> None:
    """It opens with what the study asks about."""
    from bench.reporting import question, results_table, study_tables  # they import pandas
    from bench.reporting.answer import answer

    say, asked = terminal().print, question.question(study)
    if asked != "paper" or study.dials.empty:
        say("\n".join(["", *answer(study)[: 1 if asked == "paper" else None]]))
    if asked == "ranking":
        _print_results(study)
        _print_ranking(study)
    if asked != "ranking" or (study.verdict["headline"] == "loss" and len(question.optimizers(study)) <= question.FEW):
        _print_comparisons(study, question.bears_on_the_paper(study))
    if asked != "ranking" and question.is_ranked(study):
        _print_ranking(study)
    say()
    if len(study.dials):
        _print_dials(study)
    elif asked != "ranking" and study.verdict["judged"]:
        for name in HYPOTHESES:
            found = (f"{key} {_verdict(study.verdict[name][key])}" for key in measured_outcomes(study.conditions))
            say(f"{name.upper()}: " + "; ".join(found))
    if asked == "paper" and not study.verdict["equal_budgets"] and question.is_ranked(study):
        say(results_table.budget_in_words(study))
    for row in study_tables.failures(study).rows:
        say(f"{row['optimizer']} failed (conditions: {row['conditions']}): {row['error']}")
    if missing := study.verdict["missing"]:
        say(f"Unfinished: {', '.join(dict.fromkeys(arm['condition'] for arm in missing))}.")
    if suspect := dict.fromkeys(arm["condition"] for arm in study.verdict["suspect"]):
        say(f"Results of a faulty release are left out in: {', '.join(suspect)}.")
    print_revisions(study.verdict)
    say(f"Study folder: {study.folder}")


def print_revisions(verdict: Mapping[str, Any]) -> None:
    """What newer rules have changed in a study, if anything."""
    for summary, changes in revisions(verdict):
        terminal().print("\n- ".join([summary, *changes]))


def _print_results(study: Study) -> None:
    from bench.reporting.results_table import MARKS, results_table

    if not (table := results_table(study)):
        return
    for columns in table.blocks():
        terminal().print()
        rows = [[name, *(_padded(column, place) for column in columns)] for place, name in enumerate(table.optimizers)]
        print_table(["\noptimizer", *(f"{column.name}\n{column.measure}" for column in columns)], rows)
    used = [f"{mark} {text}" for mark, text in MARKS.items() if mark in table.caption]
    terminal().print("\n".join(["Mean ± standard deviation over fresh seeds. * The best, or tied with it.", *used]))


def _padded(column: Scores, place: int) -> str:
    """So that marks do not move the digits. The padding is no ordinary space, which the table would strip."""
    room = [cell.bold + len(cell.marks) for cell in column.cells]
    return column.cells[place].text + "\N{NO-BREAK SPACE}" * (max(room) - room[place])


def _print_ranking(study: Study) -> None:
    from bench.reporting.study_tables import ranking

    table = ranking(study)
    if rows := [row for row in table.rows if row["rule"] == study.verdict["headline"]]:
        columns = sorted((each for each in table.shown if each.key != "rule"), key=lambda each: each.kind != "text")
        terminal().print()
        print_table([column.header for column in columns], [[column.text(row) for column in columns] for row in rows])


def _print_comparisons(study: Study, with_prediction: bool) -> None:
    say, outcomes = terminal().print, measured_outcomes(study.conditions)
    outcomes = outcomes if with_prediction else {"speedup": outcomes["speedup"]}
    headers = [
        "condition",
        "optimizer",
        *["predicted"] * with_prediction,
        *outcomes.values(),
        "loss: baseline / own",
        "",
    ]
    for rule in study.manifest["protocol"]["rules"]:
        rows = [*_rows(study.conditions, rule), *_rows(study.pairs, rule)]
        for baseline in dict.fromkeys(row["baseline"] for row in rows):
            say(f"\nStep sizes tuned by the {rule} rule, against {baseline}:")
            own = [_condition(row, outcomes, with_prediction) for row in rows if row["baseline"] == baseline]
            print_table(headers, own, 2)
    say("\nAbove 1, the optimizer is ahead of the baseline. Brackets are 95% intervals over fresh seeds.")
    if with_prediction:
        say(BOUNDS)
    if any(any(table.get("speedup_bound", ())) for table in (study.conditions, study.pairs)):
        say(BOUND)


def _print_dials(study: Study) -> None:
    from bench.reporting.dial_findings import sentences, verdict_table

    if (table := verdict_table(study.dials)).rows:
        cells = [[column.text(row) for column in table.shown] for row in table.rows]
        print_table([column.header for column in table.shown], cells, len(table.shown))
        terminal().print()
    terminal().print("\n".join(sentences(study.dials)))


def _slow_route(summary: Mapping[str, Any]) -> str:
    """The rest of a sentence on why a run did not take the fastest route, or nothing if it did."""
    if not (route := summary.get("route", {})).get("why"):
        return ""
    apart = "trained in a cohort, with a separate optimizer" if route["update"] == "separate" else "took a slower route"
    return f"{'trained alone' if route['training'] == 'alone' else apart}, because {'; and '.join(route['why'])}."


def _explain(shown: Sequence[metrics.Metric]) -> None:
    if any(metric.key == "predict/ratio" for metric in shown):
        terminal().print(BOUNDS)


def _rows(table: Any, rule: str) -> list[dict[str, Any]]:
    return table[table["rule"] == rule].to_dict("records")


def _condition(row: dict[str, Any], outcomes: Mapping[str, str], with_prediction: bool) -> list[str]:
    flags = [f"{row[s]} diverged on {row[f'diverged_{s}']}" for s in ("baseline", "challenger") if row[f"diverged_{s}"]]
    flags += [
        f"{row[s]} at its range's {row[f'edge_{s}']} edge" for s in ("baseline", "challenger") if row[f"edge_{s}"]
    ]
    losses = f"{number(row['loss_baseline'])} / {number(row['loss_challenger'])}"
    measured = [number(row["predicted"])] * with_prediction + [_interval(row, name) for name in outcomes]
    return [row["condition"], row["challenger"], *measured, losses, "; ".join(flags)]


def _verdict(found: dict[str, Any]) -> str:
    figures = (
        "" if found["p"] is None else f"statistic {found['statistic']:+.2f}, corrected p = {found['p_holm']:.2g}, "
    )
    return f"{found['verdict']} ({figures}{found['workloads']} workloads)"


def _interval(row: dict[str, Any], name: str) -> str:
    return interval(row[name], row[f"{name}_low"], row[f"{name}_high"], row.get(f"{name}_bound"))
