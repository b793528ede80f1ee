"""Make one unmodified optimizer step many runs at once, by running its `step` under `torch.vmap`.

Its parameters, its step size and all that it derives from them are then batched tensors: each looks like one run's,
and stands for every run's. They outlive each call of `vmap`, which is safe as long as every call has the same size.
"""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import CellType, MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from bench.state import ATOMS, State, equal, numbers_of, underlying

Result = TypeVar("Result")
LEVEL = 1  # of a vmap that is inside no other
FACTORIES = (torch.zeros, torch.ones, torch.empty, torch.full, torch.eye)
# Functions of x, y and perhaps z, whose factor must be a number. For a factor that is a tensor, each gives the name of
# a function that computes the same, and the y and z to give it.
SCALED: dict[str, Callable[..., tuple[str, Tensor, Tensor]]] = {
    "add": lambda y, factor: ("addcmul", y, factor),
    "sub": lambda y, factor: ("addcmul", y, -factor),
    "addcmul": lambda y, z, factor: ("addcmul", y * factor, z),
    "addcdiv": lambda y, z, factor: ("addcdiv", y * factor, z),
}
ELEMENTWISE = ("addcmul", "addcdiv", "lerp", "clamp", "clamp_min", "clamp_max")  # vmap loops over these, or splits them
ARITHMETIC = frozenset([*SCALED, *ELEMENTWISE, "mul", "div"])
ROOT_SIZE = 2**14  # numbers, from which `root` takes its detour


def batched(tensor: Tensor, axis: int = 0) -> Tensor:
    return _functorch._add_batch_dim(tensor, axis, LEVEL)


def axis_of(tensor: Tensor) -> int | None:
    """The axis of the runs in the tensor behind a batched one."""
    return _functorch.maybe_get_bdim(tensor) if _functorch.is_batchedtensor(tensor) else None


def one_run(value: Any, member: int) -> Any:
    """One run's part of a batched tensor. Anything else is the same for every run."""
    axis = axis_of(value) if isinstance(value, Tensor) else None
    return value if axis is None else underlying(value).select(axis, member)


def under_vmap(action: Callable[[], Result], parameters: Sequence[Tensor]) -> Result:
    """Run code that works on these batched parameters. What it returns is passed on as it is."""
    results, runs = [], len(underlying(parameters[0]))

    def once(index: Tensor) -> Tensor:
        with _OnBatchedTensors(runs, {id(parameter) for parameter in parameters}):
            results.append(action())
        return index

    torch.vmap(once)(torch.empty(runs))
    return results[0]


def merge(each: Sequence[Any], known: dict[int, Tensor], device: torch.device) -> bool:
    """Turn the first of several objects that were built alike into one that stands for all, if they are alike.

    Wherever they hold different numbers, or tensors of their own, it gets a batched tensor. `known` gives the batched
    tensor for some of its tensors, by their ids.
    """
    first, *others = states = [State(optimizer=built) for built in each]
    if any([place.path for place in other.places] != [place.path for place in first.places] for other in others):
        return False
    if any(len(other.objects) != len(first.objects) for other in others):
        return False
    held = {id(item) for place in first.places if not place.by_value for item in place.held}
    held -= {id(item) for value in first.objects if isinstance(value, tuple) for item in value}
    for values in zip(*(state.objects for state in states), strict=True):
        if not (_can_stand_for(values) or (id(values[0]) in held and _are_numbers(values))):
            return False
    made = dict(known)

    def merged(values: Sequence[Any]) -> Any:
        value = values[0]
        if all(other is value for other in values):
            return value
        if isinstance(value, Tensor):
            shared = not value.dim() and all(torch.equal(other, value) for other in values)  # as a count of steps is
            if id(value) not in made:
                made[id(value)] = value if shared else batched(torch.stack(list(values)).detach())
            return made[id(value)]
        if _are_numbers(values) and any(other != value for other in values):
            return tuple(map(merged, zip(*values, strict=True)))
        if type(value) not in ATOMS or all(other == value for other in values):
            return value
        if not all(type(other) in (int, float) for other in values):
            raise ValueError
        return batched(torch.tensor(values, dtype=torch.float64, device=device))

    try:
        for places in zip(*(state.places for state in states), strict=True):
            if not places[0].by_value:
                items = [merged(values) for values in zip(*(place.held for place in places), strict=True)]
                if any(item is not held for item, held in zip(items, places[0].held, strict=True)):
                    places[0].write(items)
    except ValueError:
        return False
    return True


def _are_numbers(values: Sequence[Any]) -> bool:
    """Whether they are tuples of equally many numbers, as `betas` are. `merge` replaces such a tuple as a whole."""
    return all(type(v) is tuple and len(v) == len(values[0]) and {*map(type, v)} <= {int, float} for v in values)


def _can_stand_for(values: Sequence[Any]) -> bool:
    """Whether the first may serve for all: they are equal, or `merge` can replace what differs within them."""
    first, *others = values
    if all(other is first for other in others):
        return True
    if any(type(other) is not type(first) for other in others):
        return False
    if isinstance(first, tuple):  # nothing can be replaced in it
        parts = zip(*values, strict=False)
        return all(len(other) == len(first) for other in others) and all(
            all(part is same[0] for part in same) if isinstance(same[0], Tensor) else _can_stand_for(same)
            for same in parts
        )
    if isinstance(first, (np.ndarray, np.generic)):
        return all(np.array_equal(other, first) for other in others)
    if access := numbers_of(first):  # a random generator
        return all(equal(numbers_of(other)[0]()[0], access[0]()[0]) for other in others)  # type: ignore[index]
    replaceable = isinstance(first, (Tensor, dict, list, deque, MethodType, CellType)) or hasattr(first, "__dict__")
    has_no_equality = inspect.getattr_static(first, "__eq__") is object.__eq__
    return replaceable or has_no_equality or all(other == first for other in others)


class _OnBatchedTensors(TorchFunctionMode):
    """What optimizers commonly do and `vmap` refuses, in terms that it accepts."""

    def __init__(self, runs: int, parameters: Collection[int]) -> None:
        super().__init__()
        self.runs, self.parameters = runs, parameters

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(func, args)
        if name == "__bool__" and axis_of(args[0]) is not None and args[0].numel() == 1:
            return _agreed(args[0])
        if name.startswith("_foreach_"):
            return self._each(name.removeprefix("_foreach_"), args, kwargs or {})
        result = self._call(func, name, args, dict(kwargs or {}))
        if func in FACTORIES and result.dim() and axis_of(result) is None:  # it may become each run's own state
            return batched(result.expand(self.runs, *result.shape).clone())
        return result

    def _attribute(self, access: Any, args: Sequence[Any]) -> Any:
        tensor, name = args[0], getattr(access.__self__, "__name__", "")
        if name == "data":
            return tensor if len(args) == 1 else tensor.copy_(args[1])
        return True if name == "requires_grad" and len(args) == 1 and id(tensor) in self.parameters else access(*args)

    def _each(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        results, method = [], getattr(Tensor, {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name))
        for index in range(len(args[0])):
            own = [value[index] if isinstance(value, (list, tuple)) else value for value in args]
            factor = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
            results.append(self._call(method, method.__name__, own, kwargs | factor))
        return results

    def _call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(self._call(func, name, args, kwargs))
        stem, first = name.removesuffix("_"), args[0] if args else None
        if stem == "sqrt" and isinstance(first, Tensor):
            return root(first, in_place=name != stem)
        if stem not in ARITHMETIC or not isinstance(first, Tensor):
            return func(*args, **kwargs)
        if first.dtype == torch.float32 and first.dim():  # or vmap would convert every number to float64 and back
            args, kwargs = [*map(_narrow, args)], {key: _narrow(value) for key, value in kwargs.items()}
        if stem in SCALED and isinstance(factor := kwargs.get("alpha", kwargs.get("value")), Tensor):
            others = [*args[1:], *(value for key, value in kwargs.items() if key not in ("alpha", "value"))]
            others = [value if isinstance(value, Tensor) else first.new_tensor(value) for value in others]
            function, *others = SCALED[stem](*others, factor.to(first.device, first.dtype))
            name = function + name.removeprefix(stem)
            func, stem, args, kwargs = getattr(Tensor, name), function, [first, *others], {}
        if stem not in ELEMENTWISE:
            return func(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not all(axis_of(t) == 0 and t.dtype == first.dtype and t.dim() in (0, first.dim()) for t in tensors):
            return func(*args, **kwargs) if name == stem else first.copy_(getattr(Tensor, stem)(*args, **kwargs))

        def plain(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return underlying(value) if value.dim() else underlying(value).view(-1, *[1] * first.dim())

        result = func(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})
        return batched(result) if name == stem else first


def _narrow(value: Any) -> Any:
    """A batched tensor that stands for a Python number, as float32."""
    stands_in = isinstance(value, Tensor) and value.dtype == torch.float64 and not value.dim()
    return value.float() if stands_in else value


def root(tensor: Tensor, in_place: bool) -> Tensor:
    """√x, as 1 / (1 / √x) where that is faster: MKL's `sqrt` is 8 to 30 times slower on zeros and denormals."""
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and underlying(tensor).numel() >= ROOT_SIZE):
        return tensor.sqrt_() if in_place else tensor.sqrt()
    return (tensor.rsqrt_() if in_place else tensor.rsqrt()).reciprocal_()


def _agreed(condition: Tensor) -> bool:
    """Python can take a branch, as in `if weight_decay != 0`, if every run would take it."""
    with _disable_current_modes():  # a tracer would refuse to give values
        answers = set(map(bool, underlying(condition).flatten().tolist()))
    if len(answers) > 1:
        raise ValueError("the runs take different branches")
    return answers.pop()
