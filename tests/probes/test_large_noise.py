"""The routes to σ that a large model takes, tried on small ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.probes import measure
from bench.probes.fast import layers
from bench.problem import Problem
from bench.state import State
from tests.probes.awkward import BATCHES, LAYERS, Case
from tests.probes.oracles import assert_noise, batch_gradients, cross_entropy, error, example_gradients, on
from tests.probes.test_noise import Wired, drawn, routes  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*(requires_grad|use_reentrant)")


@pytest.fixture
def large(monkeypatch):
    for module in ("traits", "example_noise", "minibatch_noise", "fast.per_example", "fast.shortcuts"):
        monkeypatch.setattr(f"bench.probes.{module}.LARGE", 0)
    monkeypatch.setattr(layers, "BLOCK", 6)


AWKWARD = [*(Case((name,)) for name in LAYERS), *(Case(("item",), batches=name) for name in BATCHES)]


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_the_checks_on_three_examples_notice_every_awkward_part(case, large):
    before = State(model=(model := case.model()))
    found = measure(Problem(model, case.items(), case.batch_loss, collate=case.collate), batch_size=4, curvature=False)
    assert before.changes() == []
    assert_noise(found, torch.stack([case.gradient([item, item]) for item in case.items(torch.float64)]))


def language_model(combine=lambda tokens, positions: tokens + positions.to(tokens.device)):
    """As GPT-2: a tied table, positions that are looked up once for all examples, and a layer by addmm."""

    def forward(m, x):
        hidden = combine(m.table(x), m.positions(torch.arange(x.shape[1], device=x.device)[None]))
        hidden = torch.addmm(m.bias, hidden.flatten(0, 1), m.weight).view_as(hidden).tanh()
        return F.linear(hidden, m.table.weight)

    tables = {"table": nn.Embedding(7, 3, padding_idx=2), "positions": nn.Embedding(6, 3)}
    return Wired(forward, **tables, weight=torch.randn(3, 3), bias=torch.randn(3))


POSITIONS = {
    "added": (lambda tokens, positions: tokens + positions.to(tokens.device), set()),
    "added in place": (lambda tokens, positions: tokens.add_(positions), set()),
    "multiplied too": (lambda tokens, positions: (tokens + positions) * positions, {"vmap"}),
    "scaled in place": (lambda tokens, positions: tokens + positions.mul_(2), {"vmap"}),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_tied_and_shared_tables_are_exact_in_blocks(name, large, routes, device):  # noqa: F811
    combine, slower = POSITIONS[name]
    model, data = language_model(combine), (torch.randint(7, (12, 6)), torch.randint(7, (12, 6)))
    moved, placed = on(device, model, data)
    geometry = measure(moved, cross_entropy, placed, 4, curvature=False)
    assert_noise(geometry, example_gradients(model, cross_entropy, data), 1e-5)
    assert routes == slower
    assert "noise/error" not in geometry.metrics()


def test_blocks_do_not_cancel_where_the_mean_is_far_above_the_spread(large):
    model, inputs = (
        Wired(lambda m, x: m.a(torch.stack([x, 0 * x], 1)).sum(1), a=nn.Linear(3, 1, False)),
        torch.randn(64, 3),
    )
    geometry = measure(model, lambda out, _: out.mean(), (inputs + 100, torch.zeros(64)), 1, curvature=False)
    assert_noise(geometry, (inputs + 100).double(), 1e-5)


@pytest.mark.parametrize("kind", ["plain", "in place", "checkpointed", "computed weight"])
def test_layers_that_are_wide_enough_for_our_products(kind):
    forwards = {
        "plain": lambda m, x: m.b(m.a(x).tanh()),
        "in place": lambda m, x: m.b(F.elu(m.a(x), inplace=True)),
        "checkpointed": lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False).tanh()),
        "computed weight": lambda m, x: m.b(F.linear(m.a(x).tanh(), m.a.weight.tanh())),
    }
    model = Wired(forwards[kind], a=nn.Linear(192, 192), b=nn.Linear(192, 3))
    data = torch.randn(40, 192), torch.randint(3, (40,))
    assert_noise(measure(model, cross_entropy, data, 8, curvature=False), example_gradients(model, cross_entropy, data))


@pytest.mark.parametrize("seen", [True, False], ids=["by autograd", "through data"])
def test_a_model_that_writes_to_its_weights_finds_them_unchanged_in_every_chunk(seen, monkeypatch):
    monkeypatch.setattr("bench.probes.traits.workspace", lambda device: 1)

    def forward(m, x):
        (m.a.weight.detach() if seen else m.a.weight.data).mul_(0.5)
        return m.a(x)

    model, data = Wired(forward, a=nn.Linear(3, 2)), (torch.randn(40, 3), torch.randint(2, (40,)))
    geometry = measure(model, cross_entropy, data, 4, curvature=False)
    model.a.weight.data.mul_(0.5)
    assert_noise(geometry, example_gradients(model.a, cross_entropy, data))


def normalised_network():
    blocks = [(nn.Conv2d(a, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for a in (1, 16, 16)]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(256, 10))


def test_few_minibatches_give_the_norms_of_a_long_reference(large, device):
    """Their mean over several networks shows a bias that no single one would."""
    ratios = []
    for seed in range(4):
        torch.manual_seed(seed)
        model, data = normalised_network(), (torch.randn(64, 1, 4, 4), torch.randint(10, (64,)))
        moved, placed = on(device, model, data)
        geometry = measure(moved, cross_entropy, placed, 16, curvature=False)
        row, truth = geometry.metrics(), batch_gradients(model, cross_entropy, drawn(data, 16, 300)).std(0)
        assert 16 <= row["noise/minibatches"] < 128
        assert error(geometry.sigma, truth) == pytest.approx(row["noise/error"], rel=0.3)
        shortfall = row["noise/l1"] / float(geometry.sigma.sum())
        assert 0.9 < (shortfall - 1) * 4 * row["noise/minibatches"] < 2  # 1 for normal values, more for heavier tails
        phi = truth.sum() ** 2 / (len(truth) * truth.square().sum())
        ratios.append([row["noise/l1"] / truth.sum(), row["noise/phi"] / phi])
    assert (torch.tensor(ratios) - 1).abs().max() < 0.1
    assert (torch.tensor(ratios).mean(0) - 1).abs().max() < 0.03


def test_minibatches_go_on_while_a_few_coordinates_hold_the_noise(large):
    model, data = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)), (torch.randn(64, 1), torch.randint(2, (64,)))
    assert measure(model, cross_entropy, data, 16, curvature=False).metrics()["noise/minibatches"] > 64


def unequal(lengths, positions=6):
    """Long sequences have other labels than short ones, so that an example's gradient goes with its mass."""
    tokens = torch.randint(7, (len(lengths), positions))
    labels = torch.where(torch.rand(tokens.shape) < 0.5, lengths[:, None], torch.randint(7, tokens.shape))
    return tokens, labels.masked_fill(torch.arange(positions) >= lengths[:, None], -100)


def ratio_spread(gradients, masses, size, count=100_000):
    """Of many batches' gradients Σnᵢgᵢ / Σnᵢ."""
    times = torch.zeros(count, len(masses)).double()
    times.scatter_add_(1, torch.randint(len(masses), (count, size)), torch.ones(count, size).double())
    shares = (times * masses)[times @ masses > 0]
    gradients = gradients.nan_to_num()
    return ((gradients.T @ (shares / shares.sum(1, keepdim=True)).T.cov()) * gradients.T).sum(1).sqrt()


@pytest.mark.parametrize("route", ["rows", "blocks", "vmap", "many chunks"])
def test_unequal_token_counts_take_one_pass_within_its_stated_error(route, request, monkeypatch, device):
    if route == "blocks":
        request.getfixturevalue("large")
    if route == "many chunks":
        monkeypatch.setattr("bench.probes.traits.workspace", lambda device: 1)
    model = language_model(torch.mul if route == "vmap" else torch.Tensor.add)
    data = unequal(lengths := torch.tensor([0, *torch.randint(2, 7, (23,))]))
    moved, placed = on(device, model, data)
    geometry = measure(moved, cross_entropy, placed, 16, curvature=False)
    row, truth = geometry.metrics(), ratio_spread(example_gradients(model, cross_entropy, data), lengths.double(), 16)
    assert (row["noise/minibatches"], geometry.sigma_exact) == (0, False)
    assert error(geometry.grad, batch_gradients(model, cross_entropy, [data])[0]) < 1e-5
    assert error(geometry.sigma, truth) < row["noise/error"] < 0.063


@pytest.mark.parametrize("kind", ["linear", "table"])
def test_mild_class_weights_take_one_pass(kind, device):
    weights, labels = torch.tensor([1.0, 2.0, 3.0]).double(), torch.randint(3, (40,))

    def weighted(outputs, targets):
        return F.cross_entropy(outputs, targets, weights.to(outputs))

    model = nn.Linear(3, 3) if kind == "linear" else nn.Embedding(5, 3)
    data = torch.randn(40, 3) if kind == "linear" else torch.randint(5, (40,)), labels
    moved, placed = on(device, model, data)
    geometry = measure(moved, weighted, placed, 64, curvature=False)
    assert geometry.metrics()["noise/minibatches"] == 0
    assert error(geometry.sigma, ratio_spread(example_gradients(model, weighted, data), weights[labels], 64)) < 0.01


REFUSED = {
    "a small batch": (2, cross_entropy),
    "labels with time first": (16, lambda out, labels: cross_entropy(out.transpose(0, 1), labels.T)),
    "labels in one list": (16, lambda out, labels: F.cross_entropy(out[labels >= 0], labels[labels >= 0])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_minibatches_serve_where_the_formula_would_be_worse_or_wrong(name):
    (size, loss), model, data = REFUSED[name], language_model(), unequal(lengths := torch.randint(1, 7, (24,)))
    geometry = measure(model, loss, data, size, curvature=False)
    assert geometry.metrics()["noise/minibatches"] == 128
    truth = ratio_spread(example_gradients(model, cross_entropy, data), lengths.double(), size)
    assert error(geometry.sigma, truth) < 0.12


def named_once(m, x):
    m.options["kind"] = m.options["kind"] or "plain"
    return m.a(x)


def louder_after_the_first_call(m, x):
    scale, m.options["kind"] = 2 if m.options["kind"] else 1, "loud"
    return scale * m.a(x)


def counting_after_the_first_call(m, x):
    m.options["calls"] += bool(m.options["kind"])
    m.options["kind"] = "counting"
    return m.a(x) * max(1, m.options["calls"])


@pytest.mark.parametrize("forward", [named_once, louder_after_the_first_call, counting_after_the_first_call])
def test_an_option_that_the_first_call_fills_in_is_no_state_unless_a_later_call_differs(forward):
    model = Wired(forward, a=nn.Linear(3, 2), options={"kind": None, "calls": 0})
    data, probe = (torch.randn(40, 3), torch.randint(2, (40,))), lambda at: {"stateful": at.objective.traits.stateful}
    geometry = measure(model, cross_entropy, data, 4, curvature=False, extra=[probe])
    assert (geometry.metrics()["stateful"], model.options["kind"]) == (forward is not named_once, None)
    assert_noise(geometry, example_gradients(model.a, cross_entropy, data))
