"""`measure` on float32 networks, against a dense Hessian and a per-example loop in float64."""

import functools

import numpy as np
import pytest
import torch
from bench.builtin.data.dataset import Spec
from bench.builtin.models.cnn import CNN
from bench.builtin.models.gpt import GPT
from bench.builtin.models.mlp import MLP
from bench.builtin.models.text_classifier import TextClassifier
from bench.builtin.models.vit import ViT
from torch import nn

from bench.probes import measure
from tests.probes.oracles import (
    assert_noise,
    assert_valid,
    cross_entropy,
    dense_hessian,
    error,
    exact,
    example_gradients,
    on,
)

IMAGE, LANGUAGE, SENTENCE = Spec("image", (1, 4, 4), 3), Spec("language", (4,), 5, 5), Spec("sentence", (4,), 3, 5)


class Awkward(nn.Module):
    """One weight used twice, one frozen, and a layer that is never called."""

    def __init__(self, spec):
        super().__init__()
        self.first, self.unused = nn.Linear(16, 6), nn.Linear(3, 3)
        self.second, self.third, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.third.weight = self.second.weight
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.third(self.second(self.first(x.flatten(1)).tanh()).tanh()).tanh())


class Encoder(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens)))


def torch_cnn(spec):
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 3), nn.GELU(), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers)


NETWORKS = {
    "mlp": (IMAGE, functools.partial(MLP, hidden=(6, 6), norm="layer")),
    "cnn": (IMAGE, functools.partial(CNN, channels=(4, 4), norm="group")),
    "gpt": (LANGUAGE, functools.partial(GPT, layers=1, width=4, heads=2, tied=True)),
    "vit": (IMAGE, functools.partial(ViT, patch=2, layers=1, width=4, heads=2)),
    "text_classifier": (SENTENCE, functools.partial(TextClassifier, layers=1, width=4, heads=1)),
    "torch_mlp": (IMAGE, Awkward),
    "torch_cnn": (IMAGE, torch_cnn),
    "torch_encoder": (LANGUAGE, Encoder),
}


def learnable(spec, count=20):
    if spec.kind == "image":
        labels = torch.arange(count) % 3
        return torch.randn(3, 1, 4, 4)[labels] + 0.5 * torch.randn(count, 1, 4, 4), labels
    tokens = torch.randint(5, (count, 4))
    return tokens, (tokens + 1) % 5 if spec.kind == "language" else tokens.amax(1) % 3


def fit(model, data):
    """Down to a loss of 1e-6. With a short memory, Adam keeps its pace as the gradient vanishes."""
    model, data = exact(model), [exact(tensor) for tensor in data]
    optimizer = torch.optim.Adam(model.parameters(), 0.02, betas=(0.9, 0.9), eps=1e-12)
    for _ in range(3000):
        optimizer.zero_grad()
        if (loss := cross_entropy(model(data[0]), data[1])) < 1e-6:
            return model.float()
        loss.backward()
        optimizer.step()
    raise AssertionError(f"The loss is still {loss}.")


@functools.cache
def case(name, stage):
    torch.manual_seed(0)
    spec, build = NETWORKS[name]
    model, data = build(spec), learnable(spec)
    return fit(model, data) if stage == "trained" else model, data


@pytest.mark.parametrize("stage", ["start", "trained"])
@pytest.mark.parametrize("name", NETWORKS)
def test_geometry_agrees_with_the_dense_oracles(name, stage, device):
    model, data = case(name, stage)
    moved, placed = on(device, model, data)
    found = [measure(moved, cross_entropy, placed, 8, seed=seed) for seed in range(3)]
    hessian = dense_hessian(model, cross_entropy, data)

    assert_noise(found[0], example_gradients(model, cross_entropy, data))
    assert error(found[0].loss, cross_entropy(exact(model)(exact(data[0])), data[1]).detach()) < 1e-4
    assert found[0].sigma_exact
    assert found[0].caveats == ()
    for geometry in found:
        assert_valid(geometry.smoothness, hessian)
        assert geometry.smoothness_lower <= geometry.smoothness.sum() <= 1.05 * geometry.smoothness_lower
        assert geometry.lambda_max == pytest.approx(float(torch.linalg.matrix_norm(hessian, 2)), rel=1e-3)
    assert max(g.r1 for g in found) <= 1.1 * min(g.r1 for g in found)


@pytest.mark.parametrize("stage", ["start", "trained"])
def test_the_optimum_of_the_semidefinite_program_lies_between_the_bounds(stage, device):
    cvxpy = pytest.importorskip("cvxpy")
    model, data = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), learnable(IMAGE)
    data = data[0][:, 0, 0], data[1]
    model = fit(model, data) if stage == "trained" else model
    hessian = dense_hessian(model, cross_entropy, data).numpy()
    unit = np.abs(hessian).max()
    scaled, smoothness = (hessian + hessian.T) / (2 * unit), cvxpy.Variable(51)
    constraints = [cvxpy.diag(smoothness) - scaled >> 0, cvxpy.diag(smoothness) + scaled >> 0]
    optimum = unit * cvxpy.Problem(cvxpy.Minimize(cvxpy.sum(smoothness)), constraints).solve("SCS", eps=1e-6)

    moved, placed = on(device, model, data)
    geometry = measure(moved, cross_entropy, placed, 8)
    assert geometry.smoothness_lower <= optimum * (1 + 1e-4)  # the solver's own accuracy
    assert optimum <= float(geometry.smoothness.sum())


def test_unused_parameters_move_only_the_later_predictors(device):
    model, data = on(device, *case("torch_mlp", "start"))
    whole = measure(model, cross_entropy, data, 8, gap=0.005)
    used = measure(model, cross_entropy, data, 8, gap=0.005, parameters=lambda name: "unused" not in name)
    assert len(whole.grad) == len(used.grad) + 12 == 96 + 12 + 42 + 6 + 21
    assert not whole.smoothness[96:108].any()
    with_them, without = whole.metrics(100), used.metrics(100)
    for name in ("r1", "r2", "r1_fair", "r2_fair", "kappa", "ratio"):
        assert with_them[f"predict/{name}"] == pytest.approx(without[f"predict/{name}"], rel=0.02)
    assert with_them["predict/c1"] / without["predict/c1"] == pytest.approx((177 / 165) ** 0.5, rel=0.02)


def test_many_chunks_and_no_kept_graphs_give_the_same_answer(device, monkeypatch):
    for module in ("traits", "example_noise", "fast.products"):
        monkeypatch.setattr(f"bench.probes.{module}.workspace", lambda device: 1)
    monkeypatch.setattr("bench.probes.fast.products.CPU_GRAPH_BYTES", 0)
    model, data = case("torch_mlp", "start")
    moved, placed = on(device, model, data)
    geometry = measure(moved, cross_entropy, placed, 8)
    assert_noise(geometry, example_gradients(model, cross_entropy, data))
    assert_valid(geometry.smoothness, dense_hessian(model, cross_entropy, data))
    assert geometry.smoothness.sum() <= 1.05 * geometry.smoothness_lower
