"""Find what a `_target_` names, check its arguments, and call it."""

import inspect
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from bench import signals
from bench.config.checks import suggestion, typed
from bench.config.settings import Part
from bench.config.sources import OPTIONAL, module_in
from bench.errors import InputError

if TYPE_CHECKING:
    from bench.problem import Problem
    from data.dataset import Dataset


class DottedName(str):
    """An argument such as `torch.optim.SGD`, of which we cannot tell whether the user's code wants text or an object.

    It is passed as text first, so code that takes text gets text. If that call fails, it is repeated with the object.
    Code that keeps the text and calls it later reaches the object through it.
    """

    on_trial = called = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.called = True
        if self.on_trial:
            raise TypeError(f"{self} is no class or function")
        return resolve_name(self)(*arguments, **options)


def resolve(group: str, target: str) -> Callable[..., Any]:
    module, _, name = target.rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
            raise InputError(
                f"{target} needs {error.name}. Install it, or all of the leaderboard's: pip install '.[optimizers]'"
            ) from error
        raise InputError(
            f"Cannot load {group}._target_={target}: {error}. Give module.name, importable from this folder."
        ) from error
    try:
        inspect.signature(found)
    except (TypeError, ValueError) as error:
        raise InputError(f"{group}._target_={target} is neither a class nor a function written in Python.") from error
    return found


def build(
    group: str, part: Part, *arguments: Any, during: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Any:
    """Call a part's target. Its ValueError or OSError is its way to refuse bad input.

    The user's own may also assert, or trip over an argument of the wrong type, which we cannot check for it.
    """
    target = resolve(group, part.target)
    options = _checked_options(group, part, len(arguments))
    refusals = (ValueError, OSError) if part.builtin else (ValueError, OSError, TypeError, AssertionError)
    try:
        with during():
            return target(*arguments, **options) if part.builtin else _call(group, part, arguments)
    except refusals as error:
        raise InputError(str(error) if part.builtin else f"{part.target}: {error}") from error


@lru_cache(maxsize=2)
def load_data(part: Part) -> "Dataset":
    return build("data", part, during=signals.at_once)  # not during its checks: pydantic would panic


def load_problem(part: Part, seed: int) -> "Problem":
    """A new Problem, built under the run's seed."""
    from bench.problem import Problem

    with seeded(seed):
        problem = build("problem", part)
    if not isinstance(problem, Problem):
        raise InputError(f"{part.target} gave a {type(problem).__name__}, not a bench.problem.Problem.")
    return problem


def load_probe(part: Part) -> Callable[[Any], Any]:
    """One of `Probing.extra` as a function of a snapshot. A class is built from the arguments, and then called."""
    group = f"probes.extra.{part.name}"
    if inspect.isclass(target := resolve(group, part.target)):
        return build(group, part)
    _checked_options(group, part, 1)
    return partial(target, **_arguments(group, part, {}))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and put them back afterwards."""
    import numpy as np
    import torch

    restore = _remember_generators()
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        restore()


def _remember_generators() -> Callable[[], None]:
    import numpy as np
    import torch

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def restore() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

    return restore


def texts_in(value: Any) -> Iterator[str]:
    """Every text among a part's options, however deeply it is nested."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _call(group: str, part: Part, arguments: Collection[Any]) -> Any:
    """Call the user's own target, again with objects in place of dotted names for as long as that may help."""
    target, restore = resolve(group, part.target), _remember_generators()
    names: dict[str, Any] = {}
    while True:
        options = _arguments(group, part, names)
        undecided = [name for name in names.values() if isinstance(name, DottedName)]
        for name in undecided:
            name.on_trial = True
        try:
            return target(*arguments, **options)
        except (TypeError, AttributeError, AssertionError, ValueError):
            objects = {name: _object(name) for name in [name for name in undecided if name.called] or undecided}
            if all(found is None for found in objects.values()):
                raise
            names |= {name: found for name, found in objects.items() if found is not None}
            restore()
        finally:
            for name in undecided:
                name.on_trial = False


def _arguments(group: str, part: Part, names: dict[str, Any]) -> dict[str, Any]:
    """Fresh arguments for the user's own target. `names` holds what stands for each dotted name, and gains new ones.

    A parameter's annotation or default decides between text and object where it can. As in Hydra, a dict with a
    `_target_` of its own is built, or with `_partial_: true` becomes a function, unless the parameter takes a dict.
    """

    def convert(value: Any, key: str, hint: str) -> Any:
        if isinstance(value, list):
            return [convert(item, key, hint) for item in value]
        if isinstance(value, dict) and "_target_" in value and not re.search("[Dd]ict|Mapping", hint):
            options = {name: item for name, item in value.items() if name not in ("_target_", "_partial_")}
            inner = Part(key, str(value["_target_"]), options)
            if value.get("_partial_"):
                return partial(resolve(key, inner.target), **_arguments(key, inner, {}))
            return build(key, inner)
        if isinstance(value, dict):
            return {name: convert(item, f"{key}.{name}", "dict" * bool(hint)) for name, item in value.items()}
        if not isinstance(value, str) or module_in(value) in (None, value):
            return value
        if re.search(r"\b(str|Path)\b", hint):
            return value
        if re.search(r"\b([Tt]ype|Callable)\b", hint):
            return _object(value) or value
        return names.setdefault(value, DottedName(value))

    parameters = inspect.signature(resolve(group, part.target)).parameters
    return {key: convert(value, f"{group}.{key}", _hint(parameters.get(key))) for key, value in part.options.items()}


def _hint(parameter: inspect.Parameter | None) -> str:
    """What a parameter takes, as text, since an annotation may be a string that cannot be evaluated."""
    if parameter and parameter.annotation is not parameter.empty:
        return inspect.formatannotation(parameter.annotation)
    if parameter is None or parameter.default in (None, parameter.empty):
        return ""
    return "Callable" if callable(parameter.default) else type(parameter.default).__name__


def _object(name: str) -> Callable[..., Any] | None:
    """The class or function of that name, if there is one."""
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if callable(found) else None


def require_arguments(group: str, part: Part, positional: int) -> None:
    """Refuse a target that cannot be loaded, or that does not take the part's options."""
    _checked_options(group, part, positional)


def _checked_options(group: str, part: Part, positional: int) -> dict[str, Any]:
    """The part's options, if its target takes them. Those of our own parts must also have the annotated types."""
    target = resolve(group, part.target)
    signature = inspect.signature(target)
    try:
        signature.bind(*range(positional), **part.options)
    except TypeError as error:
        unknown = [key for key in part.options if f"'{key}'" in str(error)]
        hint = suggestion(unknown[0], signature.parameters) if unknown else ""
        raise InputError(f"{part.target} does not fit its {group} keys: {error}.{hint}") from error
    if not part.builtin:
        return part.options
    hints = _hints(target)
    return {key: typed(f"{group}.{key}", value, hints.get(key, Any)) for key, value in part.options.items()}


@cache
def _hints(target: Any) -> Mapping[str, Any]:
    function = target.__init__ if inspect.isclass(target) else target
    hints = get_type_hints(function, localns={"Spec": Any})  # models import Spec for type checkers alone
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:  # **options: Unpack[SomeTypedDict]
            hints |= get_type_hints(get_args(hints.pop(name))[0])
    return hints
