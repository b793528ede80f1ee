"""The scores of one condition, their ties, and the ranking over conditions, on made-up runs."""

import math

import numpy as np
import pytest
from scipy import stats

from bench.experiment.outcomes import Curve
from bench.experiment.ranking import mean_ranks, mean_ratio, rank
from bench.experiment.standings import Entry, Measure, Standings, reported_measure, score_rows, ties_with_best

LOSS, ACCURACY = Measure("test/loss"), Measure("test/accuracy", higher=True)
STEPS = [0, 10, 40, 90, 160, 250]


def standings(curves, workload="net", rule="validation", measure=LOSS):
    """`curves` has each optimizer's runs, or None for one that failed."""
    choice = {"runs": [], "lr": 1.0, "variant": "", "edge": ""}
    record = {"choices": {rule: choice}, "seconds_per_step": 1, "trials": [], "tuning_runs": 0}
    lost = [Curve([], True)] * max(len(own or ()) for own in curves.values())
    entries = {name: Entry(own and record, own or lost, measure) for name, own in curves.items()}
    return Standings(rule, workload, measure, entries)


def ending(finals, measure=LOSS, start=9.0):
    """A run for each final value. None stands for a divergence."""
    first = {"step": 0, "loss": 2, measure.key: start}
    return [Curve([first, {"step": 9, "loss": 1, measure.key: final}], final is None) for final in finals]


def decaying(*rates, cost=1):
    rows = [
        [{"step": t, "loss": math.exp(-rate * t), "test/loss": math.exp(-rate * t)} for t in STEPS] for rate in rates
    ]
    counts = [{"gradient_evaluations": cost * t} if cost > 1 else {} for t in STEPS]
    return [Curve([row | count for row, count in zip(own, counts, strict=True)]) for own in rows]


def scores(measure=LOSS, start=9.0, **finals):
    found = standings({name: own and ending(own, measure, start) for name, own in finals.items()}, measure=measure)
    return {row["optimizer"]: row for row in score_rows(found, Standings("", "", measure, {}), {})}


def column(rows, key):
    return [row[key] for row in rows.values()]


def test_a_score_is_the_mean_and_standard_deviation_and_the_metric_says_which_way_is_better():
    finals = {"a": [0.90, 0.92, 0.94], "b": [0.50, 0.53, 0.54], "c": [0.93, 0.88, 0.92]}
    rows = scores(ACCURACY, 0.1, **finals)
    assert (rows["a"]["mean"], rows["a"]["sd"]) == pytest.approx((0.92, 0.02))
    assert (column(rows, "rank"), column(rows, "best")) == ([1, 3, 2], [True, False, False])
    assert column(rows, "tied") == [True, False, True]
    assert column(scores(**finals), "rank") == [3, 1, 2]


def test_equal_means_share_their_rank_whatever_their_rounding():
    a, b = (np.float32(np.array(right) / 360).tolist() for right in ([349, 351], [350, 350]))
    assert sum(a) != sum(b)
    rows = scores(ACCURACY, 0.1, a=a, b=b, c=[0.5, 0.5])
    assert (column(rows, "rank"), column(rows, "best")) == ([1.5, 1.5, 3], [True, True, False])


def test_a_divergence_counts_as_the_untrained_model_and_ranks_behind_every_finished_optimizer():
    rows = scores(brittle=[0.1, None, 0.1], poor=[8, 8, 8.1], lost=[None] * 3, failed=None, nan=[0.2, math.nan, 12])
    assert (rows["brittle"]["mean"], rows["nan"]["mean"]) == pytest.approx((9.2 / 3, 24.2 / 3))
    assert math.isnan(rows["lost"]["mean"])
    assert column(rows, "rank") == [2, 1, 4, 5, 3]
    assert column(rows, "status") == ["diverged", "finished", "diverged", "failed", "diverged"]
    assert (column(rows, "tied"), column(rows, "seeds")) == ([False, True, False, False, False], [2, 3, 0, 0, 2])


def test_no_divergence_improves_a_rank():
    rng = np.random.default_rng(0)
    for _ in range(50):
        finals = {name: rng.lognormal(2, 1, 3).tolist() for name in "abcd"}  # some end worse than they start
        before = scores(**finals)["a"]["rank"]
        for seed in np.argsort(finals["a"])[::-1]:
            finals["a"][seed] = None
            after = scores(**finals)["a"]
            assert after["rank"] >= before
            assert not after["tied"]
            before = after["rank"]


def test_ties_are_holms_correction_of_scipys_paired_tests():
    rng, counts = np.random.default_rng(0), set()
    for _ in range(40):
        values = rng.normal(size=(6, 5)) + 2 * rng.normal(size=(6, 1)) + 10 * rng.normal(size=5)
        best, expected = values.mean(1).argmin(), np.ones(6, bool)
        tests = sorted((stats.ttest_rel(values[i], values[best]).pvalue, i) for i in range(6) if i != best)
        while tests and tests[0][0] <= 0.05 / len(tests):
            expected[tests.pop(0)[1]] = False
        assert ties_with_best(values).tolist() == expected.tolist()
        counts.add(expected.sum())
    assert len(counts) > 3


def unbolded(equal, worse, seeds, noise, gap=30):
    """(studies, optimizers): who is not tied with the best. The `worse` ones are `gap` standard deviations behind."""
    rng, count = np.random.default_rng(0), equal + worse
    values = rng.normal(size=(2000, count, seeds))
    if noise == "unequal":
        values *= np.geomspace(0.3, 3, count)[:, None]
    values = {"skewed": np.exp(0.5 * values), "counts": np.round(2 * values)}.get(noise, values)
    values[:, equal:] += gap
    return ~np.array([ties_with_best(own) for own in values])


@pytest.mark.parametrize(
    ("equal", "worse", "seeds", "noise"),
    [
        (2, 0, 5, "normal"),
        (2, 10, 5, "normal"),
        (12, 0, 5, "normal"),
        (12, 0, 3, "normal"),
        (12, 0, 5, "unequal"),
        (12, 0, 5, "skewed"),
        (12, 0, 3, "counts"),
    ],
)
def test_an_optimizer_as_good_as_the_best_is_rarely_left_unbolded(equal, worse, seeds, noise):
    left = unbolded(equal, worse, seeds, noise)
    print(f"one: {left[:, :equal].mean():.1%}, any: {left[:, :equal].any(1).mean():.1%}")
    assert left[:, :equal].mean(0).max() < 0.05
    assert left[:, equal:].all()


def test_five_seeds_show_a_gap_that_three_do_not():
    three, five = (unbolded(6, 6, seeds, "normal", gap=4)[:, 6:].mean() for seeds in (3, 5))
    print(f"three seeds: {three:.0%}, five: {five:.0%}")
    assert three < 0.5 < 0.8 < five


@pytest.mark.parametrize(
    ("about", "columns", "expected"),
    [
        ({"kind": "image"}, "test/loss test/accuracy", ACCURACY),
        ({"kind": "language"}, "test/loss test/accuracy", LOSS),
        ({"config": {"data": {"_target_": "bench.builtin.data.text.shakespeare"}}}, "test/loss test/accuracy", LOSS),
        ({"kind": ""}, "test/loss test/mae validation/accuracy", LOSS),
        ({"metric": {"name": "mae", "higher": False}}, "test/loss test/mae validation/mae", Measure("test/mae")),
        ({"metric": {"name": "r2", "higher": True}}, "validation/r2", Measure("validation/r2", True)),
        ({"kind": "noise"}, "loss", Measure("loss")),
    ],
)
def test_the_reported_metric(about, columns, expected):
    record = {"choices": {"loss": {"runs": [{"rows": [dict.fromkeys(columns.split(), 1.0)]}]}}}
    assert reported_measure({"config": {}} | about, [record]) == expected


def test_the_ranking_puts_an_outright_loser_last_but_not_one_who_lost_a_seed():
    rates = [
        {"base": [0.01, 0.01], "steady": [0.02, 0.02], "brittle": [0.2, 0.2], "lost": [0.2, 0.2]},
        {"base": [0.01, 0.01], "steady": [0.08, 0.08], "brittle": [0.2, -0.01], "lost": [-1, -1]},
    ]
    rows = rank([standings({name: decaying(*own[name]) for name in own}, rule="loss") for own in rates], "base")
    assert [(row["optimizer"], row["defeats"]) for row in rows] == [
        ("brittle", 1),
        ("steady", 0),
        ("base", 0),
        ("lost", 1),
    ]
    assert rows[0]["speedup"] == pytest.approx((20 * 20 * 20 * 0.5) ** 0.25)
    assert [rows[1][key] for key in ("speedup", "speedup_low", "speedup_high")] == pytest.approx([4, 4, 4])


def test_the_speed_up_that_ranks_counts_gradient_evaluations():
    curves = {"sam": decaying(0.015, 0.015, cost=2), "base": decaying(0.01, 0.01)}
    base, sam = rank([standings(curves, rule="loss")], "base")
    assert (base["optimizer"], base["by"]) == ("base", "speedup")
    assert [sam[key] for key in ("speedup", "speedup_gradients", "gradients_per_step")] == pytest.approx([1.5, 0.75, 2])
    assert [row["optimizer"] for row in rank([standings(curves)], "base")] == ["sam", "base"]


@pytest.mark.parametrize("rule", ["loss", "validation"])
def test_a_workload_weighs_the_same_however_many_conditions_it_has(rule):
    def condition(workload, rate):
        return standings({"base": decaying(0.02, 0.02), "other": decaying(rate, rate)}, workload, rule)

    first, _ = rank([*[condition("swept", 0.01)] * 9, condition("a", 0.04), condition("b", 0.04)], "base")
    assert (first["optimizer"], first["workloads"], first["conditions"]) == ("other", 3, 11)
    assert (first["mean_rank"], first["speedup"]) == pytest.approx((4 / 3, 2 ** (1 / 3)))


def test_a_speed_ups_interval_is_the_wider_of_scipys_over_seeds_and_over_workloads():
    rng = np.random.default_rng(0)
    for workloads, scale, axis in ((1, (1, 5), 0), (4, (1, 5), 0), (4, (4, 1), 1)):
        logs = rng.normal(size=scale) + 0.01 * rng.normal(size=(workloads, 5))
        found = mean_ratio(logs)
        assert np.log([found.low, found.high]) == pytest.approx(
            stats.ttest_1samp(logs.mean(axis), 0).confidence_interval()
        )


@pytest.mark.parametrize(("workloads", "spread"), [(1, 0), (3, 3), (6, 3), (6, 0)])
def test_a_speed_ups_interval_covers_the_mean_over_all_workloads(workloads, spread):
    rng = np.random.default_rng(0)
    logs = 0.1 * (rng.normal(size=(2000, workloads, 5)) + spread * rng.normal(size=(2000, workloads, 1)))
    covered = np.mean([found.low < 1 < found.high for found in map(mean_ratio, logs)])
    print(f"covered: {covered:.1%}")
    assert 0.94 < covered < 0.995


def places(values):
    """The mean ranks' (value, low, high), each (optimizers,), from (workloads, optimizers, seeds) final losses."""
    conditions = [standings(dict(enumerate(map(ending, own))), str(name)) for name, own in enumerate(values)]
    return np.transpose([(own.value, own.low, own.high) for own in mean_ranks(conditions).values()])


@pytest.mark.parametrize(("count", "workloads", "spread"), [(12, 1, 0), (12, 6, 0), (12, 6, 3), (12, 14, 3), (2, 6, 3)])
def test_a_mean_ranks_interval_covers_the_mean_over_all_workloads(count, workloads, spread):
    """The truth is the mean rank with endless workloads and seeds. The noise of a seed is the unit."""
    rng, skills = np.random.default_rng(0), np.linspace(0, 6, count)
    truth = stats.rankdata(skills + spread * rng.normal(size=(20_000, count)), axis=1).mean(0)
    shape = (200, workloads, count)
    values = (skills + spread * rng.normal(size=shape))[..., None] + rng.normal(size=(*shape, 5))
    _, low, high = np.transpose([places(own) for own in values], (1, 0, 2))
    covered = (low <= truth) & (truth <= high)
    print(f"covered: {covered.mean():.1%}, least: {covered.mean(0).min():.0%}, width: {(high - low).mean():.1f}")
    assert covered.mean() > 0.94
    assert covered.mean(0).min() > 0.9
    assert (high - low).mean() < 0.6 * count


def test_with_shuffled_labels_no_optimizer_stands_out():
    rng = np.random.default_rng(0)
    values = np.arange(12)[:, None] + 0.1 * rng.normal(size=(6, 12, 5))
    _, low, high = places(values)
    assert high[0] < low[6] < high[6] < low[11]
    shuffled = [places([rng.permutation(own) for own in values]) for _ in range(100)]
    apart = np.mean([(low > 6.5) | (high < 6.5) for _, low, high in shuffled])
    leads = np.mean([high[value.argmin()] < np.sort(low)[1] for value, low, high in shuffled])
    print(f"off the middle: {apart:.1%}, clear of all others: {leads:.0%}")
    assert (apart < 0.06, leads) == (True, 0)
