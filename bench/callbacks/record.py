"""What the probes have found of one run so far."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from bench.metrics import EVALUATIONS
from bench.probes.geometry import Geometry
from bench.probes.saving import BLOWN_UP as BLOWN_UP
from bench.probes.saving import has_diverged, summary_of, write_vectors
from bench.results.run_folder import RunFolder

Row = dict[str, float]


@dataclass
class Record:
    """One member's measurements so far."""

    folder: RunFolder | None = None
    rows: list[Row] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    sigma_exact: bool | None = None
    dimension: int = 0
    diverged: bool = False
    memory: dict[str, Any] = field(default_factory=dict)  # what its probes keep from one step to the next

    def state(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "folder"}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if dual := vars(self).pop("dual", None):  # where a checkpoint of version 0.1.0 has it
            self.memory["dual"] = dual

    def keep(self, reading: Reading, save: bool, last: bool) -> None:
        row, geometry = reading.row, reading.geometry
        self.rows.append(row)
        self.dimension, self.memory = geometry.layout.dimension, reading.memory
        self.caveats = list(dict.fromkeys([*self.caveats, *geometry.caveats]))
        self.diverged = has_diverged(row, self.rows[0], last)
        if geometry.sigma is not None and not self.diverged:
            self.sigma_exact = geometry.sigma_exact and self.sigma_exact is not False
        if geometry.sigma is not None or geometry.smoothness is not None or (save and geometry.vectors()):
            self.layers += [{"step": row["step"]} | layer for layer in geometry.by_layer()]
        if save and self.folder and geometry.vectors():
            write_vectors(geometry, self.folder, int(row["step"]))

    def withdraw(self, step: int) -> Row:
        """Take back the row of this step, if it is the last."""
        self.layers = [layer for layer in self.layers if layer["step"] != step]
        return self.rows.pop() if self.rows and self.rows[-1]["step"] == step else {}

    def write_tables(self) -> None:
        if self.folder:
            counted = any(EVALUATIONS in row for row in self.rows)
            rows = (
                [{"step": row["step"], EVALUATIONS: row["step"]} | row for row in self.rows] if counted else self.rows
            )
            self.folder.write_tables(rows, self.layers)

    def imprecisions(self, gap: float) -> list[str]:
        """Which figures are less exact than by default. `gap` is the one that was asked of L."""
        last, found = self.rows[-1], []
        if last.get("grad/noise_floor", 0) > 0:
            found.append(
                f"∇F and σ are estimates from {last['grad/examples']:,.0f} examples: at the end ‖∇F‖₁ is "
                f"{last['grad/l1']:.3g}, with a noise floor of {last['grad/noise_floor']:.3g}."
            )
        sums = [(row.get("curvature/l1", 0), row.get("curvature/l1_lower", 0)) for row in self.rows]
        if gaps := [own / lower - 1 if lower else math.inf for own, lower in sums if own > (1.0001 + gap) * lower]:
            found.append(
                f"L is valid, but not always within {gap:.0%} of its lower bound: its gap is up to {max(gaps):.1%}. "
                "Raise probes.budget."
            )
        return found

    def summary(self) -> dict[str, Any]:
        return summary_of(self.rows[-1], self.diverged, self.dimension, self.caveats, self.sigma_exact)


@dataclass(frozen=True)
class Reading:
    """One member at one step."""

    member: int
    row: Row
    geometry: Geometry
    memory: dict[str, Any] = field(default_factory=dict)
