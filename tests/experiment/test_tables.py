"""A whole study's tables, from made-up records."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest

from bench.errors import InputError
from bench.experiment.budget import expected_best
from bench.experiment.tables import tabulate
from bench.results import load_study
from bench.results.study_folder import StudyFolder
from tests.made_up import OPTIMIZERS, STEPS, WORKLOADS, made_up_study, write_records

FEW = {"optimizers": OPTIMIZERS[:4], "workloads": {"net": "image", "gpt": "language"}, "seeds": 3, "trials": 6}


@pytest.fixture
def make(tmp_path):
    folders = itertools.count()
    return lambda **options: made_up_study(tmp_path / str(next(folders)), **FEW | options)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    return made_up_study(tmp_path_factory.mktemp("board"), gradients={"sophia": 2}, checkpoints=6)


def test_scores_and_ranks_follow_from_the_runs_outcomes(board):
    outcomes = board.outcomes
    finals = outcomes["test_loss"].where(outcomes["workload"].str.endswith("gpt"), outcomes["test_accuracy"])
    expected = finals.groupby([outcomes["condition"], outcomes["optimizer"]], sort=False).agg(["mean", "std"])
    results = board.results
    assert results[["mean", "sd"]].to_numpy() == pytest.approx(expected.to_numpy())
    ranks = results["mean"].where(~results["higher"], -results["mean"]).groupby(results["condition"]).rank()
    assert results["rank"].tolist() == ranks.tolist()
    by_rank = ranks.groupby(results["optimizer"]).mean().sort_values()
    assert board.ranking["mean_rank"].tolist() == pytest.approx(by_rank.tolist())
    assert board.ranking.set_index("optimizer")["mean_rank"].to_dict() == pytest.approx(by_rank.to_dict())
    counts = ["workloads", "trials_least", "trials_most", "tuning_runs", "confirming_runs", "comparison_runs"]
    assert board.ranking[counts].drop_duplicates().to_numpy().tolist() == [[6, 16, 16, 6 * 19, 6 * 3, 6 * 5]]
    assert set(results["packages"]) == {"", "pytorch_optimizer 3.8.0"}


def test_gradient_evaluations_are_counted_beside_steps(board):
    curves, rows = board.curves, board.conditions
    assert (curves["gradient_evaluations"] == curves["step"] * (1 + (curves["optimizer"] == "sophia"))).all()
    ratios = (rows["speedup"] / rows["speedup_gradients"]).tolist()
    assert ratios == pytest.approx((1 + (rows["challenger"] == "sophia")).tolist())


def test_a_study_with_the_validation_rule_alone_judges_nothing(board):
    verdict = board.verdict
    assert [verdict[key] for key in ("judged", "headline", "equal_budgets", "failed")] == [
        False,
        "validation",
        True,
        [],
    ]
    assert {verdict[h][outcome]["verdict"] for h in ("h1", "h2", "h3") for outcome in ("ratio", "speedup")} == {
        "inconclusive"
    }
    assert {"rules", "claims", "missing", "suspect", "protocol_version", "earlier"} <= verdict.keys()


def with_geometry(condition, optimizer, record):
    for run in record.get("path", {"runs": []})["runs"]:
        run["rows"] = [row | {"predict/ratio": len(condition) + ord(condition[0]) / 200} for row in run["rows"]]


@pytest.mark.parametrize(
    ("options", "judged"),
    [
        ({}, True),
        ({"edit": None}, False),
        ({"rules": ("validation",)}, False),
        ({"optimizers": ("sgd", "adam")}, False),
        ({"workloads": FEW["workloads"]}, False),
        ({"failed": ["sgd"]}, False),
        ({"optimizers": ("adam", "sgd", "adagrad"), "failed": ["adam"]}, False),
        ({"optimizers": ("adam", "sgd", "adagrad"), "failed": [("news_bag / plain", "adam")]}, False),
        ({"optimizers": ("sgd", "adagrad", "adam"), "failed": ["adam"]}, True),
    ],
)
def test_the_prediction_is_judged_only_where_it_can_be(make, options, judged):
    able = {"optimizers": ("sgd", "adagrad"), "workloads": WORKLOADS, "rules": ("loss",), "edit": with_geometry}
    assert make(**able | options, checkpoints=3).verdict["judged"] is judged


def test_budgets_are_unequal_if_one_optimizer_has_other_trials(make):
    study = make(trials={"sgd": 6, "momentum": 6, "adagrad": 7, "adam": 0})
    assert study.verdict["equal_budgets"] is False
    assert study.budget.groupby("optimizer")["budget"].max().to_dict() == {"sgd": 6, "momentum": 6, "adagrad": 7}


@pytest.mark.parametrize("rule", ["loss", "validation"])
@pytest.mark.parametrize("failed", ["sgd", "adam", ("net / plain", "sgd"), ("net / plain", "adam")], ids=str)
def test_a_failure_ranks_last_and_leaves_the_others_in_place(make, failed, rule):
    whole, study = make(rules=[rule]), make(rules=[rule], failed=[failed])
    lost = study.results["status"] == "failed"
    assert lost.sum() == (2 if isinstance(failed, str) else 1)
    assert (study.results["rank"][lost] == 4).all()
    assert study.verdict["failed"] == study.results[lost][["condition", "optimizer", "error"]].to_dict("records")
    assert all(each["error"].startswith("RuntimeError") for each in study.verdict["failed"])
    assert (study.verdict["missing"], study.verdict["equal_budgets"]) == ([], True)
    kept = ["condition", "optimizer", "mean", "sd"]
    pd.testing.assert_frame_equal(study.results[~lost][kept], whole.results[~lost][kept])
    assert study.results["rank"][~lost].tolist() == whole.results[~lost].groupby("condition")["rank"].rank().tolist()
    pd.testing.assert_frame_equal(study.budget, whole.budget.merge(study.results[~lost][kept[:2]]))
    assert np.isinf(study.performance[lost][["cost", "factor"]]).all(axis=None)
    ranking, name = study.ranking.set_index("optimizer"), study.verdict["failed"][0]["optimizer"]
    assert (ranking["conditions"].tolist(), ranking.loc[name, "failed"]) == ([2] * 4, lost.sum())
    assert ranking.index[-1] == name or (rule == "validation" and lost.sum() == 1)
    assert set(ranking["by"]) == {"held_out" if rule == "validation" or failed == "sgd" else "speedup"}


def test_a_study_in_which_everything_failed_has_its_tables(make):
    study = make(failed=OPTIMIZERS)
    assert (set(study.results["status"]), study.results["tied"].any(), len(study.ranking)) == ({"failed"}, False, 4)
    assert set(study.results["metric"]) == {"test/accuracy", "test/loss"}
    with pytest.raises(InputError, match="its baseline has failed"):
        study.path_runs("net / plain")


def test_a_further_pair_outlives_a_failed_baseline_and_a_failure_is_listed_beside_unfinished_work(make):
    folder = make(failed=["sgd"]).folder
    manifest = json.loads((folder / "study.json").read_bytes()) | {"pairs": [["momentum", "adam"]]}
    manifest["conditions"][0]["arms"]["adam"]["record"] = "unfinished"
    (folder / "study.json").write_text(json.dumps(manifest))
    tabulate(StudyFolder(folder))
    study = load_study(folder)
    assert study.verdict["missing"] == [{"condition": "net / plain", "optimizer": "adam"}]
    assert (len(study.verdict["failed"]), len(study.conditions)) == (2, 0)
    assert study.pairs.query("speedup > 0")["condition"].tolist() == ["gpt / plain"]


def test_the_expected_best_is_the_mean_over_all_subsets():
    values = np.array([3.0, -1, 4, 1, 5, 9, 1, 1e6])
    subsets = [[min(own) for own in itertools.combinations(values, n)] for n in range(1, 9)]
    means, deviations = expected_best(values)
    assert means == pytest.approx([np.mean(own) for own in subsets])
    assert deviations == pytest.approx([np.std(own) for own in subsets])


def test_the_expected_best_of_n_uniforms_is_one_over_n_plus_one():
    means = np.mean([expected_best(own)[0] for own in np.random.default_rng(0).random((2000, 8))], 0)
    assert means == pytest.approx(1 / np.arange(2, 10), rel=0.04)
    count = 5000  # the order statistics' own means, for which it is exact
    assert expected_best(np.arange(1, count + 1) / (count + 1))[0] == pytest.approx(1 / np.arange(2, count + 2))


@pytest.mark.parametrize(("rule", "expected"), [("validation", [0.5, 0.9, 0.1]), ("loss", [1.0, 3.0, 3.0])])
def test_the_budget_curve_takes_the_tuning_seeds_alone_and_a_divergence_is_no_better_than_no_training(
    make, rule, expected
):
    def edit(condition, optimizer, record):
        for trial, score, loss in zip(record["trials"], [0.5, 0.9, None], [1.0, 3.0, None], strict=True):
            trial.update(first_score=score, first_loss=loss, score=0.99, loss=0.01, diverged=1)

    rows = make(trials=3, rules=[rule], edit=edit).budget.query("condition == 'net / plain' and optimizer == 'adam'")
    best = max if rule == "validation" else min
    subsets = [np.mean([*map(best, itertools.combinations(expected, n))]) for n in (1, 2, 3)]
    assert rows["expected"].tolist() == pytest.approx(subsets, abs=1e-4)  # the untrained accuracy is 0.1003
    assert set(rows["metric"]) == {"validation/accuracy" if rule == "validation" else "loss"}


def decays(rates):
    """Each run's loss is exp(−rate·t/T), its test loss the square of that, and its accuracy rises in a line."""

    def edit(condition, optimizer, record):
        for run in next(iter(record["choices"].values()))["runs"]:
            for row in run["rows"] * (not run["diverged"]):
                x = rates[optimizer] * row["step"] / STEPS
                figures = {"loss": math.exp(-x), "test/loss": math.exp(-2 * x), "test/accuracy": x / 100}
                row.update({key: value for key, value in figures.items() if key in row})

    return edit


@pytest.mark.parametrize("fastest", [8, 40])
@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({}, {"test/accuracy": 0.04, "test/loss": math.exp(-8)}),
        ({"test_curves": False}, {"loss": math.exp(-4)}),
        ({"rules": ["loss"]}, {"loss": math.exp(-4)}),
    ],
)
def test_the_profiles_cost_is_the_gradients_to_reach_the_median_optimizers_best(make, options, targets, fastest):
    rates = {"sgd": 1, "momentum": 4, "adagrad": fastest, "adam": 99, "adamw": -1}
    study = make(optimizers=[*rates], edit=decays(rates), gradients={"adagrad": 3}, diverged=["adam"], **options)
    costs = np.array([math.inf, STEPS, 3 * STEPS * 4 / fastest, math.inf, math.inf])
    assert study.performance.groupby("metric")["target"].first().to_dict() == pytest.approx(targets)
    assert study.performance["cost"].tolist() == pytest.approx([*costs] * 2)
    assert study.performance["factor"].tolist() == pytest.approx([*costs / costs.min()] * 2)


def test_a_dial_is_judged_only_with_its_predictors_and_with_all_its_doses(tmp_path):
    def measured(condition, optimizer, record):
        for run in record.get("path", {"runs": []})["runs"]:
            run["rows"] = [row | {"predict/r1": float(condition.split("=")[1].split()[0])} for row in run["rows"]]

    def verdict(name, **options):
        sweeps = {"net": {"dose": [1, 2, 4, 8]}}
        write_records(tmp_path / name, OPTIMIZERS[:3], {"net": "image"}, rules=["loss"], sweeps=sweeps, **options)
        manifest = json.loads((tmp_path / name / "study.json").read_bytes())
        for condition in manifest["conditions"]:
            condition.update(workload="net", dial="curvature", dose=str(condition["swept"]["dose"]))
        (tmp_path / name / "study.json").write_text(json.dumps(manifest))
        tabulate(StudyFolder(tmp_path / name))
        return load_study(tmp_path / name).verdict

    assert verdict("whole", edit=measured)["judged"]
    assert not verdict("no probes")["judged"]
    assert verdict("failed", edit=measured, failed=[("net dose=2 / plain", "adagrad")])["claims"] == {}
