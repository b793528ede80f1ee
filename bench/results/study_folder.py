"""The files of one study. docs/format.md describes them."""

import shutil
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from bench.errors import InputError
from bench.results import dials
from bench.results.files import locked, read_json, write_csv, write_json
from bench.results.run_folder import RunFolder
from bench.results.study_records import FIRST_PROTOCOL, PROTOCOL_VERSION, ArmRecord, StoredCondition

MANIFEST, VERDICT, REPORT = "study.json", "verdict.json", "report.html"
RUNS, ARMS, EARLIER = "runs", "arms", "earlier"
REPORT_FIGURES, REPORT_TABLES, REPORT_LATEX = "figures", "tables", "report.tex"
COMPARISON = (
    "workload basis d rule baseline challenger predicted noise_phi ratio ratio_low ratio_high speedup speedup_low "
    "speedup_high lr_baseline lr_challenger loss_baseline loss_challenger condition unit judged dataset dial dose "
    "extra speedup_bound speedup_gradients speedup_gradients_low speedup_gradients_high"
)
# Each table's file, and the columns that it has even when it has no row.
TABLES = {
    "conditions": ("conditions.csv", COMPARISON),
    "outcomes": ("outcomes.csv", "condition workload basis d optimizer rule seed variant lr status grad_l1 loss"),
    "ranking": ("ranking.csv", "rule rank optimizer by"),
    "results": (
        "details/scores.csv",
        "condition workload unit basis rule optimizer metric higher mean sd seeds diverged status rank best tied lr "
        "variant edges trials gradients_per_step error packages",
    ),
    "budget": ("details/budget.csv", "condition rule optimizer metric higher budget expected sd"),
    "performance": ("details/performance.csv", "condition rule optimizer metric higher target cost factor"),
    "control": ("details/control.csv", COMPARISON),
    "pairs": ("details/pairs.csv", COMPARISON),
    "seeds": ("details/seeds.csv", "condition rule baseline challenger seed ratio speedup defeat"),
    "dials": ("details/dials.csv", dials.COLUMNS),
    "predictors": ("details/predictors.csv", "rule outcome rank predictor error baseline challenger"),
    "tuning": (
        "details/tuning.csv",
        "condition optimizer variant lr diverged loss drop gradient validation gated chosen_by confirmed number score "
        "first_loss first_gradient first_validation first_score",
    ),
    "curves": (
        "details/curves.csv",
        "condition optimizer rule seed step loss grad/l1 grad/l2 grad/phi gradient_evaluations",
    ),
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

    def write_manifest(
        self,
        name: str,
        baseline: str,
        protocol: Mapping[str, Any],
        conditions: Sequence[StoredCondition],
        pairs: Sequence[tuple[str, str]] = (),
    ) -> None:
        about = {"name": name, "baseline": baseline, "protocol": {"version": PROTOCOL_VERSION, **protocol}}
        write_json(self.path / MANIFEST, about | {"pairs": pairs, "conditions": conditions})

    def protocol_version(self) -> int:
        """That of the rules by which its tables were made, or if it has none yet, under which it was started."""
        if verdict := self.verdict():
            return verdict.get("protocol_version", FIRST_PROTOCOL)
        return self.manifest()["protocol"].get("version", FIRST_PROTOCOL) if self.exists else PROTOCOL_VERSION

    @property
    def superseded(self) -> bool:
        """Whether this is a copy that `keep_earlier` made."""
        parent = self.path.resolve().parent
        return parent.name == EARLIER and StudyFolder(parent.parent).exists

    def keep_earlier(self) -> None:
        """Call it before the study changes. What older rules made of it may have been published, so it is copied."""
        version = self.protocol_version()
        if self.superseded:
            raise InputError(f"{self.path} is kept as it was. The study itself is {self.path.resolve().parents[1]}.")
        if version > PROTOCOL_VERSION:
            raise InputError(f"{self.path} has protocol {version}, and this version knows {PROTOCOL_VERSION}: upgrade.")
        names = [VERDICT, REPORT, REPORT_LATEX, REPORT_FIGURES, REPORT_TABLES, *(file for file, _ in TABLES.values())]
        made, kept = [name for name in names if (self.path / name).exists()], self._earlier(version).path
        if version == PROTOCOL_VERSION or kept.exists() or not made:
            return
        partial = kept.with_name(f".{uuid.uuid4().hex[:8]}.partial")
        try:
            for name in (MANIFEST, *made):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if (self.path / name).is_dir() else shutil.copy2)(self.path / name, partial / name)
            partial.rename(kept)
        except OSError as error:
            if not kept.exists():  # else another process got there first
                raise InputError(f"Cannot keep the study's earlier tables in {kept}: {error}.") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def earlier(self) -> dict[int, "StudyFolder"]:
        """The copies that `keep_earlier` made, by their protocol's version."""
        versions = range(FIRST_PROTOCOL, PROTOCOL_VERSION)
        return {version: copy for version in versions if (copy := self._earlier(version)).exists}

    def verdict(self) -> dict[str, Any] | None:
        return read_json(self.path / VERDICT) if (self.path / VERDICT).exists() else None

    def run(self, family: str, lr: float | None, seed: int) -> RunFolder:
        return RunFolder(self.path / RUNS / family / (f"lr{lr!r}-seed{seed}" if lr else f"seed{seed}"))

    def has_runs(self, family: str) -> bool:
        return (self.path / RUNS / family).exists()

    def has_record(self, name: str) -> bool:
        return self._record_path(name).exists()

    def record(self, name: str) -> ArmRecord:
        return cast(ArmRecord, read_json(self._record_path(name)))

    def write_record(self, name: str, record: Mapping[str, Any]) -> None:
        write_json(self._record_path(name), record)

    def failure(self, name: str) -> str | None:
        """The error with which the last attempt at this record ended, if it did."""
        path = self._record_path(f"{name}.failed")
        return read_json(path)["error"] if path.exists() else None

    def write_failure(self, name: str, error: str, traceback: str) -> None:
        write_json(self._record_path(f"{name}.failed"), {"error": error, "traceback": traceback.splitlines()})

    def forget_failure(self, name: str) -> None:
        self._record_path(f"{name}.failed").unlink(missing_ok=True)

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

    def write_tables(self, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        for name, (file, columns) in TABLES.items():
            write_csv(self.path / file, tables.get(name, []), columns.split())

    def write_verdict(self, verdict: Mapping[str, Any]) -> None:
        write_json(self.path / VERDICT, {"protocol_version": PROTOCOL_VERSION, **verdict})

    def _earlier(self, version: int) -> "StudyFolder":
        return StudyFolder(self.path / EARLIER / f"protocol-{version}")

    def _record_path(self, name: str) -> Path:
        return self.path / ARMS / f"{name}.json"
