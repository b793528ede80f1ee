"""docs/leaderboard.md says what its stored runs say, and those were made by the shipped study."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench.experiment.search import draws
from bench.study import read_request

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def runs():
    table = pd.read_csv(DOCS / "leaderboard" / "outcomes.csv")
    return table.assign(
        score=np.where(table["workload"].str.endswith("gpt"), table["test_loss"], 100 * table["test_accuracy"])
    )


@pytest.fixture(scope="module")
def ranks(runs):
    """Optimizers by workloads. One that diverged comes last."""
    signed = (
        runs["score"]
        .where(runs["workload"].str.endswith("gpt"), -runs["score"])
        .where(runs["status"] == "finished", 1e9)
    )
    return signed.groupby([runs["optimizer"], runs["workload"]]).mean().round(9).unstack().rank()


def test_the_table_follows_from_the_fresh_runs(runs, ranks):
    lines = re.findall(
        r"^\| (\S+) \| (.* ± .*) \| ([\d.]+) \[.*\] \|$", (DOCS / "leaderboard.md").read_text("utf-8"), re.M
    )
    assert len(lines) == 13
    for optimizer, cells, mean_rank in lines:
        assert float(mean_rank) == pytest.approx(ranks.loc[optimizer].mean(), abs=0.051)
        own = runs[runs["optimizer"] == optimizer].groupby("workload", sort=False)
        for cell, (_, seeds) in zip(cells.split(" | "), own, strict=True):
            assert ("‡" in cell) == (seeds["status"] != "finished").any()
            mean, spread = re.findall(r"[\d.]+", cell)
            half = 0.51 * 10 ** -len(mean.partition(".")[2])
            expected = [seeds["score"].mean(), seeds["score"].std()]
            assert "‡" in cell or [float(mean), float(spread)] == pytest.approx(expected, abs=half)


def test_the_lead_vanishes_when_the_names_are_shuffled(ranks):
    tables = np.random.default_rng(0).permuted(np.tile(ranks.to_numpy(), (20_000, 1, 1)), axis=1)
    assert (tables.mean(2).min(1) <= ranks.mean(axis=1).min()).mean() < 0.001


def test_the_stored_trials_are_those_that_the_shipped_study_draws():
    design, stored = read_request(["study=leaderboard"]).design, pd.read_csv(DOCS / "leaderboard" / "tuning.csv")
    assert (
        stored.groupby(["condition", "optimizer"])["confirmed"].agg(["size", "sum"]).to_numpy().tolist()
        == [[16, 3]] * 78
    )
    for condition in design.conditions:
        for arm in condition.arms:
            own = stored[(stored["condition"] == condition.name) & (stored["optimizer"] == arm.optimizer)]
            drawn = draws(arm, design.protocol)
            assert own["variant"].tolist() == [draw.variant for draw in drawn]
            assert own["lr"].tolist() == pytest.approx([draw.settings.lr for draw in drawn])
