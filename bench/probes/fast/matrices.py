"""Matrix products by the faster of PyTorch's two libraries for a CPU.

`torch.mm` calls MKL, which leaves the AVX-512 of AMD's processors unused. There oneDNN is twice as fast. The choice
follows from the processor and the shapes, and never from a timing, so that a machine always rounds alike.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

LEAST_WORK = 2**20  # multiplications: a call of oneDNN costs 10 µs more than one of MKL


@cache
def prefers_onednn() -> bool:
    found: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = found.get("sse4a") and found.get("avx512_f")  # only AMD's processors have SSE4a
    return bool(is_amd and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, plus: Tensor | None = None) -> Tensor:
    """a·bᵀ + bias + plus, for a (m, k), b (n, k), bias (n,) and plus (m, n). Autograd does not see through it.

    It is fastest if `a` is contiguous, while `b` may as well be a transposed view.
    """
    if not pays(a, b):
        found = torch.mm(a, b.T) if bias is None else torch.addmm(bias, a, b.T)
        return found if plus is None else found + plus
    b = b if b.stride() == (1, len(b)) else b.contiguous()  # with other strides, oneDNN takes a very slow route
    bias = None if bias is None else bias.contiguous()
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise.default(a, b, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(a, plus.contiguous(), b, bias, "add")


def summed_outer(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b for a (k, m) and b (k, n), as in a weight's gradient. The result may be a transposed view.

    oneDNN must copy one of the two into another layout, so it is given the smaller for that.
    """
    a, b = a.T, b.T
    return product(b, a).T if len(b) < min(a.shape) and pays(a, b) else product(a, b)


class Linear(Function):
    """`product` with its derivatives, of any order."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b)
        return product(a, b, bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        of_bias = delta.sum(0) if wanted[2] else None
        if torch.is_grad_enabled():
            return delta @ b if wanted[0] else None, delta.T @ a if wanted[1] else None, of_bias
        # In the layout of b, which is a transposed view where the layer is an `addmm`.
        of_b = None if not wanted[1] else summed_outer(delta, a) if b.is_contiguous() else summed_outer(a, delta).T
        return product(delta, b.T) if wanted[0] else None, of_b, of_bias


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not (weight.dim() == 2 and pays(input, weight)) or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(input, weight, bias)
    found = Linear.apply(input.flatten(0, -2), weight, bias)
    return found if input.dim() == 2 else found.view(*input.shape[:-1], len(weight))


def addmm(linear: Callable[..., Tensor], input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor:
    """`torch.addmm` by `linear`, where it is a linear layer, as in Hugging Face's GPT-2."""
    if options or input.shape != mat2.shape[1:]:
        return torch.addmm(input, mat1, mat2, **options)
    return linear(mat1, mat2.T, input)


def pays(a: Tensor, b: Tensor) -> bool:
    if a.numel() * len(b) < LEAST_WORK or a.dim() < 2 or not (prefers_onednn() and torch.backends.mkldnn.enabled):
        return False
    plain = all(
        type(t) in (Tensor, torch.nn.Parameter) and t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided
        for t in (a, b)
    )
    return plain and not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))


PRODUCTS: Mapping[Callable[..., Any], Callable[..., Any]] = {F.linear: linear, torch.addmm: partial(addmm, linear)}
