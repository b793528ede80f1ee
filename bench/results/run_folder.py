"""The files of one run. docs/format.md describes them."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import yaml

from bench.errors import InputError
from bench.results.files import PARTIALS, locked, read_json, read_numbers, write_bytes, write_csv, write_json

COLUMNS = [
    *("step", "loss", "test/loss", "test/accuracy"),
    *(f"{probe}/{name}" for probe in ("grad", "noise") for name in ("l1", "l2", "phi")),
    *(f"curvature/{name}" for name in ("l1", "l1_lower", "linf", "phi_tilde", "lambda_max", "trace")),
    *(f"predict/{name}" for name in ("r1", "r2", "ratio", "kappa", "r1_fair", "r2_fair", "c1", "c2")),
]
PLAN, CONFIG, METRICS, LAYERS, SUMMARY = "plan.json", "config.yaml", "metrics.csv", "layers.csv", "summary.json"
VECTORS, CHECKPOINT, PROGRESS, FIGURE = "vectors", "checkpoint.pt", "progress.pt", "run.png"
# In the order of deletion: with the summary gone, a half-deleted run is merely unfinished.
CONTENTS = (SUMMARY, PROGRESS, CHECKPOINT, FIGURE, METRICS, LAYERS, VECTORS, CONFIG, PLAN)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def done(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def occupied(self) -> bool:
        return any((self.path / name).exists() for name in CONTENTS)

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY)

    def plan(self) -> dict[str, Any] | None:
        return read_json(self.path / PLAN) if (self.path / PLAN).exists() else None

    def rows(self) -> list[dict[str, float]]:
        return [row | {"step": int(row["step"])} for row in read_numbers(self.path / METRICS)]

    def vectors_path(self, step: int) -> Path:
        return self.path / VECTORS / f"step-{step:08d}.safetensors"

    def vector_steps(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in self.path.glob(f"{VECTORS}/step-*.safetensors"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path):
            for partial in (*self.path.glob(PARTIALS), *(self.path / VECTORS).glob(PARTIALS)):
                partial.unlink(missing_ok=True)  # left by a process that was killed
            yield

    def require_own(self, settings: str, identity: str, overwrite: bool) -> None:
        """Refuse a folder with results of other settings, or of other data or code unless told to overwrite those."""
        if not self.occupied:
            return
        plan = self.plan() or {}
        if plan.get("settings") != settings:
            raise InputError(f"{self.path} holds another run's results. Choose another out, or delete that folder.")
        if plan["identity"] != identity and not overwrite:
            raise InputError(
                f"{self.path} holds this run from before its data or code changed. "
                "Choose another out, or discard it with overwrite=true."
            )

    def reopen(self) -> None:
        """Mark a finished run as unfinished, because it goes on."""
        (self.path / SUMMARY).unlink(missing_ok=True)

    def discard(self) -> None:
        """Delete this run's own files, and nothing else in the folder."""
        for path in (self.path / name for name in CONTENTS):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    def write_plan(self, plan: Mapping[str, Any]) -> None:
        write_json(self.path / PLAN, plan)

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_bytes(self.path / CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True).encode())

    def write_tables(self, rows: Sequence[Mapping[str, float]], layers: Sequence[Mapping[str, Any]]) -> None:
        write_csv(self.path / METRICS, rows, COLUMNS)
        if layers:
            write_csv(self.path / LAYERS, layers)

    def write_vectors(self, step: int, vectors: dict[str, np.ndarray], shapes: Mapping[str, Sequence[int]]) -> None:
        write_bytes(self.vectors_path(step), safetensors.numpy.save(vectors, {"shapes": json.dumps(shapes)}))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Last of all: it alone says that the run is done."""
        write_json(self.path / SUMMARY, summary)
