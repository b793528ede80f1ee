"""Learn whether an optimizer treats every coordinate by itself and all coordinates alike, as Adam and Lion do.

Such an optimizer cannot tell one flat vector from a model's many tensors, and on the vector it makes far fewer calls.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bench.config import plugins
from bench.engine import stacking
from bench.engine.basis import parameters_in
from bench.engine.route import ShortcutError
from bench.state import ATOMS, State

if TYPE_CHECKING:
    from bench.engine.task import Task

# What says nothing of a tensor's shape or values:
BLIND = {"data", "grad", "grad_fn", "requires_grad", "retains_grad", "dtype", "device", "layout", "detach"}
BLIND |= {"_set_grad_enabled", "_record_function_enter_new", "_record_function_exit"}
BLIND |= {f"is_{what}" for what in ("leaf", "sparse", "complex", "floating_point", "cpu", "cuda", "meta")}
# What acts on each coordinate, though torch does not tag it as pointwise:
POINTWISE = {"copy", "zero", "fill", "to", "float", "double", "contiguous", "type_as", "rdiv", "rpow", "ipow", "invert"}
POINTWISE |= {"and", "or", *(f"{what}_like" for what in ("zeros", "ones", "full", "empty"))}


class Elementwise(TorchFunctionMode):
    """Raise ShortcutError where code asks for a tensor's shape, or combines its coordinates.

    With a `dimension`, it is running on a model's own tensors, and must also do the same to each of their coordinates.
    """

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()
        self.dimension, self.counts = dimension, Counter[Any]()  # the coordinates that each kind of call has treated
        self.refused: str | None = None  # kept, since the optimizer may catch the error
        self.wrote = False  # whether a tensor may have been changed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            self.wrote |= name == "__set__"
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name in BLIND:
            return func(*args, **kwargs)
        self.wrote |= name.endswith("_") or "out" in kwargs
        if not _is_pointwise(name) or (name == "where" and len(args) + len(kwargs) == 1):
            for value in (*args, *kwargs.values()):
                if _size(value) is not None or (type(value) not in ATOMS and _holds_coordinates(value)):
                    self.refused = name
                    raise ShortcutError("flat", name)
        elif self.dimension:
            self._count(name, [*args, *kwargs.values()])
        elif name in ("sqrt", "sqrt_") and not kwargs:
            return stacking.root(args[0], in_place=name == "sqrt_")
        return func(*args, **kwargs)

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if self.refused:
            raise ShortcutError("flat", f"the optimizer uses {self.refused}, so it cannot take one flat vector")
        if not kind and self.dimension and any(count % self.dimension for count in self.counts.values()):
            raise ShortcutError("flat", "the optimizer does not treat all parameters alike")

    def first_loss(self, loss: Tensor) -> Tensor:
        """A closure. The loss that is known already will do for one call, made before anything has been changed."""
        if self.wrote:
            self.refused = "its closure again"
            raise ShortcutError("flat", self.refused)
        self.wrote = True
        return loss

    def _count(self, name: str, values: Sequence[Any]) -> None:
        if name.startswith("_foreach_"):
            for index in range(len(values[0])):
                self._count(name[1:], [value[index] if isinstance(value, (list, tuple)) else value for value in values])
        elif sizes := {*map(_size, values)} - {None}:
            self.refused = name if len(sizes) > 1 else self.refused  # it broadcasts
            numbers = repr([value for value in values if type(value) in ATOMS])  # a NaN does not equal itself
            self.counts[name, numbers] += sizes.pop() or 0


def may_be_flat(task: Task, unused: Collection[str]) -> bool:
    """Whether the task's optimizer is built and takes a first step as an elementwise one does."""
    plain = not unused and all(p.dim() and not vars(p) for p in task.weights.values())
    if not (plain and len(task.weights) > 1 and inspect.isclass(plugins.resolve("optim", task.optim.target))):
        return False
    parameters, state = parameters_in(task.point().clone(), task.weights), State()
    for parameter in parameters.values():
        parameter.grad = torch.ones_like(parameter)
    loss = task.point().new_ones(())
    try:
        with torch.no_grad(), Elementwise(task.layout.dimension):
            optimizers = task.optimizer_for(parameters, task.optim, task.lr)
        state = State(optimizers=optimizers.each)
        with torch.no_grad(), Elementwise(task.layout.dimension) as guard:
            optimizers.follow(loss, partial(guard.first_loss, loss), spared=False)
        require_plain_state(optimizers.each)
    except Exception:
        return False
    finally:
        state.restore()  # it may count in a global
    return not optimizers.clearing


def require_plain_state(optimizers: Sequence[Optimizer]) -> None:
    """A flat optimizer's vectors must all be in its `state`, where they can be split by parameter for reading."""
    parameters = [(each, p) for each in optimizers for group in each.param_groups for p in group["params"]]
    known = {id(leaf) for each, p in parameters for leaf in tree_leaves([p, p.grad, each.state.get(p)])}
    tensors = (value for value in State(optimizers=optimizers).objects if isinstance(value, Tensor))
    if any(tensor.dim() and id(tensor) not in known for tensor in tensors):
        raise ShortcutError("flat", "the optimizer keeps tensors outside its state")


def _size(value: Any) -> int | None:
    """None for all but tensors with an axis."""
    return value.numel() if isinstance(value, Tensor) and value.dim() else None


def _holds_coordinates(value: Any) -> bool:
    return isinstance(value, (list, tuple, dict)) and any(_size(leaf) is not None for leaf in tree_leaves(value))


@cache
def _is_pointwise(name: str) -> bool:
    stem = name.removeprefix("_foreach_").strip("_")
    if stem in POINTWISE:
        return True
    packet = getattr(torch.ops.aten, stem, None) if stem not in ("max", "min", "equal") else None  # these may reduce
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
