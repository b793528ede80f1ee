"""A traced function gives what the function gives, whatever was pruned or reused."""

import pytest
import torch
import torch.nn.functional as F

from bench.engine.tracing import trace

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


FUNCTIONS = {
    "views that undo each other": lambda x, w: x.view(-1).view(2, -1).view(x.shape).t().t().detach() @ w,
    "a shape changed in place": reshaped_in_place,
    "a write through a view": written_through_a_view,
    "GELU's gradient": lambda x, w: torch.func.grad(lambda w: (F.gelu(x @ w) @ w).square().sum())(w),
    "GELU's gradient of an argument": lambda x, w: aten.gelu_backward(x, x @ w),
    "GELU's gradient of what is read again": gradient_read_twice,
    "GELU's gradient of a repeated row": lambda x, w: aten.gelu_backward((x[:1] @ w).expand_as(x), x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_gives_the_same_and_leaves_its_arguments(name):
    traced = trace(FUNCTIONS[name], (torch.randn(4, 3), torch.randn(3, 3)), compiled=False)
    x, w = torch.randn(4, 3), torch.randn(3, 3)
    given = x.clone(), w.clone()
    torch.testing.assert_close(traced(*given), FUNCTIONS[name](x, w))
    torch.testing.assert_close(given, (x, w), rtol=0, atol=0)
