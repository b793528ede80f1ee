"""The fast matrix products against float64, on oneDNN whatever the processor."""

import pytest
import torch
import torch.nn.functional as F

from bench.probes.fast import matrices

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture(autouse=True)
def on_onednn(monkeypatch):
    monkeypatch.setattr(matrices, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matrices, "LEAST_WORK", 1)
    torch.manual_seed(0)


def layouts(rows, columns):
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).T
    yield torch.randn(rows, 2 * columns)[:, 1::2]
    yield torch.randn(rows + 1, columns + 3)[1:, 3:]
    yield torch.randn(columns).expand(rows, columns)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("m", "k", "n"), [(9, 20, 5), (5, 20, 9), (1, 7, 3), (4, 1, 6), (6, 3, 1)])
def test_products_are_right_in_every_layout(m, k, n):
    bias = torch.randn(2 * n)[::2]
    for a, plus in zip(layouts(m, k), layouts(m, n), strict=True):
        for b in layouts(n, k):
            expected = a.double() @ b.double().T
            assert_close(matrices.product(a, b), expected)
            assert_close(matrices.product(a, b, bias, plus), expected + bias + plus)
            assert_close(matrices.summed_outer(a.T, b.T), expected)


def test_linear_has_the_first_and_second_derivatives_of_torchs():
    def derivatives(linear, leaves):
        leaves = [leaf.requires_grad_() for leaf in leaves]
        first = torch.autograd.grad(linear(*leaves).tanh_().sum(), leaves)
        again = torch.autograd.grad(linear(*leaves).tanh().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(part.sin().sum() for part in again), leaves)

    leaves = torch.randn(3, 4, 5), torch.randn(6, 5) / 3, torch.randn(6)
    expected = derivatives(F.linear, [leaf.double() for leaf in leaves])
    for found, right in zip(derivatives(matrices.linear, leaves), expected, strict=True):
        assert_close(found, right)


def test_what_onednn_cannot_take_goes_to_torch():
    a, b = torch.randn(3, 4, 5), torch.randn(6, 5)
    expected = a.double() @ b.double().T
    assert_close(torch.vmap(matrices.linear, (0, None))(a, b), expected)
    assert_close(matrices.linear(a.double(), b.double()), expected)
    assert_close(matrices.linear(a[0, 0], b), expected[0, 0])
    assert_close(matrices.addmm(matrices.linear, torch.ones(4, 6), a[0], b.T, beta=2), expected[0] + 2)
    assert_close(matrices.addmm(matrices.linear, torch.ones(6), a[0], b.T), expected[0] + 1)
