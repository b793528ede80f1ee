import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from bench.builtin.optim.sgd import SGD
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from bench import theory
from bench.errors import InputError
from bench.theory import Constants

PROBLEM = Constants.of(3.0, grad=[3, 0, -4, 0], sigma=[2, 1, 2, 0], smoothness=[4, 1, 2, 1])
step_counts = st.integers(1, 10**6)


@st.composite
def vectors(draw):
    """∇F, σ and L."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return torch.from_numpy(10 ** rng.uniform(-3, 1, (3, draw(st.integers(1, 30)))))


def problems():
    return st.builds(lambda gap, rows: Constants.of(gap, *rows), st.floats(0.01, 100), vectors())


def sgd_gradients(smoothness, sigma, start, lr, steps, paths=1):
    """∇F along our SGD's paths on a diagonal quadratic, (steps, paths, d)."""
    x, generator = start.repeat(paths, 1), torch.Generator().manual_seed(0)
    optimizer, found = SGD().optimizer([x], lr), []
    for _ in range(steps):
        found.append(smoothness * x)
        x.grad = found[-1] + sigma * (2 * torch.randint(2, x.shape, generator=generator) - 1)
        optimizer.step()
    return torch.stack(found)


def test_the_constants_are_the_vectors_norms():
    assert Constants(4, 3.0, 5.0, 5.0, 3.0, 2.0, 8.0, 4.0) == PROBLEM


def test_each_term_of_theorem_3_6_equals_a_value_worked_out_with_bc():
    # η = 1/2, T = 16, δ = 1/8: h = 1 + 16·4·64 + 16·(5 + 64)²·64 = 4,879,361 and Q = 3 + (5 + 1)·log h.
    run = PROBLEM, 0.5, 16, 0.125
    assert math.exp(theory.log_h(*run)) == pytest.approx(4_879_361, rel=1e-12)
    assert theory.descent_budget(*run) == pytest.approx(95.4031489598, rel=1e-10)
    assert theory.adagrad_bound_terms(*run) == pytest.approx((165.2431012004, 4.8837267778, 30.8874001754), rel=1e-10)
    assert theory.adagrad_bound(*run) == pytest.approx(201.0142281536, rel=1e-10)


def test_sgds_bounds_equal_values_worked_out_separately():
    assert theory.sgd_bound(PROBLEM, 0.125, 24) == pytest.approx(4.5 + 2)
    assert theory.sgd_step_size(PROBLEM, 24) == pytest.approx(1 / 12)
    assert theory.sgd_step_size(PROBLEM, 1) == 1 / 4
    assert theory.sgd_tuned_bound(PROBLEM, 24) == pytest.approx(1 + 6)
    assert theory.sgd_l1_bound(PROBLEM, 24) == pytest.approx(2 * (1 + math.sqrt(6)))


@given(st.floats(0.1, 10), vectors(), st.integers(1, 30))
def test_eq_13_is_attained_without_noise(curvature, rows, steps):
    start, smoothness = rows[0], torch.full_like(rows[0], curvature)
    problem = Constants.of(curvature * start.square().sum().item() / 2, curvature * start, 0 * start, smoothness)
    average = sgd_gradients(smoothness, 0.0, start, 1 / curvature, steps).square().sum(-1).mean()
    assert average.item() == pytest.approx(theory.sgd_bound(problem, 1 / curvature, steps))


@given(st.floats(0.1, 10), vectors(), st.integers(1, 30))
def test_eq_13_is_attained_with_noise_but_for_the_last_steps_share(curvature, rows, steps):
    start, sigma, smoothness = rows[0], rows[1], torch.full_like(rows[0], curvature)
    problem = Constants.of(curvature * start.square().sum().item() / 2, curvature * start, sigma, smoothness)
    average = sgd_gradients(smoothness, sigma, start, 1 / curvature, steps).square().sum(-1).mean()
    last = sigma.square().sum() / steps  # 2(F(w_{T+1}) − F*)/(ηT), which the proof drops
    assert (average + last).item() == pytest.approx(theory.sgd_bound(problem, 1 / curvature, steps))


@given(vectors(), st.integers(1, 60))
def test_sgd_stays_within_eq_14_and_eq_16_at_the_recommended_step_size(rows, steps):
    start, sigma, smoothness = rows
    problem = Constants.of((smoothness @ start.square()).item() / 2, smoothness * start, sigma, smoothness)
    grads = sgd_gradients(smoothness, sigma, start, theory.sgd_step_size(problem, steps), steps, paths=64)
    assert grads.square().sum(-1).mean() <= theory.sgd_tuned_bound(problem, steps)
    densest = min(1.0, theory.density(grads).nan_to_num().max().item())
    assert grads.abs().sum(-1).mean() <= theory.sgd_l1_bound(problem, steps, densest)


@given(problems(), step_counts)
def test_sgds_step_size_minimises_eq_13_and_eq_14_is_within_twice_that(problem, steps):
    best = theory.sgd_bound(problem, theory.sgd_step_size(problem, steps), steps)
    others = [theory.sgd_bound(problem, share / problem.curvature_linf, steps) for share in np.geomspace(1e-7, 1, 99)]
    assert best <= min(others) * (1 + 1e-12)
    assert best <= theory.sgd_tuned_bound(problem, steps) * (1 + 1e-12) <= 2 * best


@given(problems(), step_counts, st.floats(0.01, 1), st.booleans())
def test_eq_16_is_eq_14_in_the_one_norm(problem, steps, phi, noiseless):
    problem = replace(problem, noise_l1=0, noise_l2=0, noise_linf=0) if noiseless else problem
    first = 2 * problem.curvature_linf * problem.gap / steps
    second = 2 * problem.noise_l2 * math.sqrt(first)
    expected = math.sqrt(problem.dimension * phi) * (math.sqrt(first) + math.sqrt(second))
    assert theory.sgd_l1_bound(problem, steps, phi) == pytest.approx(expected)


@given(problems(), step_counts)
def test_adagrads_step_size_minimises_eq_10_and_gives_eq_18(problem, steps):
    gap, noise, curvature = problem.gap, problem.noise_l1, problem.curvature_l1

    def eq_10(lr):
        noisy = math.sqrt(noise * gap / lr) + noise + math.sqrt(lr * noise * curvature)
        return (gap / lr + lr * curvature) / math.sqrt(steps) + noisy / steps**0.25

    lr = theory.adagrad_step_size(problem)
    assert math.exp(minimize_scalar(lambda log: eq_10(math.exp(log))).x) == pytest.approx(lr, rel=1e-4)
    a, b, c = theory.adagrad_terms(noise, curvature, gap, steps)
    assert eq_10(lr) == pytest.approx(2 * a + 2 * b + c)


def predictions(grad, sigma, smoothness):
    phis = theory.density(grad).item(), theory.density(sigma).item(), theory.peak_density(smoothness).item()
    r1, r2, sums = theory.r1(phis[0], phis[2]), theory.r2(*phis), (sigma.sum().item(), smoothness.sum().item())
    old = r1, r2, theory.predicted_ratio(r1, r2, *sums, 2.0, 1000), theory.regime(*sums, 2.0)
    return old, (theory.c1(phis[2]), theory.c2(sigma, smoothness))


@given(vectors(), st.integers(1, 1000))
def test_unused_parameters_change_neither_r1_r2_nor_the_ratio_but_raise_c1_and_c2(rows, unused):
    (old, (c1, c2)), (padded, later) = predictions(*rows), predictions(*torch.nn.functional.pad(rows, (0, unused)))
    assert padded == pytest.approx(old)
    growth = 1 + unused / rows.shape[1]
    assert later == pytest.approx((c1 * growth**0.5, c2 * growth**0.25))


def test_the_papers_two_extremes_differ_from_parity_by_the_root_of_d():
    flat, spike = torch.ones(256), torch.eye(256)[0]
    assert predictions(flat, spike, spike)[0][:2] == pytest.approx((16, 16))
    assert predictions(spike, flat, flat)[0][:2] == pytest.approx((1 / 16, 1 / 16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.adagrad_bound(PROBLEM, 0.1, 10, delta=0.25), "needs δ < 1/d, but δ = 0.25 and d = 4"),
        (lambda: theory.adagrad_bound(PROBLEM, 0.1, 10, delta=0), "delta=0"),
        (lambda: theory.adagrad_bound(PROBLEM, -0.1, 10), "lr=-0.1"),
        (lambda: theory.adagrad_bound(PROBLEM, 0.1, 0), "steps=0"),
        (lambda: theory.sgd_bound(PROBLEM, 0.26, 10), "needs η ≤ 1/‖L‖∞ = 0.25"),
        (lambda: theory.sgd_l1_bound(PROBLEM, 10, grad_phi=1.1), "grad_phi=1.1"),
        (lambda: Constants.of(math.nan, [1], [1], [1]), "gap=nan"),
        (lambda: Constants.of(1, [1, 1], [1, 1], [2, -1]), "Lᵢ ≥ 0"),
        (lambda: Constants.of(1, [1, 1], [1], [1, 1]), "2, 1 and 2 entries"),
    ],
)
def test_an_argument_outside_a_theorems_range_names_the_condition(call, message):
    with pytest.raises(InputError, match=message):
        call()
