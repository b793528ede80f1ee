"""Work that takes seconds, timed once, beside other such work."""

import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from benchmarks.setting import Row, Setting

Work = Callable[[Path], object]  # it is given an empty folder
WARM_UP = "problem=custom problem._target_=benchmarks.users.problem +problem.width=4 steps=2 probes.count=1"


@dataclass(frozen=True)
class Case:
    work: Work
    beside: str = ""  # the name of the case to compare it with


def timed(setting: Setting, cases: Mapping[str, Case], suffix: str = "") -> Iterator[Row]:
    seconds = cache(lambda name: seconds_of(setting, cases[name].work))
    seconds_of(setting, in_process(setting, "train", WARM_UP))  # a first run imports much
    for name, case in cases.items():
        if setting.wants(name + suffix):
            theirs = seconds(case.beside) if case.beside else None
            note = f"{seconds(name) / theirs:.2f} times as long" if theirs else ""
            yield Row(name + suffix, seconds(name), case.beside, theirs, note=note)


def seconds_of(setting: Setting, work: Work) -> float:
    with tempfile.TemporaryDirectory() as out, redirect_stdout(quiet := io.StringIO()), redirect_stderr(quiet):
        return setting.seconds(partial(work, Path(out)))


def in_process(setting: Setting, command: str, line: str) -> Work:
    """`python -m bench.COMMAND LINE`, without a new process and its imports."""
    main, flags = import_module(f"bench.{command}").main, ["-m"] * line.startswith("-m ")
    return lambda out: main([*flags, *setting.words(line.removeprefix("-m ")), f"out={out}"])
