"""Build a forward pass from the layers of `derivatives`, for many Hessian-vector products at one point."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from bench.probes.fast.derivatives import (
    Activation,
    Convolution,
    Dense,
    Layer,
    LogSoftmax,
    Normalisation,
    Softmax,
    StackedProduct,
)
from bench.probes.fast.kernels import Replacements, halves
from bench.probes.fast.matrices import addmm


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


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or input.layout != torch.strided or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(input, weight, bias)
    rows = Forward.apply(Dense, input.reshape(-1, input.shape[-1]), weight, bias)
    return rows.view(*input.shape[:-1], len(weight))


def attention(
    singly: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    mask, stack = attn_mask, query.shape[:-2]
    fixed = mask is None or (type(mask) is Tensor and not mask.requires_grad and not is_causal)
    if dropout_p or not fixed or not (stack and stack == key.shape[:-2] == value.shape[:-2]):
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if is_causal:
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf).to(query.dtype)
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = Forward.apply(partial(StackedProduct, singly), query.flatten(0, -3), key.flatten(0, -3))
    shares = Forward.apply(partial(Softmax, mask), scores.unflatten(0, stack)).flatten(0, -3)
    return Forward.apply(partial(StackedProduct, singly), shares, value.flatten(0, -3).mT).unflatten(0, stack)


def cross_entropy(input: Tensor, target: Tensor, label_smoothing: float, **options: Any) -> Tensor:
    if label_smoothing or input.dim() != 2 or target.is_floating_point():
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **options)
    return F.nll_loss(Forward.apply(LogSoftmax, input), target, **options)


def layer_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    gain, bias = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
    return Forward.apply(partial(Normalisation, eps), input.flatten(-len(normalized_shape)), gain, bias).view(
        input.shape
    )


def group_norm(input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    groups, shape = input.reshape(len(input), num_groups, -1), [-1] + [1] * (input.dim() - 2)
    normal = Forward.apply(partial(Normalisation, eps), groups, None, None).view(input.shape)
    scaled = normal if weight is None else normal * weight.view(shape)
    return scaled if bias is None else scaled + bias.view(shape)


def gelu(input: Tensor, **options: Any) -> Tensor:
    return Forward.apply(partial(Activation, partial(F.gelu, **options)), input)


def average_pool(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """nn.AvgPool2d(2) as two sums of halves, whose backward pass is several times faster on a GPU."""
    if not halves(input, *args, **kwargs):
        return F.avg_pool2d(input, *args, **kwargs)
    rows = torch.add(*input.unflatten(-2, (-1, 2)).unbind(-2))
    return torch.add(*rows.unflatten(-1, (-1, 2)).unbind(-1)) / 4


def repeated_products(singly: bool) -> Replacements:
    """`singly` promises that the vectors will come one at a time, without vmap."""
    return {
        F.linear: linear,
        torch.addmm: partial(addmm, linear),
        F.scaled_dot_product_attention: partial(attention, singly),
        F.cross_entropy: cross_entropy,
        F.conv2d: convolution,
        F.layer_norm: layer_norm,
        F.group_norm: group_norm,
        F.gelu: gelu,
        F.avg_pool2d: average_pool,
    }
