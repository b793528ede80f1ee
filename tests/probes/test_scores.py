"""Held-out losses and scores equal one plain call on the whole split, after `model.eval()`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.probes import Snapshot, loss_by_frequency, measure
from bench.probes.examples import Examples
from bench.probes.objective import Objective
from bench.probes.scores import means_over
from bench.problem import Problem
from bench.state import State
from tests.probes.oracles import cross_entropy


def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def scores(model, batch):
    right = (model(batch[0]).argmax(-1) == batch[1]).float()
    return {"token": right[batch[1] >= 0].mean(), "first": right[:, 0].mean(), "nll": loss(model, batch)}


def pooled(model, batch):
    guess, truth = model(batch[0]).argmax(-1) == 1, batch[1] == 1
    f1 = 2 * (guess & truth).sum() / (guess.sum() + truth.sum()).clamp(min=1)
    return {"f1": f1, "accuracy": (guess == truth).float().mean()}


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("fits", [True, False])
def test_a_score_that_is_no_mean_is_that_of_the_whole_split_or_is_left_empty(fits, normalised, monkeypatch):
    monkeypatch.setattr("bench.probes.traits.workspace", lambda device: 2**8)
    monkeypatch.setattr("bench.probes.scores.WHOLE_BYTES", 2**31 * fits)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2) if normalised else nn.Identity())
    test = torch.randn(200, 4), (torch.arange(200) >= 120).long()
    found = measure(Problem(model, test, loss, test=test, scores=pooled), batch_size=8, curvature=False)
    row, expected = found.metrics(), {name: float(value) for name, value in pooled(model.eval(), test).items()}
    assert [row["test/accuracy"], row["test/loss"]] == pytest.approx([expected["accuracy"], loss(model, test).item()])
    assert row["test/f1"] == pytest.approx(expected["f1"] if fits else float("nan"), nan_ok=True)
    assert any("test/f1 is left empty" in caveat for caveat in found.caveats) != fits


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("kept", [0, 2])
def test_a_score_is_a_mean_over_labels_or_over_examples_as_it_was_written(kept, fits, monkeypatch):
    monkeypatch.setattr("bench.probes.scores.WHOLE_BYTES", 2**31 * fits)
    monkeypatch.setattr("bench.probes.traits.workspace", lambda device: 2**12)
    model, test = nn.Linear(4, 3), (torch.randn(120, 8, 4), torch.randint(3, (120, 8)))
    test[1][60:] = model(test[0][60:]).argmax(-1)
    test[1][60:, kept:] = -100
    problem = Problem(model, (test[0][:16], test[1][:16]), loss, test=test, scores=scores)
    row = measure(problem, batch_size=4, curvature=False, extra={"own": lambda at: at.mean(scores, "test")}).metrics()
    with torch.no_grad():
        expected = {name: float(value) for name, value in scores(model, test).items()}
    for prefix in ("test", "own"):
        assert {name: row[f"{prefix}/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert row["test/loss"] == pytest.approx(expected["nll"], rel=1e-5)


class Merging(nn.Linear):
    """Adds its adapter to its frozen weight for evaluation, as a LoRA layer does. It also sharpens its outputs then."""

    def __init__(self):
        super().__init__(4, 3)
        self.adapter, self.merged, self.sharpness = nn.Parameter(torch.randn(3, 4)), False, 1
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged, self.sharpness = not mode, 1 if mode else 2
        return super().train(mode)

    def forward(self, inputs):
        return self.sharpness * F.linear(inputs, self.weight if self.merged else self.weight + self.adapter, self.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layers_own_train_method_decides_what_evaluation_mode_is(dtype):
    model, data = nn.Sequential(Merging()).to(dtype), (torch.randn(20, 4), torch.randint(3, (20,)))
    before, plain = State(model=model), copy.deepcopy(model).float()
    again = {"again": lambda at: at.mean(lambda *args: {"loss": loss(*args)})}
    row = measure(Problem(model, data, loss, test=data), batch_size=4, curvature=False, extra=again).metrics()
    assert before.changes() == []
    assert [row["loss"], row["again/loss"]] == pytest.approx([loss(plain, data).item()] * 2, rel=1e-5)
    assert row["test/loss"] == pytest.approx(loss(plain.eval(), data).item(), rel=1e-5)


def test_a_lone_last_example_is_scored_by_a_model_that_squeezes():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    data = torch.randn(17, 4), torch.rand(17)

    def squeezed(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1])

    row = measure(Problem(model, data, squeezed, test=data), batch_size=8, curvature=False).metrics()
    assert row["test/loss"] == pytest.approx(squeezed(model.eval(), data).item(), rel=1e-5)


def test_a_score_need_not_bear_a_loss_in_float64():
    model, data = nn.Linear(4, 3), (torch.randn(20, 4), torch.randint(3, (20,)))

    def weighted(model, batch):
        return {"own": F.cross_entropy(model(batch[0]), batch[1], reduction="none") @ batch[0][:, 0] / len(batch[1])}

    row = measure(Problem(model, data, loss, test=data, scores=weighted), batch_size=4, curvature=False).metrics()
    assert row["test/own"] == pytest.approx(weighted(model, data)["own"].item(), rel=1e-5)


def test_held_out_examples_that_fill_no_batch_are_reported():
    model = nn.Sequential(nn.Linear(4, 3), nn.Unflatten(0, (8, 1)), nn.Flatten())
    data = torch.randn(20, 4), torch.randint(3, (20,))
    geometry = measure(Problem(model, data, loss, test=data), batch_size=8, curvature=False)
    assert "test figures are from 16 of 20 examples" in geometry.caveats[-1]


def test_a_contrastive_loss_has_no_loss_by_frequency_and_keeps_its_gradient():
    def contrastive(model, batch):
        return F.cross_entropy(model(batch) @ model(batch).T, torch.arange(len(batch)))

    problem = Problem(nn.Linear(4, 3), torch.randn(14, 4), contrastive)
    geometry = measure(problem, batch_size=8, curvature=False, extra=[loss_by_frequency])
    assert geometry.grad is not None
    assert "none by frequency" in geometry.caveats[-1]


@pytest.mark.parametrize("ignored", [False, True])
def test_the_loss_is_exact_where_sigma_took_a_part_of_the_examples(ignored, monkeypatch):
    model, inputs, targets = nn.Linear(3, 4), torch.randn(40, 3), torch.randint(4, (40, 2))
    targets[::3, 1] = -100 if ignored else 0
    seen = []

    def counting(objective, *others):
        seen.append(len(objective.examples))
        return means_over(objective, *others)

    monkeypatch.setattr("bench.probes.snapshot.means_over", counting)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).repeat_interleave(2, 0), batch[1].flatten())

    expected = loss(model, (inputs, targets)).item()
    at = Snapshot(Objective.of(model, loss, Examples.of((inputs, targets)), 4).examined(), examples=16)
    assert at.noise.gradient.loss != pytest.approx(expected, rel=1e-4)
    assert at.losses()["loss"] == pytest.approx(expected, rel=1e-6)
    assert seen == [40 if ignored else 24]
