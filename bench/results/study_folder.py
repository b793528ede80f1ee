"""The files of one study. docs/format.md describes them."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import InputError
from bench.results.files import locked, read_json, write_csv, write_json
from bench.results.run_folder import RunFolder

MANIFEST, VERDICT, REPORT = "study.json", "verdict.json", "report.html"
RUNS, ARMS = "runs", "arms"
# Each table's file, and the columns that it has even when it has no row.
TABLES = {
    "conditions": ("conditions.csv", ""),
    "outcomes": ("outcomes.csv", "condition workload basis d optimizer rule seed variant lr status grad_l1 loss"),
    "ranking": ("ranking.csv", "rule rank optimizer"),
    "control": ("details/control.csv", ""),
    "predictors": ("details/predictors.csv", "rule outcome rank predictor error"),
    "tuning": (
        "details/tuning.csv",
        "condition optimizer variant lr diverged loss drop gradient validation gated chosen_by",
    ),
    "curves": ("details/curves.csv", "condition optimizer rule seed step loss grad/l1 grad/l2 grad/phi"),
    "geometry": ("details/geometry.csv", "condition seed step"),
    "profiles": ("details/profiles.csv", "condition step vector rank value share"),
    "layers": ("details/layers.csv", "condition step parameter size grad sigma smoothness diagonal"),
    "remarks": ("details/remarks.csv", "condition optimizer kind text"),
}


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).exists()

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path)

    def require_own(self, name: str) -> None:
        """A study may grow in its folder. Anything else's results there are left alone."""
        files = [VERDICT, REPORT, *(file for file, _ in TABLES.values())]
        taken = self.manifest()["name"] != name if self.exists else any((self.path / f).exists() for f in files)
        if taken or RunFolder(self.path).occupied:
            raise InputError(f"{self.path} holds other results than those of study '{name}'. Choose another out.")

    def manifest(self) -> dict[str, Any]:
        return read_json(self.path / MANIFEST)

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        write_json(self.path / MANIFEST, manifest)

    def run(self, family: str, lr: float | None, seed: int) -> RunFolder:
        return RunFolder(self.path / RUNS / family / (f"lr{lr!r}-seed{seed}" if lr else f"seed{seed}"))

    def has_record(self, name: str) -> bool:
        return self._record_path(name).exists()

    def record(self, name: str) -> dict[str, Any]:
        return read_json(self._record_path(name))

    def write_record(self, name: str, record: Mapping[str, Any]) -> None:
        write_json(self._record_path(name), record)

    def discard(self, families: Collection[str]) -> None:
        """Delete these families' records, then their runs."""
        for family in families:
            for record in (self.path / ARMS).glob(f"{family}-*.json"):
                record.unlink()
        for folder in (self.path / RUNS / family for family in families):
            for run in map(RunFolder, folder.glob("*")):
                with run.locked():
                    run.discard()
            shutil.rmtree(folder, ignore_errors=True)

    def write_tables(self, tables: Mapping[str, Sequence[Mapping[str, Any]]], comparison: Sequence[str]) -> None:
        for name, (file, columns) in TABLES.items():
            write_csv(self.path / file, tables.get(name, []), columns.split() or comparison)

    def write_verdict(self, verdict: Mapping[str, Any]) -> None:
        write_json(self.path / VERDICT, verdict)

    def _record_path(self, name: str) -> Path:
        return self.path / ARMS / f"{name}.json"
