"""A traced function gives what the function gives, whatever was pruned or reused."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from bench.engine.tracing import Program, capture
from bench.probes.fast.kernels import PLANES, Replacing

aten = torch.ops.aten


def reshaped_in_place(x, w):
    twin = x.detach()
    twin.t_()
    return x @ w, twin @ x


def written_through_a_view(x, w):
    y = x @ w
    y.view(-1).view(y.shape).t().t().mul_(2)
    return y


def gradient_read_twice(x, w):
    delta = x @ w
    return aten.gelu_backward(delta.view(-1), x.view(-1)), delta.sum()


def constant_written_to(x, w):
    total = torch.zeros(4, 3)
    before = total + 1
    total[1:].add_(x[1:] @ w)
    return before * total


def steady_work_written_to(x, w):
    doubled = 2 * x
    doubled.unsafe_split(2)[0].mul_(w[0])
    return doubled.sum(0) + w[1]


def statistics_written_unannounced(x, w):
    mean, variance = torch.zeros(3), torch.ones(3)
    return F.batch_norm(x, mean, variance, training=True) @ w + mean


FUNCTIONS = {
    "permutations in a row": lambda x, w: (x[:, None] * w).permute(2, 0, -2).transpose(-1, 0).permute(1, 2, 0) + 1,
    "flattened and joined": lambda x, w: torch.cat([(x @ w).view(-1), w[0], w.T.reshape(-1), x.sum().view(1)]),
    "joined with another type": lambda x, w: torch.cat([(x @ w).view(-1), w.double().view(-1)]),
    "a constant that is written to": constant_written_to,
    "a constant that is returned": lambda x, w: (x @ w, torch.ones(3)[1:], x.exp()),
    "a tensor from Python": lambda x, w: torch.tensor([1.0, 2.0, 3.0]).mul_(w[0]) + x * torch.tensor([2.0]),
    "work on one argument that is written to": steady_work_written_to,
    "statistics that are written unannounced": statistics_written_unannounced,
    "views that undo each other": lambda x, w: x.view(-1).view(2, -1).view(x.shape).t().t().detach() @ w,
    "transposes that undo each other": lambda x, w: x.expand(4, 3).transpose(0, 1).transpose(0, 1) @ w,
    "transposes that do not": lambda x, w: x.expand(2, 4, 3).transpose(0, 1).transpose(1, 2).add(w[0, :2], alpha=2),
    "a shape changed in place": reshaped_in_place,
    "a write through a view": written_through_a_view,
    "GELU's gradient": lambda x, w: torch.func.grad(lambda w: (F.gelu(x @ w) @ w).square().sum())(w),
    "GELU's gradient of an argument": lambda x, w: aten.gelu_backward(x, x @ w),
    "GELU's gradient of what is read again": gradient_read_twice,
    "GELU's gradient of a repeated row": lambda x, w: aten.gelu_backward((x[:1] @ w).expand_as(x), x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_gives_the_same_and_leaves_its_arguments(name):
    traced = Program(FUNCTIONS[name], (torch.randn(4, 3), torch.randn(3, 3)))
    x, w = torch.randn(4, 3), torch.randn(3, 3)
    given = x.clone(), w.clone()
    torch.testing.assert_close(traced(*given), FUNCTIONS[name](x, w))
    torch.testing.assert_close(given, (x, w), rtol=0, atol=0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kept_parts_follow_the_weights_whatever_is_done_to_the_results(name):
    x, w = torch.randn(4, 3), torch.randn(3, 3)
    traced = Program(FUNCTIONS[name], (torch.randn(4, 3), w), steady=[0])
    parts = traced.part(0, x), traced.part(1, w)
    for _ in range(3):
        w.normal_()
        torch.testing.assert_close(results := traced.finish(*parts), FUNCTIONS[name](x, w))
        tree_map(torch.Tensor.zero_, results)


def test_what_has_not_changed_is_not_repeated():
    x, w = torch.randn(4, 3), torch.randn(9)
    traced = Program(lambda x, w: (x.exp() + torch.ones(3).cumsum(0)) @ w.view(3, 3).T, (x, w), steady=[0])
    parts = traced.part(0, x), traced.part(1, w)
    with torch.profiler.profile() as profile:
        traced.finish(*parts)
    assert [event.name for event in profile.events() if not event.cpu_parent] == ["aten::mm"]


@pytest.mark.parametrize("shape", [(3, 2, 5, 4, 6), (2, 3, 2, 2), (2, 1, 2, 3, 4)])
def test_pooling_under_vmap_equals_pytorchs_bit_for_bit(shape):
    images, pool = torch.randn(shape, requires_grad=True), torch.nn.AvgPool2d(2)
    with Replacing(PLANES):
        found = torch.vmap(pool)(images)
    expected = torch.stack([pool(member) for member in images])
    grads = [torch.autograd.grad(pooled.square().sum(), images) for pooled in (found, expected)]
    torch.testing.assert_close((found, grads[0]), (expected, grads[1]), rtol=0, atol=0)


def noisy(x):
    return F.dropout(x.T, 0.5) * torch.randn_like(x.T) + torch.rand(3, 1)


def test_hoisted_draws_are_the_functions_own_and_a_call_makes_none():
    x = torch.randn(4, 3)
    program = Program(noisy, (x,), hoist=True)
    torch.manual_seed(5)
    expected = noisy(x)
    torch.manual_seed(5)
    drawn, state = program.draw(), torch.get_rng_state()
    for _ in range(2):
        assert torch.equal(program(x, drawn=drawn), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_draw_that_depends_on_values_is_not_hoisted():
    with pytest.raises(NotImplementedError, match="bernoulli"):
        Program(lambda x: torch.bernoulli(x.sigmoid()), (torch.randn(3),), hoist=True)


def test_a_failed_capture_is_raised_and_the_stream_is_put_back():
    """Simulated: torch.cuda is a mock."""
    with mock.patch("torch.cuda") as cuda:
        cuda.graph.return_value.__exit__.side_effect = RuntimeError("operation not permitted when stream is capturing")
        with pytest.raises(RuntimeError, match="capturing"):
            capture(lambda: None, [])
    cuda.set_stream.assert_called_once_with(cuda.current_stream.return_value)
