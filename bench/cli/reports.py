"""Carry out a `bench.report` command."""

from pathlib import Path

from filelock import FileLock

from bench.errors import InputError
from bench.experiment.tables import tabulate
from bench.reporting.runs_report import write_runs_report
from bench.reporting.study_report import write_study_report
from bench.results.run import find_runs, find_studies
from bench.results.study import load_study
from bench.results.study_folder import StudyFolder

LOCK = ".report.lock"


def write_report(folder: Path) -> Path:
    """Returns the path of report.html.

    Reports take turns under a lock of their own: the last sees the most, and none waits for a running study.
    """
    if (stored := StudyFolder(folder)).exists:
        with FileLock(folder / LOCK):
            tabulate(stored)
            return write_study_report(load_study(folder))
    studies, runs = find_studies(folder), find_runs(folder)
    if not runs:
        way_out = f"Name one of its studies, such as out={studies[0]}." if studies else "bench.train makes runs."
        raise InputError(f"{folder} is not a study, and has no run of its own in or under it. {way_out}")
    with FileLock(folder / LOCK):
        return write_runs_report(folder, runs, studies)
