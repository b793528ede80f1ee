"""Section 3, on our AdaGrad. The noise takes two values, so each expectation is an exact sum over all paths."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from bench.builtin.optim.adagrad import AdaGrad
from hypothesis import given
from hypothesis import strategies as st

from bench import theory

ROUNDING = 1 + 1e-9


@dataclass
class Paths:
    """Every path of AdaGrad on F = ΣLᵢ·xᵢ²/2, or on ΣLᵢ(1 − cos xᵢ). Arrays are (step, path, coordinate)."""

    smoothness: np.ndarray
    sigma: np.ndarray
    start: np.ndarray
    lr: float
    delta: float
    steps: int
    convex: bool = True
    chance: float = 0.5  # of the positive value of the noise, which has mean 0 and variance 1

    def __post_init__(self):
        ups = np.array(list(itertools.product([True, False], repeat=self.steps))).T
        self.weights = np.where(ups, self.chance, 1 - self.chance).prod(0)
        odds = math.sqrt((1 - self.chance) / self.chance)
        noise = np.where(ups, odds, -1 / odds)[..., None] * self.sigma
        x = torch.tensor(np.tile(self.start, (2**self.steps, 1)))
        optimizer, points = AdaGrad(eps=self.delta).optimizer([x], self.lr), [x.numpy().copy()]
        for draw in noise:
            x.grad = torch.from_numpy(self.gradient(points[-1]) + draw)
            optimizer.step()
            points.append(x.numpy().copy())
        self.points = np.stack(points)
        self.grad = self.gradient(self.points[:-1])
        self.g = self.grad + noise
        squares = np.cumsum(self.g**2, 0)
        earlier = np.concatenate([np.zeros_like(squares[:1]), squares[:-1]])
        self.eta = self.lr / (np.sqrt(squares) + self.delta)
        self.eta_hat = self.lr / (np.sqrt(earlier + self.sigma**2 + self.grad**2) + self.delta)
        self.eta_tilde = self.lr / (np.sqrt(earlier[-1] + (self.grad**2).sum(0) + self.sigma**2) + self.delta)

    def loss(self, x):
        return (x**2 / 2 if self.convex else 1 - np.cos(x)) @ self.smoothness

    def gradient(self, x):
        return self.smoothness * (x if self.convex else np.sin(x))

    def expected(self, values):
        return self.weights @ values

    def given_the_past(self, values, step):
        """E[values | the noise before `step`], for each such past. Paths with one past lie together."""
        weights = self.weights.reshape(2**step, -1, 1)
        return (weights * values.reshape(*weights.shape[:2], -1)).sum(1) / weights.sum(1)

    @cached_property
    def constants(self):
        return theory.Constants.of(self.loss(self.start), self.gradient(self.start), self.sigma, self.smoothness)

    @property
    def run(self):
        return self.constants, self.lr, self.steps, self.delta


@st.composite
def paths(draw, convex=(True, False)):
    rng, dim = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 6))
    smoothness, sigma, start = 10 ** rng.uniform(-2, 1, (3, dim))
    lr, delta = 10 ** rng.uniform(-2, 1), draw(st.sampled_from([1e-8, 1e-3, 0.9 / dim]))
    sigma *= draw(st.sampled_from([1, 1, 0]))
    return Paths(
        smoothness,
        sigma,
        start,
        lr,
        delta,
        draw(st.integers(1, 8)),
        draw(st.sampled_from(convex)),
        rng.uniform(0.05, 0.95),
    )


def lemma_3_1(p, t):
    """The left side, F(w_t) − E[F(w_{t+1})], and the two sums on the right."""
    terms = (
        (p.eta_hat * p.grad**2)[t].sum(-1),
        p.loss(p.points[t]) - p.loss(p.points[t + 1]),
        ((p.eta_hat - p.eta) * p.grad * p.g + p.smoothness / 2 * (p.eta * p.g) ** 2)[t].sum(-1),
    )
    return [p.given_the_past(term, t) for term in terms]


@given(paths(convex=[True]))
def test_corrected_lemma_3_1_is_an_equality_on_diagonal_quadratics(p):
    for t in range(p.steps):
        left, drop, rest = lemma_3_1(p, t)
        np.testing.assert_allclose(left, drop + rest, rtol=1e-8, atol=1e-11 * np.abs([drop, rest]).max())


@given(paths(convex=[False]))
def test_corrected_lemma_3_1_holds_without_convexity(p):
    for t in range(p.steps):
        left, drop, rest = lemma_3_1(p, t)
        assert (left <= drop + rest + 1e-12).all()


def test_lemma_3_1_as_printed_is_false():
    left, drop, rest = lemma_3_1(Paths(np.ones(1), np.full(1, 0.1), np.ones(1), 0.1, 1e-8, 1), 0)
    assert -drop + rest < 0 < left


@given(paths())
def test_lemma_3_2_bounds_the_bias_of_each_step_and_coordinate(p):
    bias = (p.eta_hat - p.eta) * p.grad * p.g
    bound = p.eta_hat / 2 * p.grad**2 + 2 * p.sigma / p.lr * (p.eta * p.g) ** 2
    for t in range(p.steps):
        assert (p.given_the_past(bias[t], t) <= p.given_the_past(bound[t], t) * ROUNDING).all()


@given(paths())
def test_lemma_3_2_bounds_the_sum_of_squared_steps(p):
    squared_steps = p.expected((np.diff(p.points, axis=0) ** 2).sum(0))
    assert (squared_steps <= p.lr**2 * theory.log_h(*p.run) * ROUNDING).all()


def test_the_proof_of_eq_5_needs_the_largest_smoothness():
    """On F = ½(r·x)², for which L = 2r² is valid, a flat coordinate gets its gradient from a steep one."""
    r, x = torch.tensor([1.0, 1e-3]), torch.tensor([1e-6, 0.0])
    x.grad = first = (r @ x) * r
    AdaGrad().optimizer([x], lr=1.0).step()
    reach = first.norm() + math.sqrt(2) * 2 * r**2 * 2  # ‖∇F(w₁)‖₂ + η√d·Lᵢ·T
    assert reach[1] < ((r @ x) * r)[1].abs() <= reach.max()


@given(paths())
def test_corollary_3_3_bounds_the_weighted_gradients(p):
    assert p.expected((p.eta_hat / 2 * p.grad**2).sum((0, 2))) <= theory.descent_budget(*p.run) * ROUNDING


@given(paths())
def test_eq_7_is_below_every_decorrelated_step_size(p):
    assert (p.eta_tilde <= p.eta_hat * ROUNDING).all()


@given(paths())
def test_lemma_3_4_bounds_the_inverse_step_size(p):
    travelled = p.expected(np.sqrt((p.grad**2).sum(0)))
    bound = (p.sigma * math.sqrt(2 * p.steps) + p.delta + math.sqrt(3) * travelled) / p.lr
    assert (p.expected(1 / p.eta_tilde) <= bound * ROUNDING).all()


@given(paths())
def test_lemma_3_5_bounds_the_coordinates_gradients(p):
    q = theory.descent_budget(*p.run) / p.lr
    noise = 2 * math.sqrt(p.sigma.sum() * q) * p.steps**0.25
    bound = 2 * math.sqrt(3) * q + math.sqrt(2 * len(p.start) * p.delta * q) + noise
    assert p.expected(np.sqrt((p.grad**2).sum(0)).sum(-1)) <= bound


@given(paths())
def test_theorem_3_6_holds(p):
    assert p.expected(np.abs(p.grad).sum(-1).mean(0)) <= theory.adagrad_bound(*p.run)
