import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bench.experiment import judge
from bench.experiment.comparison import PREDICTORS
from bench.experiment.verdict import rank_predictors, verdicts

BASES = ["plain", "rotated", "spiked", "equalised"]


def table_of(predicted, measured):
    units, bases = np.indices(predicted.shape)
    columns = {
        "unit": units,
        "basis": np.array(BASES)[bases],
        "predicted": np.exp(predicted),
        "ratio": np.exp(measured),
    }
    return pd.DataFrame(
        {name: column.ravel() for name, column in columns.items()} | {"noise_phi": np.exp(-predicted).ravel()}
    )


def planted(slope, workloads=12):
    rng = np.random.default_rng(0)
    predicted = rng.normal(size=(workloads, 1)) + rng.normal(size=(workloads, 4))
    return table_of(predicted, slope * predicted + 0.3 * rng.normal(size=predicted.shape))


@pytest.mark.parametrize("hypothesis", [judge.h1, judge.h2, judge.h3])
@pytest.mark.parametrize(
    ("slope", "workloads", "expected"),
    [(1, 12, "supported"), (-1, 12, "contradicted"), (5, 5, "inconclusive"), (1, 0, "inconclusive")],
)
def test_the_judge_can_say_each_thing(hypothesis, slope, workloads, expected):
    assert hypothesis(planted(slope, workloads), "ratio").verdict == expected


@pytest.mark.parametrize("own_effects", [0, 2])
@pytest.mark.parametrize("hypothesis", [judge.h1, judge.h2, judge.h3])
def test_with_no_effect_it_says_supported_in_at_most_5_percent(hypothesis, own_effects):
    rng, supported = np.random.default_rng(1), 0
    for _ in range(1000):
        predicted, measured = rng.normal(size=(2, 7, 4)) + own_effects * rng.normal(size=(2, 7, 1))
        shifts = own_effects * rng.normal(size=4)
        # A basis that moved both alike would be H2's own claim, so for H2 it moves the outcome alone.
        table = table_of(predicted + shifts * (hypothesis is not judge.h2), measured + shifts)
        supported += hypothesis(table, "ratio").verdict == "supported"
    assert 5 <= supported <= 50


def test_h1_is_the_mean_of_spearmans_correlations():
    table = planted(0.2)
    expected = np.mean(
        [stats.spearmanr(part["predicted"], part["ratio"]).statistic for _, part in table.groupby("basis")]
    )
    assert judge.h1(table, "ratio").statistic == pytest.approx(expected)


def test_h2_is_the_mean_least_squares_slope_with_an_exact_p():
    table = planted(2, workloads=7)
    slopes = [np.polyfit(np.log(part["predicted"]), np.log(part["ratio"]), 1)[0] for _, part in table.groupby("unit")]
    found = judge.h2(table, "ratio")
    assert (found.statistic, found.p) == pytest.approx((np.mean(slopes), 2 / 2**7))


@pytest.mark.parametrize(("workloads", "error"), [(6, 1e-12), (22, 0.03)])
def test_p_values_are_those_of_scipys_permutation_test(workloads, error):
    table = planted(0.02, workloads).query("basis in ['plain', 'rotated']")
    options = {"vectorized": False, "rng": 1}
    flips = stats.permutation_test((judge.slopes(table, "ratio"),), np.mean, permutation_type="samples", **options)
    assert judge.h2(table, "ratio").p == pytest.approx(flips.pvalue, abs=error)
    plain = table.query("basis == 'plain'")
    ranks = stats.rankdata(plain[["predicted", "ratio"]], axis=0).T
    orders = stats.permutation_test((ranks[0],), lambda x: x @ ranks[1], permutation_type="pairings", **options)
    assert judge.h1(plain, "ratio").p == pytest.approx(orders.pvalue, abs=error)


def test_a_defeat_is_ranked_and_not_dropped():
    table = planted(1)
    fair = [hypothesis(table, "ratio") for hypothesis in (judge.h1, judge.h2)]
    table.loc[table["predicted"].idxmax(), "ratio"] = 0
    table.loc[table["predicted"].idxmin(), "ratio"] = math.inf
    for hypothesis, before in zip((judge.h1, judge.h2), fair, strict=True):
        assert hypothesis(table, "ratio").workloads == 12
        assert -1 < hypothesis(table, "ratio").statistic < before.statistic


def test_a_workload_that_lacks_a_basis_is_left_out():
    assert judge.h1(planted(1).iloc[1:], "ratio").workloads == 11


def test_the_predictor_that_made_the_outcome_ranks_first():
    rng = np.random.default_rng(2)
    others = ("r1", "r2", "r1_fair", "r2_fair", "c1", "c2", "kappa", "grad_phi", "noise_phi", "curvature_phi", "d")
    table = planted(1).assign(rule="loss", **{name: rng.lognormal(size=48) for name in others})
    ranks = pd.DataFrame(rank_predictors(table.assign(speedup=table["c2"] ** 2))).set_index(["outcome", "rank"])
    assert ranks.loc[("ratio", 1), "predictor"] == "predicted"
    assert ranks.loc[("ratio", 1), "error"] == pytest.approx(0.3, abs=0.08)
    assert ranks.loc[("speedup", 1), "predictor"] == "c2"


def test_winners_are_counted_by_prediction_and_interval():
    table = planted(1, workloads=1).assign(predicted=[2, 2, 2, 0.5], rule="loss", speedup=1)
    table = table.assign(ratio_low=[1.1, 0.9, 0.2, 0.1], ratio_high=[3, 3, 0.9, 0.5], speedup_low=1, speedup_high=1)
    winners = verdicts(table, table, ["loss"])["rules"]["loss"]["winners"]["ratio"]
    assert winners == {"adagrad": {"adagrad": 1, "tie": 1, "sgd": 1}, "sgd": {"adagrad": 0, "tie": 0, "sgd": 1}}


@pytest.mark.parametrize(("workloads", "against", "expected"), [(6, 0, "supported"), (6, 1, "inconclusive")])
def test_the_line_lies_at_six_workloads_and_a_p_of_five_per_cent(workloads, against, expected):
    slopes = np.array([-0.1] * against + [1.0] * (workloads - against))  # p is 2/64, or 4/64
    predicted = np.tile([0.0, 1.0], (workloads, 1))
    assert judge.h2(table_of(predicted, slopes[:, None] * predicted), "ratio").verdict == expected


def test_h3_looks_at_the_plain_basis_alone():
    table = planted(1)
    table["ratio"] = table["ratio"].where(table["basis"] == "plain", 1 / table["ratio"])
    assert judge.h3(table, "ratio").verdict == "supported"


def test_a_defeat_stands_a_factor_of_two_beyond_the_most_extreme_outcome():
    assert np.exp(judge.bounded_logs(np.array([0, 0.2, 3, math.inf]))) == pytest.approx([0.1, 0.2, 3, 10])


def test_tied_outcomes_share_their_rank():
    table = planted(1).query("basis == 'plain'")
    table = table.assign(ratio=table["ratio"].clip(upper=table["ratio"].median()))
    expected = stats.spearmanr(table["predicted"], table["ratio"]).statistic
    assert judge.h1(table, "ratio").statistic == pytest.approx(expected)


def test_the_headline_is_the_loss_rules_and_h3_is_against_adagrad_norm():
    def under(rule, slope):
        table = planted(slope).assign(rule=rule, speedup=lambda t: t["ratio"])
        return table.assign(**{f"{outcome}_{end}": 1 for outcome in ("ratio", "speedup") for end in ("low", "high")})

    paper, control = (pd.concat([under("loss", sign), under("gradient", -sign)]) for sign in (1, -1))
    found = verdicts(paper, control, ["loss", "gradient"])
    assert [found[h]["ratio"]["verdict"] for h in ("h1", "h2", "h3")] == ["supported", "supported", "contradicted"]
    assert found["rules"]["gradient"]["h1"]["ratio"]["verdict"] == "contradicted"
    assert all(found["rules"]["loss"][f"{h}_against_adagrad_norm"]["ratio"]["statistic"] < 0 for h in ("h1", "h2"))


def test_a_predictors_error_is_on_workloads_that_the_fit_left_out():
    table = table_of(np.ones((3, 1)), np.array([[0.0], [0], [3]])).assign(rule="loss", speedup=1, d=1)
    table = table.assign(**dict.fromkeys(PREDICTORS, 1))
    errors = {row["predictor"]: row["error"] for row in rank_predictors(table) if row["outcome"] == "ratio"}
    assert errors["constant"] == pytest.approx(math.sqrt((1.5**2 + 1.5**2 + 3**2) / 3))
