import math
from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy import stats

from bench.experiment import tuning
from bench.experiment.comparison import compare, for_pair, predictions, seed_ratios
from bench.experiment.design import Protocol
from bench.experiment.outcomes import Curve, Interval, counted, outcomes_of, paired_interval, speedup, time_average
from bench.experiment.tuning import Trial

STEPS = np.array([0, 10, 40, 90, 160, 250])
PROTOCOL = Protocol((1000,), (0, 1))


def decaying(rate, size=1.0):
    return Curve([{"step": t, "loss": math.exp(-rate * t), "grad/l1": size, "grad/l2": 1.0} for t in STEPS])


def test_time_average_weights_each_checkpoint_by_its_steps():
    assert time_average(STEPS, 3.0 * STEPS) == pytest.approx(375)
    assert time_average(STEPS, 3.0 * STEPS, start=125) == pytest.approx(562.5)
    assert time_average(STEPS, np.array([100.0, 0, 0, 0, 0, 0])) == pytest.approx(100 * 5 / 250)


def test_speedup_of_exponential_decays_is_the_ratio_of_their_rates():
    assert speedup(decaying(0.01), decaying(0.03)) == pytest.approx(3)
    assert speedup(decaying(0.03), decaying(0.01)) == pytest.approx(1 / 3)
    assert speedup(decaying(0.01), decaying(-0.01)) == 0


@pytest.mark.parametrize("start", [3, -1])
def test_with_a_negative_loss_the_speedup_of_straight_descents_is_the_ratio_of_their_slopes(start):
    slow, fast = (Curve([{"step": t, "loss": start - slope * t} for t in STEPS]) for slope in (0.01, 0.03))
    assert speedup(slow, fast) == pytest.approx(3)


def test_a_loss_that_turns_negative_leaves_no_prediction_that_takes_its_least_to_be_0():
    start = {"loss": 1, "grad/phi": 0.4, "noise/l1": 1, "noise/phi": 0.5, "curvature/l1": 4, "curvature/phi_tilde": 0.1}
    for last, known in ((0.5, True), (-0.5, False)):
        found = predictions({"d": 4, "runs": [{"rows": [start, {"loss": last}]}]}, 16)
        assert (found["r1"], found["predicted"] > 0, found["kappa"] == 0.5) == (2, known, known)


def test_a_ratio_is_the_baselines_over_the_challengers_and_a_divergence_is_a_defeat():
    lost = Curve([], diverged=True)
    found = seed_ratios([decaying(0.01, 6), lost, decaying(0.01)], [decaying(0.02, 2), decaying(0.01), lost])
    assert found["ratio"] == pytest.approx([3, math.inf, 0])
    assert found["speedup"] == pytest.approx([2, math.inf, 0])


def test_paired_intervals_cover_a_planted_ratio_at_their_stated_rate():
    rng = np.random.default_rng(0)
    intervals = [paired_interval(2.5 * rng.lognormal(sigma=0.4, size=5)) for _ in range(4000)]
    assert np.mean([interval.low < 2.5 < interval.high for interval in intervals]) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([2, 3, 0], [2, 3, 0.5]),
        ([0.25, math.inf, 0.5], [0.25, 2, 0.5]),
        ([math.inf, 0, 4], [8, 0.5, 4]),
        ([math.inf, 0], [2, 0.5]),
        ([0.1, 0, 0], [0.1, 0.05, 0.05]),
    ],
)
def test_a_defeat_counts_against_its_side_without_erasing_the_other_seeds(ratios, expected):
    assert counted(ratios) == expected
    logs = np.log(expected)
    wanted = np.exp([logs.mean(), *stats.ttest_1samp(logs, 0).confidence_interval()])
    assert astuple(paired_interval(ratios)) == pytest.approx(wanted)


@pytest.mark.parametrize("ratio", [0, math.inf])
def test_a_defeat_on_every_seed_is_outright(ratio):
    assert paired_interval([ratio] * 3) == Interval(ratio, ratio, ratio)


def test_a_speed_up_is_a_bound_where_one_side_is_there_at_once_or_is_defeated():
    slow, sudden, lost = decaying(0.001), decaying(1), Curve([], diverged=True)
    assert speedup(slow, sudden) == pytest.approx(250 / 10)  # in truth it is 1,000

    def bound(*pairs):
        return compare(*(choice_of(*side) for side in zip(*pairs, strict=True)), range(len(pairs)))["speedup_bound"]

    usual = decaying(0.01), decaying(0.03)
    assert bound(usual, usual) == ""
    assert bound(usual, (slow, sudden)) == bound(usual, (lost, slow)) == "lower"
    assert bound(usual, (sudden, slow)) == bound(usual, (slow, lost)) == "upper"
    assert bound((slow, sudden), (slow, lost)) == ""


def test_columns_known_at_every_step_take_the_place_of_the_checkpoints():
    rows = [{"step": 0, "loss": 4, "grad/l1": 1, "test/loss": 7}, {"step": 2, "loss": 1, "grad/l1": 1, "test/loss": 5}]
    found = outcomes_of(
        Curve(rows, each_step={"step": [0, 1, 2], "loss": [4, 0.5, 1], "grad/l1": [1, 9, 1], "grad/l2": [1] * 3})
    )
    assert (found["grad_l1"], found["least_loss"], found["test_loss"]) == (5, 0.5, 5)


def test_a_saturated_network_with_a_tiny_gradient_cannot_win_the_tuning():
    def trial(lr, last_loss, size):
        rows = [{"step": 0, "loss": 4.2, "grad/l1": size}, {"step": 100, "loss": last_loss, "grad/l1": size}]
        return Trial.of("", lr, [Curve(rows)])

    trials = [trial(0.1, 1.9, 8.0), trial(0.2, 1.8, 9.0), trial(6.4, 2.8, 0.01)]
    assert tuning.choose(trials, "gradient", gate=0.9).lr == 0.1
    assert tuning.choose(trials, "loss", gate=0.9).lr == 0.2
    assert tuning.choose(trials, "gradient", gate=0).lr == 6.4


def test_one_diverged_seed_makes_a_step_size_ineligible():
    trials = [Trial.of("", 1.0, [decaying(0.01)] * 2), Trial.of("", 2.0, [decaying(0.1), Curve([], diverged=True)])]
    assert tuning.choose(trials, "loss", 0.9).lr == 1.0


def valley(best, unstable=math.inf):
    def attempt(points, seeds):
        losses = [abs(math.log2(lr) - best) for _, lr in points]
        return [Trial(*p, int(p[1] > unstable), x, 100 - x, x) for p, x in zip(points, losses, strict=True)]

    return attempt


@pytest.mark.parametrize(("best", "unstable", "size"), [(-3, math.inf, 7), (4, math.inf, 13), (-12, 2**-9, 16)])
def test_the_grid_grows_on_the_lattice_until_the_choice_is_inside(best, unstable, size):
    trials = tuning.search({"": 0.1}, PROTOCOL, valley(best, unstable))
    choice = tuning.choose(trials, "loss", 0.9)
    assert (choice.lr, tuning.edge(trials, choice), len(trials)) == (2.0**best, "", size)
    assert set(np.diff(np.log2([trial.lr for trial in trials]))) == {1}


@pytest.mark.parametrize("survivors", [[2**-3], [2**-6, 2**-3]])
def test_a_survivor_among_diverged_step_sizes_does_not_end_the_search(survivors):
    def attempt(points, seeds):
        found = valley(-11, 2**-10)(points, seeds)
        return [replace(t, diverged=0, loss=50 - t.lr) if t.lr in survivors else t for t in found]

    assert tuning.choose(tuning.search({"": 0.1}, PROTOCOL, attempt), "loss", 0.9).lr == 2**-11


def tuned(attempt):
    protocol = replace(PROTOCOL, confirming_seeds=(1001, 1002))
    grid = tuning.search({"": 0.1}, protocol, attempt)
    return tuning.confirmed(tuning.refined(grid, protocol, attempt), protocol, attempt)


def test_the_grid_is_refined_around_its_choice_and_three_leaders_are_confirmed():
    trials = tuned(valley(-2.6))
    assert [math.log2(t.lr) for t in trials] == pytest.approx([-6, -5, -4, -3.5, -3, -2.5, -2, -1, 0])
    assert [math.log2(t.lr) for t in trials if t.confirmed] == pytest.approx([-3, -2.5, -2])
    assert tuning.choose(trials, "loss", 0.9).lr == 2**-2.5


@pytest.mark.parametrize(("safe", "chosen"), [(2**-2.9, 2**-3), (2**-3.9, 2**-4), (0, None)])
def test_a_step_size_that_passes_the_tuning_seeds_by_luck_is_not_chosen(safe, chosen):
    def attempt(points, seeds):
        return valley(-2.6, safe if 1002 in seeds else math.inf)(points, seeds)

    choice = tuning.choose(tuned(attempt), "loss", 0.9)
    assert (choice and choice.lr) == chosen


def test_a_leader_is_not_overtaken_by_a_step_size_that_was_spared_the_harder_seeds():
    def attempt(points, seeds):
        return [replace(t, loss=t.loss + 10 * len(seeds)) for t in valley(-2.6)(points, seeds)]

    assert tuning.choose(tuned(attempt), "loss", 0.9).lr == 2**-2.5


def test_an_edge_that_remains_at_the_cap_is_flagged():
    trials = tuning.search({"": 0.1}, PROTOCOL, valley(90))
    assert (len(trials), tuning.edge(trials, tuning.choose(trials, "loss", 0.9))) == (31, "high")


def test_the_prediction_is_turned_round_or_left_out_with_the_pair():
    row = {"predicted": 4.0, "predicted_path": 2.0}
    assert for_pair(row, "sgd", "adagrad") == row
    assert for_pair(row, "adagrad", "sgd")["predicted"] == 0.25
    assert all(math.isnan(for_pair(row, "sgd", other)["predicted"]) for other in (None, "sgd", "adagrad_norm"))


def test_the_prediction_along_a_path_takes_each_maximum():
    rows = [
        {"loss": 1, "grad/phi": 0.1, "noise/l1": 2, "noise/l2": 1, "curvature/l1": 1, "curvature/linf": 1},
        {"loss": 0.5, "grad/phi": 0.64, "noise/l1": 1, "noise/l2": 0.5},
        {"loss": 0.1, "grad/phi": 0.2, "noise/l1": 1, "noise/l2": 0.5, "curvature/l1": 16, "curvature/linf": 0.5},
    ]
    # φ̃(L) = 1/4 and φ(σ) = 1/16, so R₁ = 1.6 and R₂ = 0.8·64^¼; with T = 16, a = 1, b = √2 and c = 1.
    expected = (1.6 + 0.8 * 64**0.25 * 2**0.5) / (2 + 2**0.5)
    assert predictions({"d": 64, "runs": [{"rows": rows}]}, 16)["predicted_path"] == pytest.approx(expected)


def curve_of(**columns):
    """Measured at steps 0, 10 and 40, with `_` for `/` in a metric's name."""
    columns = {"step": [0, 10, 40]} | {name.replace("_", "/"): values for name, values in columns.items()}
    return Curve([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def choice_of(*curves):
    runs = [{"rows": curve.rows, "diverged": curve.diverged} for curve in curves]
    return {"runs": runs, "lr": 1.0, "variant": "", "edge": ""}


BUMPY = curve_of(loss=[8, 1, 2], grad_l1=[6, 2, 5], grad_l2=[3, 1, 1], test_loss=[9, 3, 4], test_accuracy=[0, 1, 0.5])
STEADY = curve_of(loss=[8, 4, 0.5], grad_l1=[1, 1, 1], grad_l2=[0.25] * 3)


def test_each_outcome_of_a_run_equals_a_value_worked_out_by_hand():
    gradients = {"grad_l1": (40 + 105) / 40, "grad_l2": (20 + 30) / 40, "grad_l1_late": (3 + 5) / 2, "grad_l1_min": 2}
    losses = {"loss": 2, "least_loss": 1, "test_loss": 4, "test_accuracy": 0.5}
    assert outcomes_of(BUMPY) == pytest.approx(gradients | losses)


def test_each_column_of_a_comparison_equals_a_value_worked_out_by_hand():
    row = compare(choice_of(BUMPY, BUMPY), choice_of(STEADY, STEADY), [0, 1])
    # The worse least loss is 1. Halving every ten steps, the challenger reaches it at step 30.
    expected = {
        "ratio": 3.625,
        "ratio_l2": 5,
        "ratio_density": 0.725,
        "ratio_late": 4,
        "ratio_min": 2,
        "speedup": 1 / 3,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert compare(choice_of(BUMPY, STEADY), choice_of(STEADY, STEADY), [0, 1])["loss_baseline"] == 1.25


def test_never_improving_is_a_defeat_and_two_divergences_are_a_tie():
    lost = Curve([], diverged=True)
    assert speedup(decaying(-0.01), decaying(0.01)) == math.inf
    assert seed_ratios([lost], [lost])["ratio"] == [1]


def test_a_trial_is_the_mean_over_its_seeds():
    trial = Trial.of("", 1.0, [BUMPY, STEADY])
    assert (trial.loss, trial.drop, trial.gradient) == pytest.approx((1.25, 6.75, (3.625 + 1) / 2))


@pytest.mark.parametrize(("drops", "admitted"), [([10, 9.01, 8.99], [10, 9.01]), ([-1, -1.05], [-1])])
def test_the_gate_admits_nine_tenths_of_the_best_drop_and_always_the_best(drops, admitted):
    trials = [Trial("", 1.0, 0, drop=drop, gradient=1.0) for drop in drops]
    assert [trial.drop for trial in tuning.eligible(trials, "gradient", 0.9)] == admitted


def test_a_tie_goes_to_the_smaller_step_size():
    assert tuning.choose([Trial("", lr, 0, loss=1.0) for lr in (2.0, 1.0, 4.0)], "loss", 0.9).lr == 1


def test_the_grid_grows_for_either_rule():
    def attempt(points, seeds):
        return [Trial(variant, lr, 0, abs(math.log2(lr)), 1.0, abs(math.log2(lr) - 5)) for variant, lr in points]

    assert tuning.choose(tuning.search({"": 1.0}, PROTOCOL, attempt), "gradient", 0.9).lr == 2**5


def test_predictors_are_geometric_means_over_the_seeds_starts():
    def run(scale):
        start = {"loss": 1, "predict/ratio": 3 * scale, "noise/phi": 0.1 * scale, "grad/phi": 0.2 * scale}
        return {"rows": [start, dict.fromkeys(start, 0.5)]}

    found = predictions({"d": 4, "runs": [run(1), run(4)]}, 16)
    assert (found["predicted"], found["noise_phi"], found["grad_phi"]) == pytest.approx((6, 0.2, 0.4))
    assert for_pair(found, "adagrad_norm", "adagrad")["predicted"] == pytest.approx(6)


def test_the_speed_ups_target_is_a_least_loss_and_not_a_last_one():
    assert speedup(curve_of(loss=[8, 1, 7]), curve_of(loss=[8, 6, 1])) == pytest.approx(10 / 40)


def test_an_intervals_centre_is_the_geometric_mean():
    assert paired_interval([1, 4, 16]).value == pytest.approx(4)
