"""Slow and plain answers in float64 on the CPU, which share no code with the probes."""

import copy

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def exact(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).cpu().double()
    return value.detach().cpu().double() if value.is_floating_point() else value.cpu()


def flat_gradient(model, output, **options):
    trainable = [p for p in model.parameters() if p.requires_grad]
    parts = torch.autograd.grad(output, trainable, materialize_grads=True, **options)
    return torch.cat([part.to_dense().flatten() for part in parts])


def batch_gradients(model, loss_fn, batches):
    model = exact(model)
    return torch.stack([flat_gradient(model, loss_fn(model(exact(x).clone()), exact(y))) for x, y in batches])


def example_gradients(model, loss_fn, data):
    return batch_gradients(model, loss_fn, zip(data[0].split(1), data[1].split(1), strict=True))


def dense_hessian(model, loss_fn, data):
    model = exact(model)
    with sdpa_kernel(SDPBackend.MATH):
        gradient = flat_gradient(model, loss_fn(model(exact(data[0]).clone()), exact(data[1])), create_graph=True)
    return torch.stack([flat_gradient(model, entry, retain_graph=True) for entry in gradient])


def error(found, expected):
    return float((exact(torch.as_tensor(found)) - expected).norm() / expected.norm())


def assert_noise(geometry, gradients, tolerance=1e-4):
    assert error(geometry.grad, gradients.mean(0)) < tolerance
    assert error(geometry.sigma, gradients.std(0, correction=0) / geometry.batch_size**0.5) < tolerance


def assert_valid(smoothness, hessian):
    """diag(1.001·L) ± H ⪰ 0, tested where L is 1, so that a small coordinate cannot hide behind a large one."""
    smoothness = exact(torch.as_tensor(smoothness))
    used = smoothness > 0
    assert hessian[~used].abs().sum() <= 1e-9 * hessian.abs().max()
    root = smoothness[used].rsqrt()
    assert torch.linalg.eigvalsh(root[:, None] * hessian[used][:, used] * root).abs().max() <= 1.001


def on(device, model, data):
    return copy.deepcopy(model).to(device), tuple(tensor.to(device) for tensor in data)
