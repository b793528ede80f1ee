import math
from dataclasses import replace

import numpy as np
import pytest

from bench import study, theory
from bench.reporting.style import render
from bench.reporting.synthetic import figures
from bench.results import load_study

SMALL = """
workloads:
  $mine^$: data.dimension=4,8
  horizon: model.family=control model.jitter=0 steps=4,16
  map: model.gradient_density=0.2,1 model.curvature_density=0.25,1 model.jitter=0
shared: model=quadratic data=noise data.dimension=16 batch_size=1 steps=8 probes.count=2 probes.curvature_count=0
optimizers:
  plain: optim=sgd optim.lr=1
  adaptive: optim=adagrad optim.lr=0.25
seeds: {tune: 1, compare: 2}
"""


def run(out, *words):
    return load_study(study.main([*words, "launcher.workers=1", "device=cpu", f"out={out}"]))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    (folder / "small.yaml").write_text(SMALL)
    return run(folder / "out", f"study={folder / 'small.yaml'}")


def drawn(found):
    return {stem: figure for stem, _, figure in figures(found)}


def lines(figure):
    return {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}


@pytest.mark.parametrize(("family", "ratio"), [("favours_adagrad", 2.42), ("favours_sgd", 0.68), ("control", 1.58)])
def test_each_family_has_its_known_ratio(family, ratio, tmp_path):
    """The expected ratios come from a separate implementation."""
    found = run(tmp_path, "study=synthetic", f"only={family}", "data.dimension=16")
    (row,) = found.conditions.query("rule == 'gradient'").itertuples()
    assert row.ratio == pytest.approx(ratio, rel=0.2)
    assert not row.ratio_low < 1 < row.ratio_high
    assert not row.judged


def test_the_figures_show_the_gradient_rules_ratios_where_they_belong(small):
    shown, ratios = drawn(small), small.conditions.query("rule == 'gradient'").set_index("condition")["ratio"]
    assert lines(shown["synthetic-dimension"])[r"\$mine^\$"].tolist() == ratios.filter(like="mine").tolist()
    cells = {tuple(np.exp(t.get_position()).round(9)): t.get_text() for t in shown["synthetic-map"].axes[0].texts}
    assert len(cells) == 4
    corner = ratios["map model.gradient_density=1 model.curvature_density=0.25 / plain"]
    assert float(cells[0.25, 1].strip("()")) == pytest.approx(corner, rel=0.01)
    assert all(render(figure, "png") for figure in shown.values())


def test_the_bounds_in_the_figure_are_those_of_the_known_constants(small):
    flat, shown = np.full(16, 1 / 16), lines(drawn(small)["synthetic-bounds"])
    problem = theory.Constants.of(0.5, flat, 0.3 * flat, flat)
    expected = [[theory.adagrad_bound(problem, 0.5**0.5, t), theory.sgd_l1_bound(problem, t)] for t in (4, 16)]
    np.testing.assert_allclose(np.c_[shown["AdaGrad, Theorem 3.6"], shown["SGD, eq. 16"]], expected, rtol=0.01)
    runs = small.outcomes.query("rule == 'gradient' and optimizer == 'plain' and workload == 'horizon steps=16'")
    assert shown["SGD, measured"][1] == pytest.approx(runs["grad_l1"].mean())


def test_an_unfinished_study_gets_the_figures_that_it_can(small):
    assert not drawn(replace(small, conditions=small.conditions[:0]))
    partial = drawn(replace(small, conditions=small.conditions[4:-2]))
    assert list(partial) == ["synthetic-map", "synthetic-bounds"]
    assert len(partial["synthetic-map"].axes[0].texts) == 3


def test_defeats_and_missing_probes_can_be_drawn(small):
    lost = small.conditions.assign(ratio=math.inf, ratio_low=0.0, ratio_high=math.inf, predicted=math.nan)
    shown = drawn(replace(small, conditions=lost, geometry=small.geometry.drop(columns="curvature/l1")))
    assert np.isnan(lines(shown["synthetic-bounds"])["SGD, eq. 16"]).all()
    assert [bool(render(figure, "png")) for figure in shown.values()] == [True] * 3


def test_a_study_of_networks_has_no_synthetic_figure(small):
    choices = {"choices": {"model": "cnn", "data": "digits", "basis": "plain"}, "model": {}}
    conditions = [each | {"config": each["config"] | choices} for each in small.manifest["conditions"]]
    assert figures(replace(small, manifest=small.manifest | {"conditions": conditions})) == []
