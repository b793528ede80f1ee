"""The verdicts on H1, H2 and H3. docs/studies.md fixes their rules."""

import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

from bench.results.study import LEAST_WORKLOADS

LEVEL = 0.05  # two-sided, so a wrong "supported" has a chance of at most 2.5%
PERMUTATIONS = 9999
EXACT_FLIPS = 20  # workloads


@dataclass(frozen=True)
class Verdict:
    """A positive statistic is in the hypothesis's favour."""

    verdict: str
    statistic: float
    p: float
    workloads: int


def h1(table: pd.DataFrame, outcome: str, predictor: str = "predicted") -> Verdict:
    """Across workloads, the outcome rises with the predictor: Spearman's correlation within each basis,
    averaged, against permutations of whole workloads. `table` has a row for each `unit` and `basis`."""
    predicted, measured = _by_workload(table, predictor, outcome)
    count = len(predicted)
    if count < 2:
        return Verdict("inconclusive", math.nan, math.nan, count)
    agreement = _unit_ranks(predicted) @ _unit_ranks(measured).T / predicted.shape[1]

    return _decide(float(agreement.trace()), agreement[np.arange(count), _orders(count)].sum(1), count)


def h2(table: pd.DataFrame, outcome: str, predictor: str = "predicted") -> Verdict:
    """Within a workload, the outcome moves with the predictor: the mean of the workloads' slopes of log
    outcome on log predictor, against flips of their signs."""
    found = slopes(table, outcome, predictor)
    if len(found) < 2:
        return Verdict("inconclusive", math.nan, math.nan, len(found))
    return _decide(float(found.mean()), _flipped_sums(found) / len(found), len(found))


def h3(control: pd.DataFrame, outcome: str) -> Verdict:
    """The sparser the noise, the further AdaGrad is ahead of AdaGrad-Norm: H1 on 1/φ(σ), in the plain basis."""
    plain = control[control["basis"] == "plain"]
    return h1(plain.assign(sparsity=1 / plain["noise_phi"]), outcome, "sparsity")


def slopes(table: pd.DataFrame, outcome: str, predictor: str = "predicted") -> np.ndarray:
    predicted, measured = _by_workload(table, predictor, outcome)
    if not predicted.size:
        return np.empty(0)
    moved = np.log(predicted) - np.log(predicted).mean(1, keepdims=True)
    spread = np.square(moved).sum(1)
    return (moved * bounded_logs(measured)).sum(1)[spread > 1e-18] / spread[spread > 1e-18]


def bounded_logs(outcomes: np.ndarray) -> np.ndarray:
    """Logarithms, with an outright defeat placed a factor of 2 beyond the most extreme finite outcome."""
    with np.errstate(divide="ignore"):
        logs = np.log(outcomes)
    limit = np.abs(logs[np.isfinite(logs)]).max(initial=0) + math.log(2)
    return logs.clip(-limit, limit)


def _by_workload(table: pd.DataFrame, *columns: str) -> tuple[np.ndarray, np.ndarray]:
    """Two (workloads, bases) arrays, of the workloads that are complete in every basis."""
    wide = table.pivot(index="unit", columns="basis", values=list(columns)).astype(float).dropna()
    if wide.empty:
        return np.empty((0, 0)), np.empty((0, 0))
    return wide[columns[0]].to_numpy(), wide[columns[1]].to_numpy()


def _unit_ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, centred and of length 1, or 0 where they are all tied."""
    ranks = stats.rankdata(values, axis=0) - (len(values) + 1) / 2
    return ranks / np.linalg.norm(ranks, axis=0).clip(min=1e-12)


@cache
def _orders(count: int) -> np.ndarray:
    """Every permutation, or the identity and PERMUTATIONS random ones. Made once: a report needs dozens of tests,
    and scipy.stats.permutation_test spends most of its time on this."""
    if math.factorial(count) <= PERMUTATIONS:
        return np.array(list(itertools.permutations(range(count))))
    identity = np.tile(np.arange(count), (PERMUTATIONS, 1))
    return np.vstack([identity[0], np.random.default_rng(0).permuted(identity, axis=1)])


def _flipped_sums(values: np.ndarray) -> np.ndarray:
    """Their sums under every choice of signs, or under their own and PERMUTATIONS random ones."""
    if len(values) > EXACT_FLIPS:
        return np.append(np.random.default_rng(0).choice([-1, 1], (PERMUTATIONS, len(values))) @ values, values.sum())
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums + value, sums - value])
    return sums


def _decide(observed: float, null: np.ndarray, workloads: int) -> Verdict:
    tie = 1e-12 * np.abs(null).max()
    p = min(1.0, 2 * float(min(np.mean(null >= observed - tie), np.mean(null <= observed + tie))))
    decided = workloads >= LEAST_WORKLOADS and p <= LEVEL
    word = "inconclusive" if not decided else "supported" if observed > 0 else "contradicted"
    return Verdict(word, observed, p, workloads)
