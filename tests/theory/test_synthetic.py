"""The synthetic problems, as `bench.train` and the probes see them."""

import numpy as np
import pytest
import torch
from bench.builtin.data import noise
from bench.builtin.data.dataset import Spec
from bench.builtin.models.synthetic import Nonconvex, Quadratic
from hypothesis import given
from hypothesis import strategies as st

from bench import theory, train
from bench.engine.batches import Batches
from bench.errors import InputError
from bench.probes import measure
from bench.results import load_run

FAMILIES = ["favours_adagrad", "favours_sgd", "control"]


def known(family, d):
    """L, c and σ."""
    ones, v = np.ones(d), np.array([1] + [1 / d] * (d - 1))
    return {
        "favours_adagrad": (v, ones, 0.3 * v),
        "favours_sgd": (ones, v, 0.3 / d * ones),
        "control": (ones / d, ones, 0.3 / d * ones),
    }[family]


def build(kind, d, seed=0, **keys):
    torch.manual_seed(seed)
    return kind(Spec("noise", (d,), 0), **keys)


def runs(words, out):
    return [load_run(folder) for folder in train.main([*f"-m data=noise device=cpu {words}".split(), f"out={out}"])]


def mean(losses, targets):
    return losses.mean()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("model", "d"), [("quadratic", 16), ("quadratic", 1024), ("nonconvex", 64)])
def test_a_runs_probes_recover_the_known_smoothness_and_noise(family, model, d, tmp_path):
    keys = f"model={model} model.family={family} data.dimension={d} data.examples=2 batch_size=4 steps=8 probes.count=1"
    (run,) = runs(keys, tmp_path)
    smoothness, _, sigma = known(family, d)
    for step in (0, 8):
        np.testing.assert_allclose(run.vectors(step).smoothness, smoothness, rtol=0.01)
        np.testing.assert_allclose(run.vectors(step).sigma, sigma / 2, rtol=1e-5, atol=2**-24)  # ∇F's float32 ulp


@pytest.mark.parametrize("kind", [Quadratic, Nonconvex])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_probes_recover_them_from_the_gaussian_draws_of_training(kind, family):
    d, count = 64, 4096
    draws = next(Batches(noise.load(d), count).between(0, 1))
    found = measure(build(kind, d, family=family).float(), mean, draws, batch_size=1)
    smoothness, _, sigma = known(family, d)
    np.testing.assert_allclose(found.smoothness, smoothness, rtol=0.01)
    errors = (found.sigma.numpy() / sigma - 1) * np.sqrt(2 * count)  # in standard errors
    assert np.abs(errors).max() < 4
    assert 0.7 < errors.std() < 1.3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_start_is_uniform_around_the_centre_and_the_loss_is_exact(family):
    smoothness, centre, _ = known(family, 2048)
    model = build(Quadratic, 2048, family=family)
    x = model.x.detach().numpy()
    np.testing.assert_allclose(np.quantile(x / centre, [0, 0.25, 0.5, 1]), [0.5, 0.75, 1, 1.5], atol=0.03)
    assert model(noise.load(2048, 2).train[0].double()).mean().item() == pytest.approx(smoothness @ x**2 / 2)


@given(st.integers(0, 2**31), st.sampled_from(FAMILIES))
def test_the_nonconvex_problem_meets_assumption_2_3_and_is_least_at_0(seed, family):
    model, quiet = build(Nonconvex, 8, seed, family=family), torch.zeros(1, 8, dtype=torch.float64)
    smoothness, centre, _ = map(torch.from_numpy, known(family, 8))

    def loss(x):
        return torch.func.functional_call(model, {"x": x}, quiet)[0]

    x = 5 * centre * torch.randn(8)
    for move in (centre * torch.randn(8) * size for size in (0.01, 1, 10)):
        error = loss(x + move) - loss(x) - torch.func.grad(loss)(x) @ move
        assert error.abs() <= smoothness @ move.square() / 2 + 1e-12
    assert loss(x) > loss(0 * x) == 0
    torch.testing.assert_close(torch.autograd.functional.hessian(loss, 1.5 * centre), -smoothness.diag())


@given(st.integers(2, 300), st.tuples(*[st.floats(0, 0.999)] * 3), st.sampled_from(FAMILIES))
def test_each_dial_sets_its_density_and_keeps_the_familys_sums(d, powers, family):
    wanted = [d**-power for power in powers]
    dials = dict(zip(("gradient_density", "noise_density", "curvature_density"), wanted, strict=True))
    model = build(Quadratic, d, family=family, jitter=0, **dials)

    def loss(x, example):
        return torch.func.functional_call(model, {"x": x}, torch.full((1, d), example, dtype=torch.float64))[0]

    grad, x = torch.func.grad(loss), model.x.detach()
    vectors = grad(x, 0), grad(x, 1) - grad(x, 0), grad(x + 1, 0) - grad(x, 0)
    assert [*theory.density(torch.stack(vectors[:2])), theory.peak_density(vectors[2])] == pytest.approx(wanted)
    smoothness, centre, sigma = known(family, d)
    assert [v.sum() for v in vectors] == pytest.approx([smoothness @ centre, sigma.sum(), smoothness.sum()])


def test_the_noise_is_fresh_independent_and_gaussian():
    rows = torch.cat([inputs for inputs, _ in Batches(noise.load(4), 32).between(0, 256)]).double()
    assert len(rows.unique(dim=0)) == len(rows)
    torch.testing.assert_close(rows.T @ rows / len(rows), torch.eye(4).double(), atol=0.06, rtol=0)
    assert rows.pow(4).mean().item() == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("d", [1, 5, 64])
def test_the_fixed_examples_have_the_mean_and_covariance_of_the_noise(d):
    rows = noise.load(d).train[0]
    assert not rows.sum(0).any()
    assert torch.equal(rows.T @ rows / len(rows), torch.eye(d))


def test_sigma_is_exact_in_a_rotated_basis_or_the_run_is_refused(tmp_path):
    keys = "model=quadratic model.family=control basis=rotated batch_size=1 steps=0"
    (exact,) = runs(keys, tmp_path)
    np.testing.assert_allclose(exact.vectors().sigma, 0.3 / 64, rtol=1e-4)
    with pytest.raises(InputError, match="or σ is wrong"):
        runs(f"{keys} data.examples=64", tmp_path)


@pytest.mark.parametrize("model", ["quadratic", "nonconvex"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("float64", 1e-9)])
def test_a_traced_cohort_follows_torchs_adagrad_in_a_plain_task(model, precision, tolerance, tmp_path):
    keys = f"model={model} precision={precision} steps=200 batch_size=1 probes=light probes.count=2"
    cohort = runs(f"{keys} seed=0,1 optim.lr=0.5,0.125", tmp_path)
    (alone,) = runs(
        f"{keys} seed=1 optim=custom optim._target_=torch.optim.Adagrad optim.eps=1e-8 optim.lr=0.125", tmp_path
    )
    np.testing.assert_allclose(cohort[3].metrics["grad/l1"], alone.metrics["grad/l1"], rtol=tolerance)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=cnn", "model=cnn needs images, but the data holds pure noise"),
        ("model=nonconvex data=digits", "model=nonconvex needs pure noise, but the data holds images"),
        ("model=quadratic model.curvature_density=0.01", "must be above 1/d = 0.015625 and at most 1"),
        ("model=quadratic model.gradient_density=1.5", "model.gradient_density=1.5"),
        ("model=quadratic model.family=favors_sgd", "Did you mean favours_sgd"),
        ("model=quadratic model.noise=-1", "model.noise=-1"),
        ("model=quadratic model.jitter=2", "model.jitter=2"),
        ("model=quadratic data.dimension=0", "data.dimension=0"),
        ("model=quadratic data.dimension=10000000000", "at most 16,777,216"),
        ("model=quadratic data.examples=6", "a power of 2 from 2 to 128"),
    ],
)
def test_a_problem_that_cannot_be_built_says_why(words, message, tmp_path):
    with pytest.raises(InputError, match=message):
        runs(words, tmp_path)
