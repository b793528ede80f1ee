"""The verdicts on H1, H2 and H3. docs/studies.md states their rules.

The workload is the unit of evidence: every p comes from giving each workload another's predictions, and every interval
from leaving out one workload at a time. No sum here is a matrix product, whose last bit depends on the BLAS kernel.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import special, stats

from bench.experiment.outcomes import holm
from bench.results.study import LEAST_WORKLOADS

LEVEL = 0.05  # two-sided, and for all of a study's tests together
PERMUTATIONS = 9999
ROUNDING = 1e-9  # a difference of logarithms below this is no difference

Key = TypeVar("Key")


@dataclass(frozen=True)
class Verdict:
    """One test. A positive statistic is in the hypothesis's favour, and NaN means that it could not be tested."""

    workloads: int
    statistic: float = math.nan
    low: float = math.nan  # the statistic's 95% interval, which is not corrected for the number of tests
    high: float = math.nan
    p: float = math.nan
    p_holm: float = math.nan  # equal to p until `corrected` has seen the other tests

    @property
    def verdict(self) -> str:
        if self.workloads >= LEAST_WORKLOADS and self.p_holm <= LEVEL:
            return "supported" if self.statistic > 0 else "contradicted"
        return "inconclusive"


def h1(table: pd.DataFrame, outcome: str, predictor: str = "predicted") -> Verdict:
    """Across workloads, the outcome rises with the predictor. `table` has a row for each `unit` and `basis`."""
    return across_workloads(*by_workload(table, predictor, outcome))


def h2(table: pd.DataFrame, outcome: str, predictor: str = "predicted") -> Verdict:
    """Where a basis moves one workload's prediction more than it moves the others', it moves the outcome more too."""
    predicted, measured = by_workload(table, predictor, outcome)
    return within_workloads(np.log(predicted), bounded_logs(measured))


def h3(control: pd.DataFrame, outcome: str) -> Verdict:
    """The sparser the noise, the further AdaGrad is ahead of AdaGrad-Norm: H1 on 1/φ(σ), in the plain basis."""
    plain = control[control["basis"] == "plain"]
    return h1(plain.assign(sparsity=1 / plain["noise_phi"]), outcome, "sparsity")


def corrected(tests: Mapping[Key, Verdict]) -> dict[Key, Verdict]:
    """With Holm's correction over those that could be made."""
    made = [key for key in tests if not math.isnan(tests[key].p)]
    raised = holm(np.array([tests[key].p for key in made])).tolist()
    return {**tests, **{key: replace(tests[key], p_holm=p) for key, p in zip(made, raised, strict=True)}}


def across_workloads(predicted: np.ndarray, measured: np.ndarray) -> Verdict:
    """Spearman's correlation within each basis, averaged over the bases. Both arrays are (workloads, bases)."""
    if len(predicted) < 2:
        return Verdict(len(predicted))
    p = _two_sided_p(_shuffled_products(_unit_ranks(predicted), _unit_ranks(measured)).sum(1))
    low, high = np.tanh(_jackknife_interval(_fisher_z, predicted, measured)).tolist()
    return Verdict(len(predicted), float(_mean_correlation(predicted, measured)), low, high, p, p)


def within_workloads(predicted: np.ndarray, measured: np.ndarray) -> Verdict:
    """The least-squares slope of `measured` on `predicted`, with a level for each workload and one for each basis.

    Both arrays are (workloads, bases), and hold logarithms. Each shuffle's slope is divided by its own standard error.
    The bare slope would find an effect wherever the workloads whose predictions vary most also have the noisiest
    outcomes.
    """
    if len(predicted) < 2 or not _interactions(predicted).any():
        return Verdict(len(predicted))
    products = _shuffled_products(_interactions(predicted), _interactions(measured))
    p = _two_sided_p(products.sum(1) / np.sqrt(np.square(products).sum(1)).clip(min=ROUNDING**2))
    low, high = _jackknife_interval(_two_way_slope, predicted, measured)
    return Verdict(len(predicted), float(_two_way_slope(predicted, measured)), low, high, p, p)


def bounded_logs(outcomes: np.ndarray) -> np.ndarray:
    """Logarithms, with an outright defeat placed a factor of 2 beyond the most extreme finite outcome."""
    with np.errstate(divide="ignore"):
        logs = np.log(outcomes)
    limit = np.abs(logs[np.isfinite(logs)]).max(initial=0) + math.log(2)
    return logs.clip(-limit, limit)


def by_workload(table: pd.DataFrame, predictor: str, outcome: str) -> tuple[np.ndarray, np.ndarray]:
    """Two (workloads, bases) arrays, of the workloads that are complete in every basis."""
    wide = table.pivot(index="unit", columns="basis", values=[predictor, outcome]).astype(float).dropna()
    if wide.empty:
        return np.empty((0, 0)), np.empty((0, 0))
    return wide[predictor].to_numpy(), wide[outcome].to_numpy()


# The statistics take (..., workloads, bases), so that the jackknife needs one call for all of its subsets.


def _unit_ranks(values: np.ndarray) -> np.ndarray:
    """Each basis's ranks, centred and of length 1, or 0 where they are all tied."""
    ranks = stats.rankdata(values, axis=-2) - (values.shape[-2] + 1) / 2
    return ranks / np.sqrt(np.square(ranks).sum(-2, keepdims=True)).clip(min=ROUNDING)


def _mean_correlation(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    return (_unit_ranks(predicted) * _unit_ranks(measured)).sum(-2).mean(-1)


def _fisher_z(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """The correlation on the scale on which its error is symmetric."""
    return np.arctanh(_mean_correlation(predicted, measured).clip(ROUNDING - 1, 1 - ROUNDING))


def _interactions(values: np.ndarray) -> np.ndarray:
    """What is left without each workload's mean and each basis's mean."""
    left = values - values.mean(-1, keepdims=True)
    left = left - left.mean(-2, keepdims=True)
    return np.where(np.abs(left) > ROUNDING, left, 0.0)


def _two_way_slope(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    x, y = _interactions(predicted), _interactions(measured)
    with np.errstate(invalid="ignore"):
        return (x * y).sum((-2, -1)) / np.square(x).sum((-2, -1))


def _jackknife_interval(
    statistic: Callable[[np.ndarray, np.ndarray], np.ndarray], predicted: np.ndarray, measured: np.ndarray
) -> tuple[float, float]:
    """A t interval, with the standard error from the statistic's values without each workload in turn."""
    if (count := len(predicted)) < LEAST_WORKLOADS:
        return math.nan, math.nan
    others = np.array([np.delete(np.arange(count), left_out) for left_out in range(count)])
    error = statistic(predicted[others], measured[others]).std() * math.sqrt(count - 1)
    centre, reach = float(statistic(predicted, measured)), float(special.stdtrit(count - 1, 1 - LEVEL / 2) * error)
    return centre - reach, centre + reach


def _shuffled_products(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """(shuffles, workloads): Σ over the bases of a workload's prediction times the outcome that a shuffle gives it."""
    products = (predicted[:, None] * measured[None]).sum(-1)
    return products[np.arange(len(products)), shuffles(len(products))]


@cache
def shuffles(count: int) -> np.ndarray:
    """The identity, then every other permutation or PERMUTATIONS random ones. Made once: a report needs dozens of
    tests, and scipy.stats.permutation_test spends most of its time on this."""
    if math.factorial(count) <= PERMUTATIONS:
        return np.array(list(itertools.permutations(range(count))))
    identity = np.tile(np.arange(count), (PERMUTATIONS, 1))
    return np.vstack([identity[0], np.random.default_rng(0).permuted(identity, axis=1)])


def _two_sided_p(shuffled: np.ndarray) -> float:
    """Twice the smaller tail at the first value, which is the one that was observed."""
    observed, tie = shuffled[0], 1e-12 * np.abs(shuffled).max()
    return min(1.0, 2 * float(min(np.mean(shuffled >= observed - tie), np.mean(shuffled <= observed + tie))))
