"""From words on a command line to a plain config, with every name and key checked on the way."""

import copy
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, Sweep, Transformer
from hydra.errors import HydraException
from omegaconf import OmegaConf

from bench.config.checks import suggestion
from bench.config.settings import CONF, Config, with_item
from bench.errors import InputError
from bench.experiment.design import Range

TEXT_KEYS = ("out", "study", "data.path", "data.root", "paths")  # paths, whose spaces, brackets and $ Hydra would parse
SBATCH_GROUPS = ("launcher.options.", "launcher.report_options.")
SBATCH_KEYS = (*SBATCH_GROUPS, "launcher.partition", "launcher.account")  # text too: END,FAIL or node[1-4]
LINES = ("optimizers.", "workloads.")  # text as well: a line that is added to a study

REPLACED = ("model", "data")  # by problem=custom
EXTRA = "probes.extra"  # the user's own probes
MAX_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Axis:
    """One `key=value`, or `key=first,second`."""

    key: str
    values: tuple[Any, ...]


def parse(words: Sequence[str], sweeps: bool = True, ranges: bool = False) -> list[Axis]:
    """`+key` and `++key` mean `key`: whether a key may be new depends on its group, not on a sign.

    With `ranges`, Hydra's `interval(a,b)` is one value, a Range. Within a list it gets an axis, as `key.0`.
    """
    axes: dict[str, Axis] = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = _folded(key.lstrip("+"))
        if not equals or not key or key.startswith("~"):
            raise InputError(f"Cannot read {word!r}: write key=value.")
        values, items = _values(key, text, sweeps), dict[str, Range]()
        if any(map(_holds_sweep, values)):
            values, items = _with_ranges(f"{key}={text}", key, values, ranges)
        axes |= {key: Axis(key, values)} | {item: Axis(item, (own,)) for item, own in items.items()}
    return list(axes.values())


def combinations(axes: Sequence[Axis]) -> Iterator[dict[str, Any]]:
    if not 0 < math.prod(len(axis.values) for axis in axes) <= MAX_COMBINATIONS:
        swept = " and ".join(axis.key for axis in axes if len(axis.values) != 1)
        raise InputError(f"The values of {swept} must make from 1 to {MAX_COMBINATIONS:,} combinations.")
    for values in itertools.product(*(axis.values for axis in axes)):
        yield {axis.key: value for axis, value in zip(axes, values, strict=True)}


def single(words: Sequence[str]) -> dict[str, Any]:
    return next(combinations(parse(words, sweeps=False)))


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))


def configure(name: str, chosen: dict[str, Any], also: Sequence[str] = ()) -> Config:
    """The config `name` with these overrides. `config["choices"]` says which file each group took.

    `also` holds keys that the command reads elsewhere, which a mistyped one may have meant.
    """
    config = copy.deepcopy(_composed(name))
    chosen = dict(chosen)
    if "examples" in config and chosen.get("examples") is not None and "steps" in chosen:
        raise InputError("examples takes the place of steps. Leave one of them out.")
    if "problem" in config and _choice("problem", chosen.get("problem", "none")) != "none":
        if both := [key for key in chosen if key.partition(".")[0] in REPLACED]:
            raise InputError(f"problem=custom takes the place of model and data. Leave out {both[0]}, or problem.")
        for group in REPLACED:
            del config[group], config["choices"][group]
    for group in config["choices"].keys() & chosen.keys():
        config["choices"][group] = _choice(group, chosen.pop(group))
        config[group] = copy.deepcopy(_composed(f"{group}/{config['choices'][group]}")[group])
    for key, value in chosen.items():
        _assign(config, key, value, also)
    if config["choices"].get("model") == "pretrained":
        _leave_preparation_to_the_model(config, chosen)
    return config


def _leave_preparation_to_the_model(config: Config, chosen: dict[str, Any]) -> None:
    """A pretrained model brings its tokenizer, and normalises images itself."""
    data = config["data"]
    if "tokenizer" in data and "data.tokenizer" not in chosen:
        data["tokenizer"] = config["model"]["name"]
    if "whiten" in data:
        if asked := [key for key in ("data.normalize", "data.whiten") if chosen.get(key)]:
            raise InputError(f"model=pretrained normalises images as in its pretraining. Leave out {asked[0]}.")
        data["normalize"] = False


def _folded(key: str) -> str:
    """In lower case, but for what may be an argument of the user's own code, or a name in a study."""
    own = re.fullmatch(rf"(model|problem|optim|optimizers|workloads|{EXTRA}\.[^.]+)(\..+)", key, re.IGNORECASE)
    if not own or key.lower() == "optim.lr" or own[2].lower() == "._target_":
        return key.lower()
    return own[1].lower() + own[2]


def _values(key: str, text: str, sweeps: bool) -> tuple[Any, ...]:
    verbatim = key.startswith((*SBATCH_KEYS, *LINES)) or (key == "launcher.setup" and not text.startswith("["))
    if (verbatim or {key, key.partition(".")[0]} & set(TEXT_KEYS)) and not text.startswith(("'", '"')):
        several = sweeps and key.startswith("data.") and not Path(text).expanduser().exists()
        return tuple(None if part == "null" else part for part in (text.split(",") if several else [text]))
    try:
        override: Override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return (Override._convert_value(override.value()),)  # type: ignore[arg-type]
        if isinstance(override.value(), IntervalSweep):
            return (override.value(),)
        if not override.is_discrete_sweep() or isinstance(override.value(), Glob):
            raise InputError(f"Cannot sweep over {key}={text}: list the values, as in a,b, or give a range(0,3).")
        if not sweeps:
            raise InputError(
                f"{key}={text} has several values. Write a list as [a,b] and text in quotes; bench.train -m runs each."
            )
        first = itertools.islice(override.sweep_iterator(Transformer.identity), MAX_COMBINATIONS + 1)
        values = map(Override._convert_value, first)
        return tuple({repr(value): value for value in values}.values())
    except HydraException as error:
        raise InputError(
            f"Cannot read {key}={text}. Put text with special characters in quotes: \"{key}='...'\"."
        ) from error


def _holds_sweep(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, Sweep) or any(map(_holds_sweep, parts))


def _with_ranges(
    word: str, key: str, values: tuple[Any, ...], allowed: bool
) -> tuple[tuple[Any, ...], dict[str, Range]]:
    """The key's one value, and the ranges of those of its items that have one."""
    if allowed and isinstance(value := values[0], IntervalSweep):
        return (_range(word, value, whole=key == "warmup"),), {}
    items = dict(enumerate(value)) if allowed and len(values) == 1 and isinstance(value, list) else {}
    ranges = {index: _range(word, item) for index, item in items.items() if isinstance(item, IntervalSweep)}
    lowest = [ranges[index].low if index in ranges else item for index, item in items.items()]
    if not ranges or _holds_sweep(lowest):
        raise InputError(
            f"Cannot sweep over {word}: list the values, as in a,b, or give a range(0,3). "
            "An interval belongs in the line of a study's optimizer, beside tuning: {budget: N}."
        )
    return (lowest,), {f"{key}.{index}": own for index, own in ranges.items()}


def _range(word: str, interval: IntervalSweep, whole: bool = False) -> Range:
    low, high, log = float(interval.start or 0), float(interval.end or 0), "log" in interval.tags
    if interval.tags - {"log"}:
        raise InputError(f"In {word}, the only tag is log.")
    if not (-math.inf < low < high < math.inf) or (log and low <= 0):
        raise InputError(f"In {word}, the ends must be finite and rise{', from above 0' * log}.")
    return Range(low, high, log, whole or isinstance(interval.start, int))


def _choice(group: str, value: Any) -> str:
    name = "off" if value is False else str(value).lower()
    if name not in (known := choices(group)):
        raise InputError(f"Unknown {group} '{value}'.{suggestion(name, known)} Choose from: {', '.join(known)}.")
    return name


@cache
def _composed(name: str) -> Config:
    with initialize_config_dir(str(CONF), version_base="1.3"):
        composed = compose(name, return_hydra_config=True)
    taken = {group: choice for group, choice in composed.hydra.runtime.choices.items() if "/" not in group}
    config: Config = OmegaConf.to_container(OmegaConf.masked_copy(composed, [k for k in composed if k != "hydra"]))  # type: ignore[assignment, misc]
    return config | {"choices": dict(reversed(taken.items()))}


def _assign(config: Config, key: str, value: Any, also: Sequence[str]) -> None:
    group, _, rest = key.partition(".")
    name, _, index = rest.partition(".")
    if index.isdecimal() and isinstance(config.get(group), dict) and not isinstance(config[group].get(name), dict):
        if not isinstance(held := config[group].get(name), list) or int(index) >= len(held):
            raise InputError(f"{key} is no item of a list. Give the whole list first, as in {group}.{name}=[0.9,0.99].")
        config[group] = with_item(config[group], [name, index], value)
    # A plug-in's arguments are checked against its signature, and an sbatch option by sbatch.
    elif (rest and config["choices"].get(group) == "custom") or (group in config and is_extra(key)):
        _merge(config, key.split("."), value)
    elif key.startswith(SBATCH_GROUPS) and "options" in config.get("launcher", {}):
        kind, _, option = rest.partition(".")
        config["launcher"][kind][option] = value
    elif key.lower() in (known := list(_keys(config))) and not key.endswith("._target_"):
        (config[group] if rest else config)[rest.lower() or group] = value
    elif key.endswith("._target_") and "custom" in choices(group):
        raise InputError(f"{key} needs {group}=custom.")
    else:
        where = f" for {group}={config['choices'][group]}" if rest and group in config["choices"] else ""
        near = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2].lower()]
        hint = f" Did you mean {near[0]}?" if near else suggestion(key, [*known, *config["choices"], *also])
        if where and (owners := [c for c in choices(group) if rest.lower() in _composed(f"{group}/{c}")[group]]):
            hint = f" It belongs to {group}={', '.join(owners)}." if not is_label(group, rest.lower()) else hint
        raise InputError(f"Unknown key '{key}'{where}.{hint or ' --help lists the keys.'}")


def is_extra(key: str) -> bool:
    return f"{key}.".startswith(f"{EXTRA}.")


def _merge(config: Config, path: Sequence[str], value: Any) -> None:
    """Set a nested key. As in Hydra, a dict is merged into the dict that is there."""
    key, *rest = path
    if not rest and not isinstance(value, dict):
        config[key] = value
        return
    if not isinstance(config.get(key), dict):
        config[key] = {}
    for inner, item in [(rest, value)] if rest else [([name], item) for name, item in value.items()]:
        _merge(config[key], inner, item)


def _keys(config: Config) -> Iterator[str]:
    for key, value in config.items():
        if not isinstance(value, dict):
            yield key
        elif key != "choices":
            yield from (f"{key}.{inner}" for inner in value if inner != "_target_" and not is_label(key, inner))


def is_label(group: str, key: str) -> bool:
    """A logger's or a launcher's `name` only says which one was chosen."""
    return key == "name" and group != "model"
