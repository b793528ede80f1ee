"""Every column of a row, against arithmetic done by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.probes import Geometry
from bench.probes.curvature import smoothness_findings
from bench.probes.gradient import Gradient
from bench.probes.layout import Layout
from bench.probes.moments import Spread
from bench.probes.noise import Noise
from bench.theory import predictors


def geometry_of(grad, sigma, smoothness, shapes=None):
    """With batches of 4, and all 10 examples."""
    objective = SimpleNamespace(batch_size=4, dtype=grad.dtype, injected=None, examples=SimpleNamespace(population=10))
    findings = Noise(Spread(2 * sigma.double()), Gradient(4.0, grad.double(), 10)).findings(objective)
    findings |= smoothness_findings(smoothness, torch.tensor([1.0, -2.0, 3.0, 0.5]))
    findings |= {"curvature/l1_lower": 24.0, "curvature/lambda_max": 10.0}
    return Geometry(Layout(shapes or {"a": (3,), "b": (1,)}), 4, 10, findings)


GRAD, SMOOTHNESS = torch.tensor([3.0, -4.0, 0.0, 0.0]), torch.tensor([16.0, 4.0, 4.0, 1.0])
GEOMETRY = geometry_of(GRAD, torch.tensor([1.0, 2.0, 2.0, 0.0]), SMOOTHNESS)
PHI_RMS = (10**0.5 + 20**0.5 + 2) ** 2 / (4 * 34)
# With T = 16: a = √(25·4/16) = 2.5, b = (25·25·4/16)^¼ = 3.535534 and c = 5/2. And ρ = 12/(3·5) = 0.8.
EXPECTED = {
    "loss": 4,
    "grad/l1": 7,
    "grad/l2": 5,
    "grad/phi": 49 / 100,
    "grad/examples": 10,
    "grad/noise_floor": 0,
    "grad/phi_rms": PHI_RMS,
    "predict/rms": PHI_RMS**-0.5,
    "noise/scale": 4 * 9 / 25,
    "noise/l1": 5,
    "noise/l2": 3,
    "noise/phi": 25 / 36,
    "curvature/l1": 25,
    "curvature/l1_lower": 24,
    "curvature/linf": 16,
    "curvature/phi_tilde": 25 / 64,
    "curvature/lambda_max": 10,
    "curvature/trace": 2.5,
    "predict/r1": 0.7 * 8 / 5,
    "predict/r2": 0.7 * (48 / 25) ** 0.5,
    "predict/r1_fair": 0.7 * 1.6**0.5,
    "predict/r2_fair": 0.7 * 2.304**0.25,
    "predict/c1": 8 / 5,
    "predict/c2": 0.96**0.5,
    "predict/kappa": 0.5,
    "predict/ratio": (1.12 * 2.5 + 0.969948 * 3.535534) / 8.535534,
}


def test_every_column_has_its_value():
    assert GEOMETRY.metrics(steps=16) == pytest.approx(EXPECTED, rel=1e-6)
    assert (GEOMETRY.r1, GEOMETRY.r2) == pytest.approx((1.12, 0.969948), rel=1e-6)
    assert GEOMETRY.metrics(steps=16, first_loss=1.0)["predict/kappa"] == 1


def test_sums_by_layer():
    assert GEOMETRY.by_layer() == [
        {"parameter": "a", "size": 3, "grad": 7, "sigma": 5, "smoothness": 24, "diagonal": 2},
        {"parameter": "b", "size": 1, "grad": 0, "sigma": 0, "smoothness": 1, "diagonal": 0.5},
    ]


@given(st.integers(0, 1000), st.integers(1, 50), st.floats(0.01, 100), st.integers(1, 10**6))
def test_the_predicted_ratio_is_sgds_bound_in_the_one_norm_over_adagrads(seed, d, first_loss, steps):
    grad, sigma, smoothness = torch.randn(3, d, generator=torch.Generator().manual_seed(seed)).double().exp()
    descent = smoothness.max() * first_loss / steps
    sgd = grad.sum() / grad.norm() * (descent**0.5 + (sigma.norm() ** 2 * descent) ** 0.25)
    descent = smoothness.sum() * first_loss / steps
    adagrad = descent**0.5 + (sigma.sum() ** 2 * descent) ** 0.25 + sigma.sum() / steps**0.25
    geometry = geometry_of(grad, sigma, smoothness, {"w": (d,)})
    assert geometry.metrics(steps, first_loss)["predict/ratio"] == pytest.approx(float(sgd / adagrad))


def test_densities_run_from_one_spike_to_flat_and_survive_tiny_float32():
    vectors = 1e-30 * torch.tensor([[0.0, -2, 0, 0], [1, -1, 1, -1], [0, 0, 0, 0]])
    for density in (predictors.density, predictors.peak_density):
        assert density(vectors).tolist() == pytest.approx([0.25, 1, math.nan], nan_ok=True)


def test_without_noise_the_predicted_ratio_is_r1():
    row = geometry_of(GRAD, torch.zeros(4), SMOOTHNESS).metrics(16)
    assert (row["predict/ratio"], row["predict/kappa"]) == pytest.approx((1.12, 0))
    assert math.isnan(row["predict/r2"])


@pytest.mark.parametrize(("steps", "first_loss"), [(math.nan, 1), (math.inf, 1), (0, 1), (16, 0), (16, -1)])
def test_the_ratio_is_undefined_without_a_horizon_or_a_loss_to_shed(steps, first_loss):
    assert math.isnan(GEOMETRY.metrics(steps, first_loss)["predict/ratio"])
