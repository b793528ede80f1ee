"""Per-example gradients of common layers, from each layer's input a and the gradient δ of its output.

One ordinary forward and backward pass gives every a and δ. Both have the examples along their first axis.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from bench.probes.binding import Tensors
from bench.probes.fast.kernels import Replacements, is_channels_last
from bench.probes.fast.matrices import addmm, linear, product, summed_outer

BLOCK = 2**19  # entries of a large matrix's gradient to work on at once
WIDE = 8  # channels, from which a window is best copied pixel by pixel

Arguments = dict[str, Any]
Formula = Callable[[Tensor, Tensor, int, Arguments], Tensor]  # (a, δ, examples, call) to (examples, parameter)


def _positions(tensor: Tensor, examples: int, width: int) -> Tensor:
    return tensor.reshape(examples, -1, width)


def linear_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    return _positions(delta, n, delta.shape[-1]).mT @ _positions(a, n, a.shape[-1])


def addmm_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    return linear_weight(delta, a, n, call)


def trailing_bias(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    return _positions(delta, n, call["bias"].numel()).sum(1)


def channel_bias(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    return delta.reshape(n, delta.shape[1], -1).sum(2)


def conv_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    """δ times the windows of a, in the order that is fastest for their layout. Only the product copies them."""
    (rows, columns), groups = call["weight"].shape[2:], call.get("groups", 1)
    stride, dilation = (_pair(call.get(key, 1)) for key in ("stride", "dilation"))
    reach = [dilation[0] * (rows - 1), dilation[1] * (columns - 1)]
    padding = call.get("padding", 0)
    total = reach if padding == "same" else [0, 0] if padding == "valid" else [2 * side for side in _pair(padding)]
    by_pixel = is_channels_last(delta) and groups == 1
    wide = by_pixel and a.shape[1] >= WIDE
    a = F.pad(a if wide else a.contiguous(), [side for both in total[::-1] for side in (both // 2, both - both // 2)])
    windows = a.unfold(2, reach[0] + 1, stride[0]).unfold(3, reach[1] + 1, stride[1])
    windows = windows[..., :: dilation[0], :: dilation[1]].permute(0, 1, 4, 5, 2, 3)
    pixels = delta.shape[2] * delta.shape[3]
    delta = delta.reshape(n * groups, -1, pixels)
    if wide:
        product = delta @ windows.permute(0, 4, 5, 2, 3, 1).reshape(n, pixels, -1)
        return product.unflatten(2, (-1, a.shape[1])).mT
    windows = windows.reshape(n * groups, -1, pixels)
    return (windows @ delta.mT).mT if by_pixel else delta @ windows.mT


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def layer_norm_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    normal = F.layer_norm(a, call["normalized_shape"], eps=call["eps"])
    return _positions(normal.mul_(delta), n, call["weight"].numel()).sum(1)


def group_norm_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    return channel_bias(a, F.group_norm(a, call["num_groups"], eps=call["eps"]).mul_(delta), n, call)


def embedding_rows(a: Tensor, delta: Tensor, n: int, call: Arguments) -> tuple[Tensor, Tensor]:
    """For each token: its row in a stack of one table for each example, and what it adds there."""
    vocabulary, width = call["weight"].shape
    tokens, delta = a.reshape(n, -1), delta.reshape(-1, width)
    if call["padding_idx"] is not None:
        delta = delta * (tokens.reshape(-1, 1) != call["padding_idx"] % vocabulary)
    return (tokens + vocabulary * torch.arange(n, device=a.device)[:, None]).flatten(), delta


def embedding_weight(a: Tensor, delta: Tensor, n: int, call: Arguments) -> Tensor:
    rows, delta = embedding_rows(a, delta, n, call)
    return delta.new_zeros(n * len(call["weight"]), delta.shape[1]).index_put_((rows,), delta, accumulate=True)


# For each function: the names of its positional arguments, and a formula for each that may be a parameter.
SIGNATURES: dict[Callable[..., Any], tuple[str, dict[str, Formula]]] = {
    F.linear: ("input weight bias", {"weight": linear_weight, "bias": trailing_bias}),
    torch.addmm: ("bias input weight", {"weight": addmm_weight, "bias": trailing_bias}),
    F.conv2d: ("input weight bias stride padding dilation groups", {"weight": conv_weight, "bias": channel_bias}),
    F.layer_norm: ("input normalized_shape", {"weight": layer_norm_weight, "bias": trailing_bias}),
    F.group_norm: ("input num_groups", {"weight": group_norm_weight, "bias": channel_bias}),
    F.embedding: ("input weight", {"weight": embedding_weight}),
    Tensor.add: ("input bias", {"bias": trailing_bias}),
}
ADDITIONS = (Tensor.add, Tensor.add_)


def _linear_of_constant(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Only δ is wanted, and `linear` would find the weight's gradient too."""
    has_graph = input.requires_grad or (bias is not None and bias.requires_grad)
    is_parameter = (weight if weight._base is None else weight._base).is_leaf
    return linear(input, weight.detach() if has_graph and is_parameter else weight, bias)


PRODUCTS_FOR_DELTAS: Replacements = {F.linear: _linear_of_constant, torch.addmm: partial(addmm, _linear_of_constant)}


@dataclass
class Use:
    """One use of a parameter in a layer."""

    formula: Formula
    call: Arguments
    examples: int
    output: GradientEdge
    delta: Tensor = field(init=False)
    scales: Tensor | None = None  # (examples,) the factors that make each example's δ that of its own mean loss

    def sides(self, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The a and the δ of these examples."""
        a, delta = (t.detach().unflatten(0, (self.examples, -1))[rows] for t in (self.call["input"], self.delta))
        if self.scales is not None:
            delta = delta * self.scales[rows].to(delta).view(-1, *[1] * (delta.dim() - 1))
        return a.flatten(0, 1), delta.flatten(0, 1)

    def per_example(self, rows: slice) -> Tensor:
        """(rows, parameter size), in fresh memory."""
        count = len(range(self.examples)[rows])
        return self.formula(*self.sides(rows), count, self.call).reshape(count, -1)

    def power_sums(self, dtype: torch.dtype, masses: Tensor | None = None) -> tuple[Tensor, ...] | None:
        """Σg and Σg² over the examples, where that needs no single g. With masses n: Σn²g, Σn²g² and Σng."""
        n = None if masses is None else masses.to(self.delta.device, dtype)[:, None]
        if self.formula is linear_weight and self.call["input"].numel() == self.examples * self.call["input"].shape[-1]:
            a, delta = (side.reshape(self.examples, -1).to(dtype) for side in self.sides())
            delta = delta if n is None else n * delta
            total, squares = summed_outer(delta, a), summed_outer(delta.square(), a.square())
            return (total, squares) if n is None else (summed_outer(n * delta, a), squares, total)
        if self.formula is embedding_weight:
            a, delta = self.sides()
            rows, delta = embedding_rows(a, delta.to(dtype), self.examples, self.call)
            rows, slots = rows.unique(return_inverse=True)
            parts = delta.new_zeros(len(rows), delta.shape[1]).index_add_(0, slots, delta)
            shape = self.call["weight"].shape
            if n is None:
                terms = [parts, parts.square()]
            else:
                parts *= (n := n[rows // shape[0]])
                terms = [n * parts, parts.square(), parts]
            return tuple(delta.new_zeros(shape).index_add_(0, rows % shape[0], term) for term in terms)
        return None


def is_blockwise(uses: Sequence[Use]) -> bool:
    """Whether `blocks_of` suits a parameter: a large matrix on a CPU, in a linear layer and perhaps in a lookup too."""
    formulas = {use.formula for use in uses} - {embedding_weight}
    if not formulas or not formulas <= {linear_weight, addmm_weight}:
        return False
    weight = uses[0].call["weight"]
    return weight.is_cpu and weight.dim() == 2 and 4 * weight.numel() >= BLOCK


def blocks_of(uses: Sequence[Use]) -> Iterator[tuple[slice, Callable[[int], Tensor]]]:
    """A matrix in blocks that fit in a CPU's cache. For each: where it lies in the flat matrix, and the function that
    gives one example's gradient there, in fresh memory. No example's whole gradient is ever held."""
    n, (height, width) = uses[0].examples, uses[0].call["weight"].shape
    factors, lookups = [], []
    for use in uses:
        a, delta = use.sides()
        if use.formula is embedding_weight:
            lookups.append((a.reshape(n, -1), embedding_rows(a, delta, n, use.call)[1].view(n, -1, width)))
        else:
            left, right = (delta, a) if use.formula is linear_weight else (a, delta)
            factors.append((_positions(left, n, height), _positions(right, n, width).unbind()))

    def gradient(top: int, lefts: list[Tensor], inside: list[Tensor], example: int) -> Tensor:
        total = product(lefts[0][example], factors[0][1][example].T)
        for left, (_, right) in zip(lefts[1:], factors[1:], strict=True):
            total = product(left[example], right[example].T, plus=total)
        for (tokens, delta), chosen in zip(lookups, inside, strict=True):
            total.index_add_(0, tokens[example, chosen[example]] - top, delta[example, chosen[example]])
        return total.flatten()

    step = math.ceil(height / math.ceil(height * width / BLOCK))
    for top in range(0, height, step):
        lefts = [left[..., top : top + step].mT.contiguous() for left, _ in factors]
        inside = [(top <= tokens) & (tokens < top + step) for tokens, _ in lookups]
        yield slice(top * width, (top + step) * width), partial(gradient, top, lefts, inside)


class Taps(TorchFunctionMode):
    """Record how one forward pass uses each parameter."""

    def __init__(self, leaves: Tensors, examples: int) -> None:
        super().__init__()
        self.names = {id(leaf): name for name, leaf in leaves.items()}
        self.examples = examples
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self.unknown: set[str] = set()  # parameters that are used in a way that no formula covers
        # Lookups that are made once for all examples, as of positions: by the output's id, the output and its call.
        self.shared: dict[int, tuple[Tensor, Arguments]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        given = [id(value) for value in _flat((*args, *kwargs.values()))]
        for number in given:
            if number in self.shared:
                self._follow(*self.shared[number], func in ADDITIONS and len(given) == 2, output)
        used = [self.names[number] for number in given if number in self.names]
        if used and any(isinstance(part, Tensor) and part.requires_grad for part in _flat([output])):
            order, formulas = SIGNATURES.get(func, ("", {}))
            if formulas and output._is_view():  # an in-place operation on a view would cut its edge out of the graph
                output = output.clone()
            call = dict(zip(order.split(), args, strict=False)) | kwargs
            for key, formula in formulas.items():
                name = self.names.get(id(call.get(key)))
                if name is not None and self._fits(formula, call, output):
                    self.uses[name].append(Use(formula, call, self.examples, get_gradient_edge(output)))
                    used.remove(name)
                elif name is not None and formula is embedding_weight and call["input"].shape[:-1] == (1,):
                    self.shared[id(output)] = output, call
                    used.remove(name)
            self.unknown.update(used)
        return output

    def _follow(self, looked_up: Tensor, call: Arguments, adds: bool, output: Any) -> None:
        """A shared lookup has a δ for each example only where it is added to a tensor of all examples."""
        name = self.names[id(call["weight"])]
        if output is looked_up and not looked_up._version:  # as from `to`
            return
        if adds and output.shape == (self.examples, *looked_up.shape[1:]) and output.requires_grad:
            each = call | {"input": call["input"].expand(self.examples, -1)}
            self.uses[name].append(Use(embedding_weight, each, self.examples, get_gradient_edge(output)))
        elif any(isinstance(part, Tensor) and part.requires_grad for part in _flat([output])):
            self.unknown.add(name)

    def _fits(self, formula: Formula, call: Arguments, output: Tensor) -> bool:
        a = call["input"]
        if not (isinstance(a, Tensor) and a.dim() and output.dim() > 1 and len(a) == len(output)):
            return False
        if formula in (conv_weight, channel_bias, group_norm_weight):
            return len(a) == self.examples
        if formula is trailing_bias:
            shape = call["bias"].shape[next((i for i, size in enumerate(call["bias"].shape) if size > 1), 0) :]
            if len(shape) >= output.dim() or output.shape[output.dim() - len(shape) :] != shape:
                return False
        return len(a) % self.examples == 0

    def backward(self, loss: Tensor, scales: Tensor | None = None) -> None:
        """Fill in each δ. A use that the loss does not depend on is dropped."""
        every = [use for uses in self.uses.values() for use in uses]
        deltas = torch.autograd.grad(loss, [use.output for use in every], allow_unused=True) if every else ()
        for use, delta in zip(every, deltas, strict=True):
            use.delta, use.scales = delta, scales
        self.uses = {name: [use for use in uses if use.delta is not None] for name, uses in self.uses.items()}


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, (list, tuple)) else (value,)
