"""How the optimizers stand in one condition: details/scores.csv. docs/ranking.md has the rules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from scipy import special, stats

from bench import metrics
from bench.experiment.comparison import curves_of
from bench.experiment.outcomes import CONFIDENCE, Curve, holm
from bench.results.study_records import ArmRecord, StoredCondition

Row = dict[str, Any]

DIGITS = 7  # means that agree in so many are equal: accuracies that sum to the same differ by their rounding
LANGUAGE_DATA = tuple(f"bench.builtin.data.{name}." for name in ("text", "python_docs", "zipf"))


@dataclass(frozen=True)
class Measure:
    """A column of metrics.csv, and the direction in which it is better."""

    key: str
    higher: bool = False

    @property
    def sign(self) -> int:
        """The factor that makes less better."""
        return -1 if self.higher else 1

    @property
    def columns(self) -> Row:
        return {"metric": self.key, "higher": self.higher}


@dataclass(frozen=True)
class Entry:
    """One optimizer's runs on the comparison seeds, under one tuning rule. A failed optimizer has no record."""

    record: ArmRecord | None
    curves: Sequence[Curve]
    measure: Measure

    @cached_property
    def finals(self) -> np.ndarray:
        """(seeds,): the last value, signed so that less is better. It is NaN where the run or the metric diverged."""
        values = np.array([math.nan if curve.diverged else curve[self.measure.key][-1] for curve in self.curves])
        return np.where(np.isfinite(values), self.measure.sign * values, math.nan)

    @property
    def diverged(self) -> int:
        return int(np.isnan(self.finals).sum())

    @property
    def finished(self) -> bool:
        return self.record is not None and not self.diverged

    @cached_property
    def values(self) -> np.ndarray:
        """The `finals`, in which a divergence counts as the untrained model. They stay NaN if every seed diverged."""
        if self.diverged == len(self.curves):
            return self.finals
        return with_stand_ins(self.finals, untrained(self.curves, self.measure))

    @property
    def tier(self) -> int:
        """Optimizers are ordered by this first: the seeds that diverged, and one more than all for a failure."""
        return self.diverged + (self.record is None)

    @property
    def gradients_per_step(self) -> float:
        ends = [(curve, curve["step"][-1]) for curve in self.curves if curve.rows]
        shares = [curve.evaluations(step) / step for curve, step in ends if step]
        return fmean(shares) if shares else math.nan


@dataclass(frozen=True)
class Standings:
    """The optimizers that can be compared in one condition, under one tuning rule."""

    rule: str
    workload: str  # its name in the study file, which its bases, doses and swept values share
    measure: Measure
    entries: dict[str, Entry]

    @classmethod
    def of(
        cls,
        condition: StoredCondition,
        arms: Mapping[str, ArmRecord | None],
        rule: str,
        measure: Measure,
        seeds: Sequence[int],
    ) -> "Standings":
        lost = [Curve([], True)] * len(seeds)
        entries = {
            name: Entry(record, curves_of(record["choices"][rule], seeds) if record else lost, measure)
            for name, record in arms.items()
        }
        return cls(rule, condition.get("line") or condition["workload"], measure, entries)

    @cached_property
    def values(self) -> np.ndarray:
        """(optimizers, seeds), of which less is better. Those of an optimizer without a finished run are 0."""
        return np.nan_to_num([entry.values for entry in self.entries.values()])

    @cached_property
    def ranks(self) -> dict[str, float]:
        means = np.array([float(f"{fmean(own):.{DIGITS}g}") for own in self.values])
        return dict(zip(self.entries, self.ranked(means).tolist(), strict=True))

    def ranked(self, means: np.ndarray) -> np.ndarray:
        """The ranks by tier, and then by these (..., optimizers) means. Equals share the mean of their places."""
        tiers = np.array([entry.tier for entry in self.entries.values()])
        return stats.rankdata(tiers * len(tiers) + stats.rankdata(means, axis=-1), axis=-1)

    @cached_property
    def tied(self) -> set[str]:
        """The best, and those that are not shown to be worse. Only an optimizer that finished every seed is one."""
        names = [name for name, entry in self.entries.items() if entry.finished]
        if not names:
            return set()
        kept = ties_with_best(np.array([self.entries[name].values for name in names]))
        first = min(self.ranks.values())
        return {name for name, tie in zip(names, kept, strict=True) if tie or self.ranks[name] == first}


def ties_with_best(values: np.ndarray) -> np.ndarray:
    """Which rows of (optimizers, seeds) are not shown to be worse than the one with the least mean.

    Each is compared with it by a two-sided paired t test. Holm's correction over these tests also pays for the choice
    of the best, since any of the others could have been chosen.
    """
    best, seeds = values.mean(1).argmin(), values.shape[1]
    gaps = values - values[best]
    with np.errstate(divide="ignore", invalid="ignore"):
        t = gaps.mean(1) / gaps.std(1, ddof=1) * math.sqrt(seeds)
    p = np.nan_to_num(2 * special.stdtr(seeds - 1, -t), nan=1.0)  # 0/0: the best itself, and any copy of it
    return np.insert(holm(np.delete(p, best)) > 1 - CONFIDENCE, best, True)


def untrained(curves: Sequence[Curve], measure: Measure) -> float:
    """The signed mean of the measure at step 0, or NaN if no run has it."""
    starts = [value for curve in curves if curve.rows and math.isfinite(value := curve[measure.key][0])]
    return measure.sign * fmean(starts) if starts else math.nan


def with_stand_ins(values: np.ndarray, start: float) -> np.ndarray:
    """Signed values, in which each NaN stands as the worse of the untrained model's `start` and the worst other one."""
    return np.where(np.isnan(values), np.fmax.reduce(values, initial=start), values)


def reported_measure(condition: StoredCondition, records: Sequence[ArmRecord]) -> Measure:
    """The condition's metric on the test set, or else on the validation set, or else the training loss."""
    runs = (run for record in records for choice in record["choices"].values() for run in choice["runs"])
    measured = {key for run in runs for row in run["rows"][-1:] + run["rows"][:1] for key in row}
    if named := condition.get("metric"):
        wanted = [(named["name"], named["higher"])]
    else:
        wanted = [("accuracy", True)] * (not _is_language(condition)) + [("loss", False)]
    candidates = (Measure(f"{split}/{name}", higher) for split in metrics.HELD_OUT for name, higher in wanted)
    if named and not measured:  # no optimizer has a run
        return next(candidates)
    return next((measure for measure in candidates if measure.key in measured), Measure("loss"))


def score_rows(standings: Standings, suspects: Standings, errors: Mapping[str, str]) -> Iterator[Row]:
    """The `suspects` keep their own figures, but are compared with no other."""
    for name, entry in standings.entries.items():
        rank, tied = standings.ranks[name], name in standings.tied
        place = {"rank": rank, "best": tied and rank == min(standings.ranks.values()), "tied": tied}
        yield _score_row(standings.rule, name, entry) | place | {"error": errors.get(name, "")}
    for name, entry in suspects.entries.items():
        yield _score_row(suspects.rule, name, entry) | {"status": "suspect", "best": False, "tied": False}


def edges_of(record: ArmRecord, rule: str) -> str:
    """The tuned keys whose chosen value lies at an edge. A record from before protocol 4 knows only the step size's."""
    choice = record["choices"][rule]
    return choice.get("edges") or (choice["edge"] and f"optim.lr {choice['edge']}")


def _score_row(rule: str, name: str, entry: Entry) -> Row:
    row: Row = {"rule": rule, "optimizer": name, **entry.measure.columns}
    if (record := entry.record) is None:
        return row | {"seeds": 0, "diverged": 0, "status": "failed"}
    return row | {
        "mean": entry.measure.sign * fmean(entry.values),
        "sd": float(entry.values.std(ddof=1)),
        "seeds": len(entry.curves) - entry.diverged,
        "diverged": entry.diverged,
        "status": "finished" if entry.finished else "diverged",
        "lr": record["choices"][rule]["lr"],
        "variant": record["choices"][rule]["variant"],
        "edges": edges_of(record, rule),
        "trials": len(record["trials"]),
        "gradients_per_step": entry.gradients_per_step,
        "packages": ", ".join(f"{package} {version}" for package, version in record.get("packages", {}).items()),
    }


def _is_language(condition: StoredCondition) -> bool:
    """A study from before protocol 4 does not record its data's kind, but has no other text than ours."""
    target = condition["config"].get("data", {}).get("_target_", "")
    return condition["kind"] == "language" if "kind" in condition else target.startswith(LANGUAGE_DATA)
