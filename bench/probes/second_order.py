"""Second derivatives of common layers, for many Hessian-vector products at one point.

PyTorch's own are right, but slow when repeated. They work out an activation's and a norm's derivatives again for each
product, and take a convolution's weight gradient as a convolution whose kernel is a whole image.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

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
    """y = r·(x − mean) along the last axis, with r = 1/√(variance + ε). Its Jacobian is symmetric."""

    def __init__(self, eps: float, x: Tensor) -> None:
        self.x = x.detach().contiguous()
        self.y, self.mean, self.r = torch.native_layer_norm(self.x, x.shape[-1:], None, None, eps)

    def output(self) -> Tensor:
        return self.y.detach()

    def pull(self, cotangent: Tensor) -> Tangents:
        arguments = self.x, self.x.shape[-1:], self.mean, self.r, None, None, [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(cotangent, *arguments)[:1]

    def anchor(self, delta: Tensor) -> Tangents:
        (pulled,) = self.pull(delta)
        self.scaled, self.overlap = -self.r * pulled, -self.r * self._mean(delta, self.y)
        return [pulled]

    def second(self, tangents: Tangents) -> tuple[Tensor, Tangents]:
        (tangent,), (pushed,) = tangents, self.pull(tangents[0])
        bent = torch.addcmul(self.overlap * pushed, self._mean(tangent, self.scaled), self.y)
        return pushed, [torch.addcmul(bent, self._mean(tangent, self.y), self.scaled)]

    @staticmethod
    def _mean(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).mean(-1, keepdim=True)


class Convolution:
    """Linear in each of x and w, so every derivative is a forward or a backward convolution."""

    def __init__(self, geometry: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.geometry = geometry  # stride, padding, dilation, transposed, output padding, groups
        self.wanted = [tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)]
        self.x, self.weight, self.bias = x.detach(), weight.detach(), None if bias is None else bias.detach()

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
        found = torch.ops.aten.convolution_backward(delta, x, weight, [len(self.weight)], *self.geometry, wanted)
        return [part if keep else None for part, keep in zip(found, wanted, strict=True)]


class Forward(Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[..., Layer], *inputs: Tensor | None) -> Tensor:
        ctx.layer = make(*inputs)
        ctx.save_for_backward(*inputs)
        return ctx.layer.output()

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # the one pass that builds the gradient's graph
            return None, *Backward.apply(ctx.layer, delta, *ctx.saved_tensors)
        return None, *ctx.layer.pull(delta)


class Backward(Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, delta: Tensor, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.layer = layer
        return tuple(layer.anchor(delta))

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        pushed, bent = ctx.layer.second(tangents)
        return None, pushed, *bent


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or input.dim() != 4:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    pairs = ([size] * 2 if isinstance(size, int) else list(size) for size in (stride, padding, dilation))
    return Forward.apply(partial(Convolution, (*pairs, False, [0, 0], groups)), input, weight, bias)


def layer_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    normal = Forward.apply(partial(Normalisation, eps), input.flatten(-len(normalized_shape)))
    return _affine(normal.view(input.shape), weight, bias, normalized_shape)


def group_norm(input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    normal = Forward.apply(partial(Normalisation, eps), input.reshape(len(input), num_groups, -1))
    return _affine(normal.view(input.shape), weight, bias, [-1] + [1] * (input.dim() - 2))


def gelu(input: Tensor, **options: Any) -> Tensor:
    return Forward.apply(partial(Activation, partial(F.gelu, **options)), input)


def average_pool(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """nn.AvgPool2d(2) as two sums of halves, whose backward pass is several times faster on a GPU."""
    if args[:3] != (2, 2, 0) or any(args[5:]) or kwargs or input.shape[-1] % 2 or input.shape[-2] % 2:
        return F.avg_pool2d(input, *args, **kwargs)
    rows = torch.add(*input.unflatten(-2, (-1, 2)).unbind(-2))
    return torch.add(*rows.unflatten(-1, (-1, 2)).unbind(-1)) / 4


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    """Always in fresh memory, which a later in-place activation may overwrite."""
    scaled = normal.clone() if weight is None else normal * weight.view(*shape)
    return scaled if bias is None else scaled + bias.view(*shape)


class RepeatedProducts(TorchFunctionMode):
    """Build the forward pass from the layers above."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.conv2d: convolution,
    F.layer_norm: layer_norm,
    F.group_norm: group_norm,
    F.gelu: gelu,
    F.avg_pool2d: average_pool,
}
