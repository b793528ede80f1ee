"""The lines of a study file: which keys each kind may set, and how one is read."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bench import machine
from bench.config.checks import suggestion, typed
from bench.config.overrides import REPLACED, Axis, parse
from bench.errors import InputError

SCHEDULE = ("schedule", "warmup", "floor", "clip")
# Each kind of line may set only its own keys: a pair of runs must differ in nothing but the optimizer.
LENGTH = ("steps", "examples")  # two ways to say one thing
WORKLOAD = (*REPLACED, "problem", *LENGTH, "batch_size", "sampling", "precision", "probes", "noise", *SCHEDULE)
WORDS = {
    "workloads": WORKLOAD,
    "dials": (*WORKLOAD, "basis", "optim", "extra", "only"),
    "optimizers": ("optim", *SCHEDULE, "tune"),
    "bases": ("basis",),
}
Keys = dict[str, Any]


@contextmanager
def within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"In {place}: {error}") from error


def axes_of(kind: str, name: str, line: Any) -> list[Axis]:
    with within(f"{kind}, {name}"):
        axes = parse(_words(typed("the line", line, str)), ranges=kind == "optimizers")
        for axis in axes:
            if (word := axis.key.partition(".")[0]) not in WORDS[kind]:
                hint = suggestion(word, WORDS[kind]) or f" Its keys are {', '.join(WORDS[kind])}."
                raise InputError(f"'{axis.key}' cannot be set here.{hint}")
        if {axis.key for axis in axes} >= set(LENGTH):
            raise InputError("examples takes the place of steps. Leave one of them out.")
    return axes


def _words(line: str) -> list[str]:
    """As a shell would split it. On Windows a backslash is part of a path, and escapes nothing.

    A space after a comma, as in interval(0.8, 0.99), ends no word.
    """
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = "" if machine.SYSTEM == "win32" else "\\"
    found: list[str] = []
    for word in words:
        found.append(found.pop() + word if found and found[-1].endswith(",") and "=" not in word else word)
    return found


def overlaid(keys: Keys, later: Keys) -> Keys:
    """Later keys replace earlier ones, and `steps` and `examples` replace each other."""
    replaced = () if later.keys().isdisjoint(LENGTH) else LENGTH
    return {key: value for key, value in keys.items() if key not in replaced} | later


def swept(name: str, axes: Sequence[Axis], keys: Keys, without: str = "") -> str:
    words = [f"{axis.key}={keys[axis.key]}" for axis in axes if len(axis.values) > 1 and axis.key != without]
    return " ".join(filter(None, [name, *words]))


def one_of(key: str, value: Any, known: Collection[str]) -> str:
    matches = [name for name in known if name == str(value)] or [n for n in known if n.lower() == str(value).lower()]
    if not matches:
        raise InputError(
            f"{key} names '{value}', which is not one of: {', '.join(known)}.{suggestion(str(value), known)}"
        )
    return matches[0]
