"""Read a study back as DataFrames. docs/format.md describes each table."""

import warnings
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from bench.errors import InputError
from bench.results.run import Run, load_run
from bench.results.study_folder import MANIFEST, TABLES, StudyFolder
from bench.results.study_records import PROTOCOL_VERSION
from bench.results.tables import read_table

LEAST_WORKLOADS = 6  # with fewer, every verdict is inconclusive
# The protocol that brought each of the later tables.
FIRST_WRITTEN = {"pairs": 3, "seeds": 3, "dials": 3, "results": 4, "budget": 4, "performance": 4}
TEXT = (
    *("condition", "workload", "unit", "basis", "baseline", "challenger", "optimizer", "parameter", "text", "folder"),
    *(f"{key}{side}" for key in ("variant", "edge") for side in ("", "_baseline", "_challenger")),
    *("chosen_by", "dataset", "dial", "dose", "speedup_bound", "defeat", "beats", "metric"),
)
MORE_TEXT = {"results": ("edges", "error", "packages")}  # other tables have numbers under these names


@dataclass(frozen=True)
class Study:
    folder: Path
    manifest: dict[str, Any]
    verdict: dict[str, Any]
    conditions: pd.DataFrame
    outcomes: pd.DataFrame
    ranking: pd.DataFrame
    control: pd.DataFrame
    predictors: pd.DataFrame
    tuning: pd.DataFrame
    curves: pd.DataFrame
    geometry: pd.DataFrame
    profiles: pd.DataFrame
    layers: pd.DataFrame
    remarks: pd.DataFrame
    pairs: pd.DataFrame
    seeds: pd.DataFrame
    dials: pd.DataFrame
    results: pd.DataFrame  # details/scores.csv
    budget: pd.DataFrame
    performance: pd.DataFrame

    def comparing(self, baseline: str, challenger: str) -> pd.DataFrame:
        """The rows that compare these two optimizers: those of `conditions`, or else those of `pairs`."""
        table = self.conditions if baseline == self.manifest["baseline"] else self.pairs
        return table[(table["baseline"] == baseline) & (table["challenger"] == challenger)]

    def run(self, folder: str) -> Run:
        """The run that a row of `outcomes` names in its `folder` column."""
        return load_run(self.folder / folder)

    def path_runs(self, condition: str) -> list[Run]:
        """The baseline's runs with every probe, one for each tuning seed. They hold the vectors."""
        arms = {each["name"]: each["arms"] for each in self.manifest["conditions"]}[condition]
        stored, name = StudyFolder(self.folder), arms[self.manifest["baseline"]]["record"]
        if not stored.has_record(name):
            raise InputError(f"{condition} has no such runs: its baseline has failed, or has not finished.")
        record = stored.record(name)
        return [self.run(run["folder"]) for run in record["path"]["runs"]]


def load_study(folder: str | PathLike[str]) -> Study:
    """The tables as they are stored. It warns if they were made by older rules."""
    stored = StudyFolder(Path(folder).expanduser())
    if not stored.exists:
        raise InputError(f"{folder} holds no study: it has no {MANIFEST}.")
    manifest = stored.manifest()
    if (verdict := stored.verdict()) is None:
        raise InputError(f"{folder} has no tables yet. Make them with: python -m bench.report out={folder}")
    if (version := stored.protocol_version()) < PROTOCOL_VERSION and not stored.superseded:
        warnings.warn(
            f"The tables and verdicts of {folder} follow protocol {version}, whose rules have since been corrected. "
            f"Make them again, and keep the old ones, with: python -m bench.report out={folder}",
            stacklevel=2,
        )
    tables = {
        name: pd.DataFrame(columns=columns.split())
        if version < FIRST_WRITTEN.get(name, 0)
        else read_table(stored.path / file, (*TEXT, *MORE_TEXT.get(name, ())))
        for name, (file, columns) in TABLES.items()
    }
    return Study(stored.path, manifest, verdict, **tables)
