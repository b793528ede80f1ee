"""The files of one `bench.lower_bound` replay. docs/theory.md describes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.results.files import write_csv
from bench.results.run_folder import RunFolder

QUERIES, FUNCTION = "queries.csv", "function.png"


@dataclass(frozen=True)
class ReplayFolder(RunFolder):
    """It has no metrics.csv, so nothing takes it for a training run."""

    @property
    def occupied(self) -> bool:
        return super().occupied or any((self.path / name).exists() for name in (QUERIES, FUNCTION))

    @property
    def figure(self) -> Path:
        return self.path / FUNCTION

    def write_queries(self, rows: Iterable[Mapping[str, float]]) -> None:
        write_csv(self.path / QUERIES, rows)
