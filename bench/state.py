"""Everything that running some code could change, so that a change can be noticed or undone.

A model or an optimizer may keep state anywhere that Python allows: in tensors, attributes, lists, closures, globals
and random generators of its own. `State` follows every such reference from some roots, and remembers what each
mutable object held.
"""

import copy
import io
import logging
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.utils.data import DataLoader, Dataset

LARGE_BYTES = 2**26  # a larger array that belongs to no model or optimizer is taken for data, and is not copied
LONG = 10_000  # the items of a longer container are taken for data, and are not followed
ATOMS = frozenset([type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size])
# A model may point at these, but they are no part of it.
OUTSIDE = (ModuleType, logging.Logger, io.IOBase, DataLoader, Dataset)
FRAMEWORKS = frozenset(
    [
        "pytorch_lightning",
        "lightning",
        "lightning_fabric",
        "datasets",
        "wandb",
        "threading",
        "tqdm",
        "rich",
        "_pytest",
        "accelerate",
    ]
)

OWNERS = (nn.Module, nn.Parameter, torch.optim.Optimizer)  # all of their tensors are state, however large

Items = list[Any]
Children = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Place:
    """A mutable object, with the means to read and write all that it holds."""

    path: str
    read: Callable[[], Items]
    write: Callable[[Items], Any]
    held: Items  # when the State was made
    by_value: bool = False  # whether the items are the object's own numbers, and not references to other objects

    @property
    def changed(self) -> bool:
        now, same = self.read(), equal if self.by_value else _identical
        return len(now) != len(self.held) or not all(map(same, now, self.held))

    @property
    def change(self) -> str:
        """The path, with the name of the attribute or the key that has changed, if it has one."""
        for index, (now, held) in enumerate(zip(self.read(), self.held, strict=False)):
            if index % 2 and isinstance(name := self.held[index - 1], str) and not _identical(now, held):
                return self.path if name == "cell_contents" else f"{self.path}.{name}"
        return self.path


class Writes(int):
    """The number of writes to a tensor that is too large to copy."""


class Data(list[Any]):
    """Roots whose large arrays are data."""


class State:
    """What the objects within reach of `roots` hold now. A root's keyword begins the paths that name its parts."""

    def __init__(self, **roots: Any) -> None:
        self.places: list[Place] = []
        self.objects: list[Any] = []  # in an order that is the same for every fresh build
        self.numbers: dict[int, int] = {}  # from an object's id to its index in `objects`
        self.iterators: list[str] = []  # the paths of iterators, whose position cannot be compared
        self.hidden: list[str] = []  # those of them that cannot be put back either, such as a generator
        self._spares: dict[int, Any] = {}  # a copy of each of the others, at its present position
        waiting = deque((path, value, False) for path, value in roots.items())
        while waiting:
            path, value, may_be_data = waiting.popleft()
            if type(value) not in ATOMS and id(value) not in self.numbers:
                self.numbers[id(value)] = len(self.objects)
                self.objects.append(value)
                may_be_data = not isinstance(value, OWNERS) and (may_be_data or _leads_to_data(value))
                if may_be_data and _bytes_of(value) > LARGE_BYTES:
                    self._watch(path, value)
                else:
                    waiting.extend((*child, may_be_data) for child in self._visit(path, value))

    def changes(self) -> list[str]:
        """The paths of what has changed since, or may have."""
        return [place.change for place in self.places if place.changed] + self.iterators

    def only_gained_text(self) -> bool:
        """Whether each change has put a string in the place of None."""
        changed = [(place.read(), place.held) for place in self.places if place.changed]
        if self.iterators or any(len(now) != len(held) for now, held in changed):
            return False
        pairs = (pair for both in changed for pair in zip(*both, strict=True))
        return all(_identical(now, held) or (held is None and type(now) is str) for now, held in pairs)

    def restore(self) -> None:
        """Undo every change but those of `hidden`. An iterator is replaced by a copy from before."""
        fresh = {number: copy.copy(spare) for number, spare in self._spares.items()}
        for place in self.places:
            if place.changed or (fresh and any(id(item) in fresh for item in place.held)):
                place.write([fresh.get(id(item), item) for item in place.held])

    def _watch(self, path: str, large: Any) -> None:
        """A write to a large tensor can be noticed, though not undone."""
        if isinstance(large, Tensor) and not large.is_inference():
            self.places.append(Place(path, lambda: [Writes(large._version)], lambda _: None, [large._version], True))

    def _visit(self, path: str, value: Any) -> Children:
        """Remember what `value` holds, and yield what it refers to."""
        if isinstance(value, Tensor):
            yield from self._tensor(path, value)
        elif isinstance(value, (dict, list, deque, set, tuple)):
            yield from self._container(path, value)
        elif isinstance(value, (FunctionType, MethodType, partial, CellType, property, classmethod, staticmethod)):
            yield from self._function(path, value)
            return
        elif isinstance(value, type):
            yield from self._class(value)
            return
        elif access := numbers_of(value):
            self.places.append(Place(path, *access, copy.deepcopy(access[0]()), by_value=True))
            return
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__") and not isinstance(value, OUTSIDE):
            self.iterators.append(path)
            try:
                self._spares[id(value)] = copy.copy(value)
            except TypeError:
                self.hidden.append(path)
        if isinstance(value, nn.Module) or not _is_outside(type(value)):  # type: ignore[arg-type]
            yield from self._attributes(path, value)

    def _tensor(self, path: str, tensor: Tensor) -> Children:
        if (inner := underlying(tensor)) is not tensor:
            yield path, inner
            return
        if not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            memory = tensor.data

            def write(items: Items) -> None:
                same_kind = (items[0].shape, items[0].dtype) == (memory.shape, memory.dtype)
                with torch.inference_mode(memory.is_inference()):  # other tensors may be views of the same memory
                    tensor.data = memory.copy_(items[0]) if same_kind else items[0].to(memory.device)

            self.places.append(Place(path, lambda: [tensor.data], write, [memory.clone()], by_value=True))
        if tensor.is_leaf:
            yield from self._named(path, tensor, lambda: ("grad", "requires_grad"))
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            yield f"a hook on {path}", hooks

    def _container(self, path: str, value: Any) -> Children:
        def write(items: Items) -> None:
            value.clear()
            if isinstance(value, dict):
                for key, item in _pairs(items):
                    value[key] = item
            else:
                (value.update if isinstance(value, set) else value.extend)(items)

        def read() -> Items:
            return [*chain.from_iterable(value.items())] if isinstance(value, dict) else [*value]

        if not isinstance(value, tuple):
            self.places.append(Place(path, read, write, read()))
        if 0 < len(value) <= LONG and not isinstance(value, set):  # a set's order differs between processes
            for index, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
                if type(item) not in ATOMS:
                    inner = key in ("_modules", "_parameters", "_buffers") if isinstance(key, str) else False
                    yield path if inner else f"{path}.{key}" if isinstance(key, str) else f"{path}[{index}]", item

    def _function(self, path: str, value: Any) -> Children:
        if isinstance(value, CellType):
            yield from self._named(path, value, lambda: ["cell_contents"] * (value != CellType()))
        elif isinstance(value, FunctionType):
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            if is_users(value.__code__.co_filename):
                yield from ((path, part) for part in (value.__defaults__, value.__kwdefaults__, vars(value)))
                for name in _names_in(value.__code__):
                    if name in value.__globals__ and not name.startswith("__"):
                        yield from self._global(name, value.__globals__, _names_in(value.__code__))
        else:
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            yield from ((path, getattr(value, part, None)) for part in parts)

    def _global(self, name: str, scope: dict[str, Any], mentioned: Iterable[str]) -> Children:
        value = scope[name]
        if not isinstance(value, ModuleType):
            read = partial(lambda: [scope.get(name)])
            self.places.append(Place(name, read, lambda items: scope.update({name: items[0]}), read()))
            yield name, value
        elif is_users(getattr(value, "__file__", None)):  # as in `settings.count += 1`
            yield from self._named(name, value, lambda: [other for other in mentioned if other in vars(value)])

    def _class(self, kind: type) -> Children:
        def variables() -> list[str]:
            own = vars(kind).items()
            return [n for n, item in own if not (n.startswith(("__", "_abc")) or hasattr(type(item), "__get__"))]

        module = sys.modules.get(kind.__module__)
        if kind.__module__ == "__main__" or is_users(getattr(module, "__file__", None)):
            yield from ((base.__name__, base) for base in kind.__bases__)
            yield from ((name, item) for name, item in vars(kind).items() if hasattr(type(item), "__get__"))
            yield from self._named(kind.__name__, kind, variables)

    def _attributes(self, path: str, value: Any) -> Children:
        yield path, type(value)
        if isinstance(getattr(value, "__dict__", None), dict):
            yield path, vars(value)
        if slots := _slots_of(type(value)):  # type: ignore[arg-type]
            yield from self._named(path, value, lambda: [name for name in slots if hasattr(value, name)])
        if isinstance(value, torch.jit.ScriptModule):  # its tensors are held outside Python
            yield from ((f"{path}.{name}", t) for name, t in (*value.named_parameters(), *value.named_buffers()))

    def _named(self, path: str, owner: Any, names: Callable[[], Iterable[str]]) -> Children:
        """Attributes that no dict holds."""

        def read() -> Items:
            return [part for name in names() for part in (name, getattr(owner, name))]

        def write(items: Items) -> None:
            for name in set(names()) - set(items[::2]):
                delattr(owner, name)
            for name, item in _pairs(items):
                if getattr(owner, name, name) is not item:
                    setattr(owner, name, item)

        self.places.append(Place(path, read, write, held := read()))
        yield from ((path if name == "cell_contents" else f"{path}.{name}", item) for name, item in _pairs(held))


def underlying(tensor: Tensor) -> Tensor:
    """The ordinary tensor behind one that stands for many under `torch.vmap`. Any other tensor itself."""
    return _functorch.get_unwrapped(tensor) if _functorch.is_batchedtensor(tensor) else tensor


def _leads_to_data(value: Any) -> bool:
    """Code may refer to a whole dataset, and a Lightning DataModule holds one."""
    return isinstance(value, (FunctionType, type, Data)) or hasattr(type(value), "train_dataloader")


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else 0


def numbers_of(value: Any) -> tuple[Callable[[], Items], Callable[[Items], Any]] | None:
    """How to read and write an array or a random generator."""
    if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        return lambda: [value], lambda items: np.copyto(value, items[0])
    if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(value, "bit_generator", value)
        return lambda: [bits.state], lambda items: setattr(bits, "state", items[0])
    if isinstance(value, (np.random.RandomState, torch.Generator)):
        return lambda: [value.get_state()], lambda items: value.set_state(items[0])
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return lambda: [value.getstate()], lambda items: value.setstate(items[0])
    return None


def _identical(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


def equal(first: Any, second: Any) -> bool:
    """Bit for bit, so that NaN equals itself."""
    if isinstance(first, Tensor):
        if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
            return False
        if first.layout != torch.strided:
            return equal(first.to_sparse().coalesce().values(), second.to_sparse().coalesce().values())
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, (dict, tuple)):
        parts = (value.values() if isinstance(value, dict) else value for value in (first, second))
        return all(map(equal, *parts))
    return bool(first == second)


def _pairs(items: Items) -> Iterator[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(chain(code.co_names, *inner)))


@cache
def _slots_of(kind: type) -> list[str]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for each in declared for name, item in each.items() if isinstance(item, MemberDescriptorType)]


@cache
def _is_outside(kind: type) -> bool:
    return issubclass(kind, OUTSIDE) or str(kind.__module__).partition(".")[0] in FRAMEWORKS


@cache
def is_users(file: str | None) -> bool:
    """Whether this file's globals and classes may hold a run's state. An installed library's hold its caches."""
    installed = (sysconfig.get_path("stdlib"), __file__.removesuffix("state.py"), "<frozen")
    return bool(file) and not (
        str(file).startswith(installed) or "site-packages" in str(file) or "dist-packages" in str(file)
    )
