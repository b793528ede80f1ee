"""First and second derivatives of common layers at one point, with all that depends on the point worked out once.

PyTorch's own are right, but slow when repeated. They work out an activation's, a norm's and a softmax's derivatives
again for each product, and take a convolution's weight gradient as a convolution whose kernel is a whole image.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from bench.probes.fast.matrices import product, summed_outer

aten = torch.ops.aten
Tangents = Sequence[Any]  # a tensor or None for each of a layer's inputs


class Layer(Protocol):
    """y = f(inputs) at a fixed point, with Jacobian J."""

    def output(self) -> Tensor: ...

    def pull(self, cotangent: Tensor) -> Tangents:
        """Jᵀ·cotangent."""

    def anchor(self, delta: Tensor) -> Tangents:
        """Remember δ, the gradient of the loss in y, and return Jᵀ·δ."""

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        """J·t, and the Hessian of ⟨δ, f⟩ times t."""


class Activation:
    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = function(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (self.bend,) = torch.autograd.grad(slope.sum(), x)
        self.slope, self.outputs = slope.detach(), [y.detach()]

    def output(self) -> Tensor:
        return self.outputs.pop()  # keeping it would tie the graph into a cycle

    def pull(self, cotangent: Tensor) -> Tangents:
        return [cotangent * self.slope]

    def anchor(self, delta: Tensor) -> Tangents:
        self.bend *= delta
        return self.pull(delta)

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        return tangents[0] * self.slope, [tangents[0] * self.bend]


class Normalisation:
    """y = gain·n + bias, where n = r·(x − mean) along the last axis and r = 1/√(variance + ε)."""

    def __init__(self, eps: float, x: Tensor, gain: Tensor | None, bias: Tensor | None) -> None:
        self.wanted, (x, self.gain, self.bias) = _fixed(x, gain, bias)
        self.x = x.contiguous()
        self.n, self.mean, self.r = torch.native_layer_norm(self.x, x.shape[-1:], None, None, eps)

    def output(self) -> Tensor:
        """In fresh memory, which a later in-place activation may overwrite."""
        scaled = self.n.clone() if self.gain is None else self.n * self.gain
        return scaled if self.bias is None else scaled.add_(self.bias)

    def pull(self, cotangent: Tensor) -> Tangents:
        return self._backward(cotangent, self.gain, self.bias, self.wanted)

    def anchor(self, delta: Tensor) -> Tangents:
        self.delta, pulled = delta.detach(), self.pull(delta)
        if pulled[0] is not None:
            self.scaled = -self.r * pulled[0]
            self.overlap = -self.r * self._mean(delta if self.gain is None else delta * self.gain, self.n)
        return pulled

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        x, gain, bias = tangents
        pushed = _plus_times(bias, self.n, gain)
        if x is None:
            return pushed.expand_as(self.n), [None, None, None]
        moved = self._through_n(x)
        bent = _plus_times(None if gain is None else self._through_n(self.delta * gain), self.overlap, moved)
        bent = torch.addcmul(bent, self._mean(x, self.scaled), self.n)
        bent = torch.addcmul(bent, self._mean(x, self.n), self.scaled)
        bent_gain = None if gain is None else (self.delta * moved).sum_to_size(gain.shape)
        if self.gain is None:
            return moved if pushed is None else moved + pushed, [bent, None, None]
        return _plus_times(pushed, moved, self.gain), [bent, bent_gain, None]

    def _through_n(self, tangent: Tensor) -> Tensor:
        """The Jacobian of n is symmetric."""
        return self._backward(tangent, None, None, [True, False, False])[0]

    def _backward(self, delta: Tensor, gain: Tensor | None, bias: Tensor | None, wanted: list[bool]) -> Tangents:
        found = aten.native_layer_norm_backward(delta, self.x, self.x.shape[-1:], self.mean, self.r, gain, bias, wanted)
        return _only(found, wanted)

    @staticmethod
    def _mean(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).mean(-1, keepdim=True)


class Softmax:
    """y = softmax(x + mask) along the last axis, or 0 where all is masked. Its Jacobian is symmetric."""

    def __init__(self, mask: Tensor | None, x: Tensor) -> None:
        x = x.detach() if mask is None else x.detach() + mask
        self.y = x.softmax(-1).masked_fill_(x.amax(-1, keepdim=True).isneginf(), 0)

    def output(self) -> Tensor:
        return self.y.detach()

    def pull(self, cotangent: Tensor) -> Tangents:
        return [aten._softmax_backward_data(cotangent, self.y, -1, self.y.dtype)]

    def anchor(self, delta: Tensor) -> Tangents:
        self.centred = delta - (delta * self.y).sum(-1, keepdim=True)
        return [self.centred * self.y]

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        (pushed,) = self.pull(tangents[0])
        bent = pushed * self.centred
        return pushed, [torch.addcmul(bent, bent.sum(-1, keepdim=True), self.y, value=-1)]


class LogSoftmax:
    """y = log p, with p = softmax(x) along the last axis."""

    def __init__(self, x: Tensor) -> None:
        self.outputs, self.p = [x.detach().log_softmax(-1)], x.detach().softmax(-1)

    def output(self) -> Tensor:
        return self.outputs.pop()

    def pull(self, cotangent: Tensor) -> Tangents:
        return [torch.addcmul(cotangent, cotangent.sum(-1, keepdim=True), self.p, value=-1)]

    def anchor(self, delta: Tensor) -> Tangents:
        self.bend = -delta.sum(-1, keepdim=True) * self.p
        return [delta + self.bend]

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        pushed = tangents[0] - (tangents[0] * self.p).sum(-1, keepdim=True)
        return pushed, [pushed * self.bend]


class Dense:
    """y = x·wᵀ + bias, for matrices."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.wanted, (x, self.weight, self.bias) = _fixed(x, weight, bias)
        self.x = x.contiguous()

    def output(self) -> Tensor:
        return product(self.x, self.weight, self.bias)

    def pull(self, cotangent: Tensor) -> Tangents:
        return *self._backward(cotangent, self.x, self.weight), cotangent.sum(0) if self.wanted[2] else None

    def anchor(self, delta: Tensor) -> Tangents:
        self.delta = delta.detach().contiguous()
        return self.pull(self.delta)

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        x, weight, bias = tangents
        if x is None and weight is None:
            return bias.expand_as(self.delta), [None, None, None]
        if x is None or weight is None:  # one is data or frozen, and y is linear in the other
            return product(self.x if x is None else x, self.weight if weight is None else weight, bias), [None] * 3
        pushed = product(x, self.weight, plus=product(self.x, weight, bias))
        return pushed, [*self._backward(self.delta, x, weight), None]

    def _backward(self, delta: Tensor, x: Tensor, weight: Tensor) -> Tangents:
        return product(delta, weight.T) if self.wanted[0] else None, summed_outer(delta, x) if self.wanted[1] else None


class StackedProduct:
    """y = a·bᵀ, for two stacks of matrices.

    `singly` promises one tangent at a time. One product can then be added into another, which vmap has no rule for.
    """

    def __init__(self, singly: bool, a: Tensor, b: Tensor) -> None:
        self.singly = singly
        self.wanted, (self.a, self.b) = _fixed(a, b)

    def output(self) -> Tensor:
        return torch.bmm(self.a, self.b.mT)

    def pull(self, cotangent: Tensor) -> Tangents:
        return self._backward(cotangent, self.a, self.b)

    def anchor(self, delta: Tensor) -> Tangents:
        self.delta = delta.detach()
        return self.pull(delta)

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        a, b = tangents
        if a is None or b is None:  # one is data or frozen, and y is linear in the other
            return torch.bmm(self.a if a is None else a, (self.b if b is None else b).mT), [None, None]
        pushed = torch.bmm(self.a, b.mT)
        pushed = pushed.baddbmm_(a, self.b.mT) if self.singly else pushed + a @ self.b.mT
        return pushed, self._backward(self.delta, a, b)

    def _backward(self, delta: Tensor, a: Tensor, b: Tensor) -> Tangents:
        """Each in the layout of what it is the gradient of."""
        of_a = torch.bmm(delta, b) if self.wanted[0] else None
        if not self.wanted[1]:
            return of_a, None
        return of_a, torch.bmm(delta.mT, a) if self.b.is_contiguous() else torch.bmm(a.mT, delta).mT


class Convolution:
    """Linear in each of x and w, so every derivative is a forward or a backward convolution."""

    def __init__(self, geometry: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.geometry = geometry  # stride, padding, dilation, transposed, output padding, groups
        self.wanted, (self.x, self.weight, self.bias) = _fixed(x, weight, bias)

    def output(self) -> Tensor:
        return torch.convolution(self.x, self.weight, self.bias, *self.geometry)

    def pull(self, cotangent: Tensor) -> Tangents:
        return self._backward(cotangent, self.x, self.weight, self.wanted)

    def anchor(self, delta: Tensor) -> Tangents:
        self.delta = delta.detach()
        return self.pull(delta)

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        x, weight, bias = tangents
        if weight is None:  # it is frozen
            weight = torch.zeros_like(self.weight)
        pushed = torch.convolution(self.x, weight, bias, *self.geometry)
        if x is None:  # it is the data
            return pushed, [None, None, None]
        pushed = pushed + torch.convolution(x, self.weight, None, *self.geometry)
        return pushed, self._backward(self.delta, x, weight, [True, self.wanted[1], False])

    def _backward(self, delta: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Tangents:
        found = aten.convolution_backward(delta, x, weight, [len(self.weight)], *self.geometry, wanted)
        return _only(found, wanted)


def _fixed(*inputs: Tensor | None) -> tuple[list[bool], Tangents]:
    """Which of a layer's inputs have gradients, and their values."""
    wanted = [tensor is not None and tensor.requires_grad for tensor in inputs]
    return wanted, [None if tensor is None else tensor.detach() for tensor in inputs]


def _only(gradients: Tangents, wanted: Sequence[bool]) -> Tangents:
    return [part if keep else None for part, keep in zip(gradients, wanted, strict=True)]


def _plus_times(total: Tensor | None, first: Tensor, second: Tensor | None) -> Any:
    """total + first·second, where None stands for 0."""
    if second is None:
        return total
    return first * second if total is None else torch.addcmul(total, first, second)
