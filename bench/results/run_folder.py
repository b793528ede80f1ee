"""The files of one run. docs/format.md describes them."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import yaml
from safetensors import SafetensorError, safe_open

from bench import __version__
from bench.errors import FolderError
from bench.metrics import COLUMNS
from bench.results.faults import FIRST_RELEASE, why_outdated
from bench.results.files import PARTIALS, locked, read_json, reading, write_bytes, write_csv, write_json
from bench.results.integrity import checksum, layers_agree, metrics_agree, sums_agree
from bench.results.tables import read_rows

PLAN, CONFIG, METRICS, LAYERS, SUMMARY = "plan.json", "config.yaml", "metrics.csv", "layers.csv", "summary.json"
VECTORS, CHECKPOINT, PROGRESS, FIGURE = "vectors", "checkpoint.pt", "progress.pt", "run.png"
EACH_STEP = "each_step.csv"
# In the order of deletion: with the summary gone, a half-deleted run is merely unfinished.
CONTENTS = (SUMMARY, PROGRESS, CHECKPOINT, FIGURE, METRICS, LAYERS, EACH_STEP, VECTORS, CONFIG, PLAN)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def done(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def occupied(self) -> bool:
        return any((self.path / name).exists() for name in CONTENTS)

    @property
    def diverged(self) -> bool:
        return self.summary()["status"] == "diverged"

    @property
    def lacks_weights(self) -> bool:
        return self.done and not self.diverged and not (self.path / CHECKPOINT).exists()

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY)

    def plan(self) -> dict[str, Any] | None:
        return read_json(self.path / PLAN) if (self.path / PLAN).exists() else None

    def config(self) -> dict[str, Any]:
        with reading(path := self.path / CONFIG, yaml.YAMLError):
            return dict(yaml.safe_load(path.read_bytes()))

    def release(self) -> str:
        """The version that began this run."""
        if plan := self.plan():
            return plan.get("version", FIRST_RELEASE)
        return self.summary().get("versions", {}).get("bench", FIRST_RELEASE) if self.done else FIRST_RELEASE

    def device(self) -> str:
        return (self.summary() if self.done else self.plan() or {}).get("device", "cpu")

    def rows(self) -> list[dict[str, float]]:
        """The filled cells of each row of metrics.csv."""
        _, cells = read_rows(path := self.path / METRICS)
        with reading(path):
            rows = [{key: float(value) for key, value in row.items()} | {"step": int(row["step"])} for row in cells]
        self._require_whole(path, lambda summary: bool(rows) and metrics_agree(rows, summary, self.config()))
        return rows

    def layers(self) -> list[dict[str, Any]]:
        if not (path := self.path / LAYERS).exists():
            return []
        _, layers = read_rows(path, ("parameter",))
        self._require_whole(path, lambda summary: bool(layers) and layers_agree(layers, self.rows(), summary["d"]))
        return layers

    def each_step(self) -> list[dict[str, float]]:
        """The step, the loss and the gradient's norms of every finite step. Empty without `probes.each_step`."""
        if not (self.done and EACH_STEP in self.summary().get("checksums", {})):
            return []
        _, rows = read_rows(path := self.path / EACH_STEP)
        self._require_whole(path, lambda _: False)
        return rows

    def vectors(self, step: int) -> tuple[dict[str, np.ndarray], dict[str, tuple[int, ...]]]:
        """The flat vectors by name, and the parameters' shapes."""
        with reading(path := self.vectors_path(step), SafetensorError), safe_open(path, "numpy") as file:
            shapes = {name: tuple(shape) for name, shape in json.loads(file.metadata()["shapes"]).items()}
            vectors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        self._require_whole(path, lambda _: all(sums_agree(vectors, r) for r in self.rows() if r["step"] == step))
        return vectors, shapes

    def _require_whole(self, path: Path, agrees: Callable[[dict[str, Any]], bool]) -> None:
        """`agrees` judges a file that has no checksum. An unfinished run has no summary to check against."""
        if not self.done:
            return
        summary = self.summary()
        recorded = summary.get("checksums", {}).get(self.name_of(path))
        try:
            whole = checksum(path) == recorded if recorded else agrees(summary)
        except (KeyError, TypeError):
            whole = False
        if not whole:
            raise FolderError(
                f"{path} is damaged: it does not agree with the run's other files. "
                "Restore it, or repeat the run with overwrite=true."
            )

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
        """Refuse a folder with results of other settings, or with outdated ones unless told to overwrite those."""
        if not self.occupied:
            return
        plan = self.plan() or {}
        if plan.get("settings") != settings:
            raise FolderError(f"{self.path} holds another run's results. Choose another out, or delete that folder.")
        if not overwrite and (reason := self.why_outdated()):
            raise FolderError(
                f"{self.path} holds this run from an earlier release, and it cannot be reused. {reason} "
                "Choose another out, or discard it with overwrite=true."
            )
        if plan["identity"] != identity and not overwrite:
            raise FolderError(
                f"{self.path} holds this run from before its data or code changed. "
                "Choose another out, or discard it with overwrite=true."
            )

    def why_outdated(self) -> str | None:
        """Why what an earlier release stored here must be neither served nor resumed."""
        release, config, rows = self.release(), None, []
        with suppress(FolderError):  # a damaged file is refused where it is used, and may still be overwritten
            config = self.config()
            rows = read_rows(self.path / METRICS)[1]
        return why_outdated(config, release, self.device(), rows) if config else None

    def set_aside_if_outdated(self) -> None:
        """Make room in a folder that we named ourselves. The earlier run stays readable beside it."""
        if self.why_outdated():
            names = (f"{self.path.name}-{self.release()}" + f"-{n}" * bool(n) for n in itertools.count())
            self.path.rename(next(path for path in map(self.path.with_name, names) if not path.exists()))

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
        write_json(self.path / PLAN, {"version": __version__, **plan})

    def write_config(self, config: Mapping[str, Any]) -> None:
        if not self.plan():  # the callbacks make no plan, but their runs must also say which release began them
            self.write_plan({"version": self.release()} if self.occupied else {})
        write_bytes(self.path / CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True).encode())

    def write_tables(self, rows: Sequence[Mapping[str, float]], layers: Sequence[Mapping[str, Any]]) -> None:
        write_csv(self.path / METRICS, rows, COLUMNS)
        if layers:
            write_csv(self.path / LAYERS, layers)

    def write_each_step(self, rows: Sequence[Mapping[str, float]]) -> None:
        write_csv(self.path / EACH_STEP, rows, ["step"])

    def write_vectors(self, step: int, vectors: dict[str, np.ndarray], shapes: Mapping[str, Sequence[int]]) -> None:
        write_bytes(self.vectors_path(step), safetensors.numpy.save(vectors, {"shapes": json.dumps(shapes)}))

    def write_summary(self, summary: Mapping[str, Any], unchanged: Mapping[str, str] | None = None) -> None:
        """Last of all: it alone says that the run is done. `unchanged` has checksums that need not be taken again."""
        files = [
            *(self.path / name for name in (METRICS, LAYERS, EACH_STEP)),
            *map(self.vectors_path, self.vector_steps()),
        ]
        named = {self.name_of(file): file for file in files if file.exists()}
        checksums = {name: (unchanged or {}).get(name) or checksum(file) for name, file in named.items()}
        write_json(self.path / SUMMARY, {**summary, "checksums": checksums})

    def name_of(self, file: Path) -> str:
        """As the summary's checksums have it."""
        return file.relative_to(self.path).as_posix()
