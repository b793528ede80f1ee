"""Carry out a `bench.report` command."""

from pathlib import Path

from bench.experiment.tables import tabulate
from bench.results.study_folder import REPORT, StudyFolder


def write_report(folder: Path) -> Path:
    """Returns the path of report.html. It takes no lock, so a study may be running in the folder."""
    if (stored := StudyFolder(folder)).exists:
        tabulate(stored)
    return folder / REPORT
