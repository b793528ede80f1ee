"""A large model gets fewer products and examples, by a count of its arithmetic."""

import pytest
import torch
from torch import nn

from bench.probes import Snapshot, cost, measure
from bench.probes.examples import Examples
from bench.probes.objective import Objective
from tests.probes.oracles import assert_valid, cross_entropy, dense_hessian


def cost_of(model, inputs, batch_size=4):
    examples = Examples.of((inputs, torch.zeros(len(inputs), dtype=torch.int64)))
    objective = Objective.of(model, lambda model, batch: cross_entropy(model(batch[0]), batch[1]), examples, batch_size)
    return Snapshot(objective.examined()).cost


def test_the_count_is_that_of_the_layers_from_the_first_trainable_one_on(monkeypatch):
    monkeypatch.setattr(cost, "LARGE", 256)
    frozen, grouped = nn.Conv2d(1, 4, 1).requires_grad_(False), nn.Conv2d(4, 6, 3, groups=2)
    model = nn.Sequential(frozen, grouped, nn.ConvTranspose2d(6, 2, 2), nn.Flatten(), nn.Linear(32, 5))
    assert cost_of(model, torch.randn(9, 1, 5, 5)).multiple == 54 * 18 + 54 * 8 + 32 * 5


def test_the_count_covers_attention(monkeypatch):
    monkeypatch.setattr(cost, "LARGE", 256)
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten())
    linear, attention = 3 * (4 * 4 * 4 + 2 * 4 * 8), 2 * 3 * 3 * 4
    assert cost_of(model, torch.randn(9, 3, 4)).multiple == linear + attention


@pytest.mark.parametrize(
    ("multiple", "examples", "products"), [(1, 64, 2000), (4, 64, 500), (10, 32, 200), (22, 16, 120), (1000, 16, 120)]
)
def test_products_are_cut_before_examples(multiple, examples, products):
    found = cost.Cost(64, multiple)
    assert (found.examples, found.products(2000), found.products(30)) == (examples, products, 30)


def test_batch_norm_keeps_a_whole_minibatch(monkeypatch):
    monkeypatch.setattr(cost, "LARGE", 1)
    assert cost_of(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.randn(300, 3), 100).examples == 100


def test_a_search_that_is_cut_short_gives_a_valid_smoothness(monkeypatch):
    monkeypatch.setattr(cost, "LARGE", 1)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    data = torch.randn(16, 6), torch.randint(3, (16,))
    geometry = measure(model, cross_entropy, data, 4, gap=0.002)
    assert 120 < geometry.products <= 120 + len(geometry.smoothness)
    assert_valid(geometry.smoothness, dense_hessian(model, cross_entropy, data))


def test_a_large_run_states_its_gap_and_keeps_what_was_asked_for(train, monkeypatch):
    line = "model=mlp model.hidden=[4] data.subset=300 steps=0 probes.gap=0.002"
    monkeypatch.setattr(cost, "LARGE", 256 * (64 * 4 + 4 * 10) / 20)
    run = train(line)
    row = run.metrics.iloc[0]
    assert row["curvature/examples"] == 64
    assert f"up to {row['curvature/l1'] / row['curvature/l1_lower'] - 1:.1%}" in " ".join(run.summary["notes"])
    wider = train(f"{line} probes.curvature_examples=256 probes.budget=8000 overwrite=true").metrics.iloc[0]
    assert wider["curvature/examples"] == 256
    assert row["curvature/products"] < 400 < wider["curvature/products"]
