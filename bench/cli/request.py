"""What a `bench.train` command line asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.checks import require, typed
from bench.cli.overrides import Config, combinations, configure, parse
from bench.cli.reading import machine_of, read, settings_of
from bench.errors import InputError
from bench.results.files import require_writable
from bench.settings import Logger, Machine, Settings

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Output:
    """The keys that every training command has."""

    out: Path | None
    overwrite: bool
    machine: Machine
    logger: Logger | None


@dataclass(frozen=True)
class TrainRequest:
    runs: dict[str, Settings]  # by the words that tell them apart
    multirun: bool
    output: Output


def read_request(words: Sequence[str], multirun: bool) -> TrainRequest:
    axes = parse(words, sweeps=multirun)
    swept, total = [axis.key for axis in axes if len(axis.values) > 1], 1
    for axis in axes:
        total *= len(axis.values)
    if not 0 < total <= MAX_RUNS:
        raise InputError(f"That is {total:,} runs, and one command takes from 1 to {MAX_RUNS:,}.")
    configs = {" ".join(f"{key}={c[key]}" for key in swept): configure("train", c) for c in combinations(axes)}
    if len(outputs := {output_of(config) for config in configs.values()}) > 1:
        raise InputError("out, overwrite, device, compile and logger take one value for a whole multirun.")
    return TrainRequest({label: settings_of(config) for label, config in configs.items()}, multirun, outputs.pop())


def output_of(config: Config) -> Output:
    out = Path(config["out"]).expanduser() if typed("out", config["out"], str | None) else None
    require_writable(out or Path("runs"))
    return Output(out, typed("overwrite", config["overwrite"], bool), machine_of(config), logger_of(config))


def logger_of(config: Config) -> Logger | None:
    if config["logger"]["name"] == "none":
        return None
    logger = read(Logger, config["logger"], "logger.")
    require(bool(logger.project.strip()), "logger.project", repr(logger.project), "a name")
    require(logger.timeout > 0, "logger.timeout", logger.timeout, "positive")
    return logger
