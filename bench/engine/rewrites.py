"""Faster ways for a CPU to compute some of PyTorch's operations, which a cohort takes in their place.

The replacement of an ATen operation is called once, while the step is traced, on the real tensors. It returns
NotImplemented to keep the operation, and must not call it with arguments that it would replace again. Its result lies
in memory as the operation's does. The choice follows from shapes alone, so that a run always rounds alike.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.engine.route import Backend
from bench.probes.fast import matrices
from bench.probes.fast.kernels import CHANNELS_LAST, Replacements, is_channels_last

aten = torch.ops.aten
LEAST_ENTRIES = 2**16  # of a tensor: with fewer, further calls cost more than their faster kernels save
LEAST_LOGITS = 2**10  # the same for a log-softmax
LONGEST_SEQUENCE = 64  # beyond it fused attention is as fast, and takes less memory

Operations = dict[Any, Callable[..., Any]]


def layers(backend: Backend) -> Replacements:
    """The replacements of torch's functions, outside `vmap`. Autograd derives their backward pass."""
    found = dict(CHANNELS_LAST if backend.channels_last else {}) | dict(matrices.PRODUCTS if backend.onednn else {})
    return found | ({F.scaled_dot_product_attention: attention} if backend.rewritten else {})


def operations(backend: Backend) -> Operations:
    """The replacements of ATen's operations, in the forward and the backward pass."""
    return (ANY_CPU if backend.rewritten else {}) | (ONEDNN if backend.onednn else {})


def product(first: Tensor, second: Tensor) -> Any:
    if not matrices.pays(first, second.T):
        return NotImplemented
    if first.is_contiguous():
        return matrices.product(first, second.T)
    return matrices.summed_outer(first.T, second).contiguous()


def biased_product(bias: Tensor, first: Tensor, second: Tensor, **factors: Any) -> Any:
    if factors or bias.shape != second.shape[1:] or not matrices.pays(first, second.T):
        return NotImplemented
    return matrices.product(first, second.T, bias)


def convolution_gradients(delta: Tensor, *arguments: Any) -> Any:
    """The bias's gradient as a plain sum, which takes a third of the time that it adds to oneDNN's kernel."""
    *others, wanted = arguments
    if not (wanted[2] and is_channels_last(delta) and delta.numel() >= LEAST_ENTRIES):
        return NotImplemented
    of_input, of_weight, _ = aten.convolution_backward.default(delta, *others, [*wanted[:2], False])
    return of_input, of_weight, delta.sum((0, 2, 3))


def average_pool(images: Tensor, kernel: Sequence[int], *options: Any) -> Any:
    """Sums of whole rows of pixels, in place of a loop over windows."""
    if list(kernel) != [2, 2] or options or images.shape[-1] % 2 or images.shape[-2] % 2 or not _is_large(images):
        return NotImplemented
    rows = images[:, :, ::2] + images[:, :, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]).mul_(0.25)


def doubled_pixels(images: Tensor, size: Sequence[int], *scales: float | None) -> Any:
    """The gradient of that pooling: two copies of each pixel, then two of each row."""
    count, channels, height, width = images.shape
    if list(size) != [2 * height, 2 * width] or not set(scales) <= {2, None} or not _is_large(images):
        return NotImplemented
    pixels = images.permute(0, 2, 3, 1)
    rows = torch.cat([pixels, pixels], -1).reshape(count * height, -1)
    return torch.cat([rows, rows], -1).view(count, *size, channels).permute(0, 3, 1, 2)


def small_gelu(operation: Any, *tensors: Tensor, **options: Any) -> Any:
    """GELU or its gradient. oneDNN, whose calls are slow to start, takes only tensors that look contiguous."""
    if not all(_is_matrix(t) and t.is_contiguous() and t.numel() < LEAST_ENTRIES for t in tensors):
        return NotImplemented
    return operation(*(tensor.mT for tensor in tensors), **options).mT


def few_classes(operation: Any, *arguments: Any) -> Any:
    """A log-softmax or its gradient. Rows shorter than a vector register go entry by entry, but columns do not."""
    *tensors, dim, option = arguments
    first = tensors[0]
    narrow = _is_matrix(first) and dim in (-1, first.dim() - 1) and first.shape[-1] < 16 <= first.shape[-2]
    if not narrow or first.numel() < LEAST_LOGITS:
        return NotImplemented
    return operation(*(tensor.mT for tensor in tensors), -2, option).mT.contiguous()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """Over short sequences, keep the probabilities for the backward pass. The fused kernel computes them again."""
    alike = query.dim() == 4 and query.shape == key.shape == value.shape and query.dtype == torch.float32
    pays = alike and query.shape[2] <= LONGEST_SEQUENCE and query.shape[:3].numel() * query.shape[2] >= LEAST_ENTRIES
    if attn_mask is not None or dropout_p or not pays:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
        )
    *_, length, width = query.shape
    hidden = torch.full((length, length), -math.inf if is_causal else 0.0, dtype=query.dtype).triu(1)
    queries, keys, values = (part.flatten(0, 1) for part in (query, key, value))
    scores = torch.baddbmm(hidden, queries, keys.mT, alpha=width**-0.5 if scale is None else scale)
    attended = torch.bmm(scores.softmax(-1), values).view(query.shape)
    return attended.transpose(1, 2).contiguous().transpose(1, 2)  # as the fused kernel lays it out


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.dim() >= 2 and min(tensor.shape[-2:]) > 1


def _is_large(images: Tensor) -> bool:
    return is_channels_last(images) and images.dtype == torch.float32 and images.numel() >= LEAST_ENTRIES


ONEDNN: Operations = {aten.mm.default: product, aten.addmm.default: biased_product}
ANY_CPU: Operations = {
    aten.convolution_backward.default: convolution_gradients,
    aten.avg_pool2d.default: average_pool,
    aten.upsample_nearest2d.default: doubled_pixels,
    **{each: partial(small_gelu, each) for each in (aten.gelu.default, aten.gelu_backward.default)},
    **{
        each: partial(few_classes, each)
        for each in (aten._log_softmax.default, aten._log_softmax_backward_data.default)
    },
}
