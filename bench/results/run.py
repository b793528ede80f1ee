"""Read a run back: DataFrames and arrays, with no model and no GPU."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from packaging.version import Version
from safetensors import SafetensorError, safe_open

from bench.errors import InputError
from bench.results.files import reading
from bench.results.run_folder import CONFIG, LAYERS, METRICS, RunFolder
from bench.results.study_folder import MANIFEST


class Profile(NamedTuple):
    """A vector's sizes in falling order, at log-spaced ranks from 1 to d, with the share of the sum up to each."""

    ranks: np.ndarray
    sizes: np.ndarray
    shares: np.ndarray


# Before 3.1, pandas misreads the last digit of a float unless asked not to. Since then, asking is deprecated.
EXACT: dict[str, Any] = {"float_precision": "round_trip"} if Version(pd.__version__) < Version("3.1") else {}


@dataclass(frozen=True)
class Vectors:
    """One step's per-coordinate measurements, flat. What was not measured is None."""

    shapes: dict[str, tuple[int, ...]]
    grad: np.ndarray | None = None
    sigma: np.ndarray | None = None
    smoothness: np.ndarray | None = None
    diagonal: np.ndarray | None = None

    def __getitem__(self, parameter: str) -> "Vectors":
        """One parameter's part, in its own shape: `vectors["0.weight"].sigma`."""
        names = [name for name in ("grad", "sigma", "smoothness", "diagonal") if getattr(self, name) is not None]
        return Vectors({parameter: self.shapes[parameter]}, **{n: self.by_parameter(n)[parameter] for n in names})

    def by_parameter(self, name: str) -> dict[str, np.ndarray]:
        """One vector, such as "sigma", cut into the parameters' shapes."""
        if (flat := getattr(self, name)) is None:
            raise InputError(f"{name} was not measured at this step.")
        parts = np.split(flat.ravel(), np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {key: part.reshape(shape) for (key, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def profiles(self, points: int) -> dict[str, Profile]:
        """Of ∇F, σ and L, where they are finite and not 0."""
        found = {}
        for name in ("grad", "sigma", "smoothness"):
            if (vector := getattr(self, name)) is not None and np.isfinite(vector).all() and vector.any():
                sizes = np.sort(np.abs(vector.astype(float)), axis=None)[::-1]
                ranks = np.unique(np.geomspace(1, len(sizes), points).round().astype(int))
                found[name] = Profile(ranks, sizes[ranks - 1], (sizes.cumsum() / sizes.sum())[ranks - 1])
        return found


@dataclass(frozen=True)
class Run:
    """A stored run. `summary` is None while it is unfinished."""

    folder: Path
    summary: dict[str, Any] | None

    @cached_property
    def config(self) -> dict[str, Any]:
        with reading(path := self.folder / CONFIG, yaml.YAMLError):
            return dict(yaml.safe_load(path.read_bytes()))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each measured step."""
        return read_table(self.folder / METRICS)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """The vectors' sums over each parameter, at each measured step."""
        return read_table(self.folder / LAYERS, ("parameter",)) if (self.folder / LAYERS).exists() else pd.DataFrame()

    @property
    def vector_steps(self) -> list[int]:
        return RunFolder(self.folder).vector_steps()

    def vectors(self, step: int | None = None) -> Vectors:
        """The vectors at a step, by default the last that has them."""
        steps = self.vector_steps
        if step is None and steps:
            step = steps[-1]
        if step is None or step not in steps:
            raise InputError(f"{self.folder} has vectors for steps {steps}, not for {step}. probes.save=all keeps all.")
        path = RunFolder(self.folder).vectors_path(int(step))
        with reading(path, SafetensorError), safe_open(path, "numpy") as file:
            shapes = {name: tuple(shape) for name, shape in json.loads(file.metadata()["shapes"]).items()}
            return Vectors(shapes, **{name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def load_run(folder: str | PathLike[str]) -> Run:
    stored = RunFolder(Path(folder).expanduser())
    stored.plan()  # refuses a newer format, also where the run is unfinished or has other files
    if not (stored.path / METRICS).exists():
        raise InputError(f"{folder} holds no run: it has no {METRICS}.")
    return Run(stored.path, stored.summary() if stored.done else None)


def find_studies(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.rglob(MANIFEST))


def find_runs(folder: Path) -> list[Run]:
    """Every run in or under a folder, but those of a study, which are thousands."""
    studies = set(find_studies(folder))
    found = (path for path in sorted(folder.rglob(METRICS)) if studies.isdisjoint(path.parents))
    return [load_run(path.parent) for path in found if path.with_name(CONFIG).exists()]


def read_table(path: Path, text: tuple[str, ...] = ()) -> pd.DataFrame:
    """A table from `write_csv`, with the `text` columns as they were given."""
    with reading(path):
        table = pd.read_csv(path, dtype=dict.fromkeys(text, str), keep_default_na=False, na_values=[""], **EXACT)
    return table.assign(**{name: table[name].fillna("").str.removeprefix("'") for name in text if name in table})
