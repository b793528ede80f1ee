"""Read a study file into a Design. Whatever is wrong with it is found here, before anything trains."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from bench.checks import require, suggestion, typed
from bench.cli.overrides import CONF, Axis, choices, combinations, configure, parse
from bench.cli.reading import settings_of
from bench.errors import InputError
from bench.experiment.design import FIRST_TUNING_SEED, Arm, Condition, Design, Protocol, Rule

MAX_ARMS = 10_000
MAX_BYTES = 2**20
DEFAULTS: dict[str, Any] = {
    "workloads": {},
    "optimizers": {"sgd": "optim=sgd", "adagrad": "optim=adagrad"},
    "baseline": None,
    "bases": ["plain"],
    "seeds.tune": 2,
    "seeds.compare": 5,
    "rules": ["loss", "gradient"],
    "grid.size": 7,
    "grid.limit": 31,
    "grid.gate": 0.9,
    "shared": "",
    "unjudged": [],
    "only": None,
}
PROBES = {"probes.count": 16, "probes.spacing": "early", "probes.curvature_count": 2, "probes.test": "ends"}
# Each kind of line may set only its own keys: a pair of runs must differ in nothing but the optimizer.
WORDS = {
    "workloads": (
        "model",
        "data",
        "steps",
        "batch_size",
        "sampling",
        "precision",
        "probes",
        "schedule",
        "warmup",
        "floor",
        "clip",
    ),
    "optimizers": ("optim", "schedule", "warmup", "floor", "clip", "tune"),
    "bases": ("basis",),
}
Line = tuple[str, dict[str, Any]]  # a label, and its keys


def study_path(study: str) -> Path:
    if study.lower() in choices("study"):
        return CONF / "study" / f"{study.lower()}.yaml"
    if not (path := Path(study).expanduser()).is_file():
        known = choices("study")
        raise InputError(
            f"Unknown study '{study}'.{suggestion(study, known)} Give {', '.join(known)} or a file's path."
        )
    return path


def is_study_key(key: str) -> bool:
    """Whether a key on the command line is the study file's: one of its own, or a workload's."""
    return key in DEFAULTS or key.startswith("paths.") or key.partition(".")[0].lower() in WORDS["workloads"]


def read_design(path: Path, overrides: Mapping[str, Any]) -> Design:
    """`overrides` replace the file's own keys. Those of a workload apply to every workload that has them."""
    content = _load(path) | {
        key: value for key, value in overrides.items() if key in DEFAULTS or key.startswith("paths.")
    }
    everywhere = {key: value for key, value in overrides.items() if key not in content}
    protocol = _protocol(content)
    optimizers = {name: _axes("optimizers", name, line) for name, line in _lines(content, "optimizers").items()}
    require(len(optimizers) >= 2, "optimizers", list(optimizers), "at least two")
    baseline = _one_of(
        "baseline", content["baseline"] or ("sgd" if "sgd" in optimizers else next(iter(optimizers))), optimizers
    )
    bases = [line for words in typed("bases", content["bases"], list[str]) for line in _bases(words)]
    require(0 < len(bases) == len(dict(bases)), "bases", content["bases"], "a list without repeats")
    conditions: list[Condition] = []
    for workload, unit, judged, keys in _workloads(content, everywhere, protocol):
        for basis, words in bases:
            arms = tuple(_arm(unit, name, keys | words, axes) for name, axes in optimizers.items())
            # An override such as steps=100 can turn a repeat into the very workload that it repeats.
            if judged or all(arms != earlier.arms for earlier in conditions):
                conditions.append(Condition(workload, unit, basis, judged, arms))
            if len(conditions) * sum(len(arm.variants) for arm in arms) > MAX_ARMS:
                raise InputError(f"A study may have {MAX_ARMS:,} pairs of condition and optimizer, and this has more.")
    return Design(path.stem, tuple(conditions), baseline, protocol)


def _load(path: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys, flat, on top of those of the study that it `extends`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which is too large for a study file.")
        with path.open("rb") as file:  # OmegaConf's loader refuses a name that stands twice
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys such as workloads and optimizers.")
    flat: dict[str, Any] = {}
    for key, value in ((str(key).lower(), value) for key, value in content.items()):
        nested = key in ("seeds", "grid", "paths") and isinstance(value, dict)
        flat |= {f"{key}.{inner}".lower(): item for inner, item in value.items()} if nested else {key: value}
    base = flat.pop("extends", None)
    for key in flat:
        if key not in DEFAULTS and not key.startswith("paths."):
            raise InputError(f"Unknown key '{key}' in {path}.{suggestion(key, [*DEFAULTS, 'paths', 'extends'])}")
    if base is None:
        return DEFAULTS | flat
    parent = study_path(str(base) if base in choices("study") else str(path.parent / str(base))).resolve()
    require(parent not in seen, "extends", base, "a study that does not extend this one")
    return _load(parent, (*seen, parent)) | flat


def _protocol(content: Mapping[str, Any]) -> Protocol:
    tune, compare, size, limit = (
        typed(k, content[k], int) for k in ("seeds.tune", "seeds.compare", "grid.size", "grid.limit")
    )
    gate = typed("grid.gate", content["grid.gate"], float)
    require(1 <= tune <= FIRST_TUNING_SEED, "seeds.tune", tune, f"from 1 to {FIRST_TUNING_SEED}")
    require(2 <= compare <= FIRST_TUNING_SEED, "seeds.compare", compare, f"from 2 to {FIRST_TUNING_SEED}")
    require(size >= 3, "grid.size", size, "at least 3")
    require(size <= limit <= 100, "grid.limit", limit, "from grid.size to 100")
    require(0 <= gate <= 1, "grid.gate", gate, "from 0 to 1")
    rules: list[Rule] = [
        typed("rules", rule, Rule) for rule in ("loss", "gradient", *typed("rules", content["rules"], list[str]))
    ]
    tuning_seeds = tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + tune))
    return Protocol(tuning_seeds, tuple(range(compare)), tuple(dict.fromkeys(rules)), size, limit, gate)


def _lines(content: Mapping[str, Any], kind: str) -> dict[str, Any]:
    if not (isinstance(content[kind], dict) and content[kind]):
        raise InputError(f"A study needs {kind}: names, each with a line of key=value words.")
    return {str(name): line for name, line in content[kind].items()}


def _axes(kind: str, name: str, line: Any) -> list[Axis]:
    try:
        axes = parse(shlex.split(typed("the line", line, str)))
    except ValueError as error:
        raise InputError(f"In {kind}, {name}: {error}") from error
    for axis in axes:
        if (word := axis.key.partition(".")[0].lower()) not in WORDS[kind]:
            hint = suggestion(word, WORDS[kind]) or f" Its keys are {', '.join(WORDS[kind])}."
            raise InputError(f"In {kind}, {name}: '{axis.key}' cannot be set here.{hint}")
    return axes


def _swept(name: str, axes: Sequence[Axis], keys: Mapping[str, Any], without: str = "") -> str:
    words = [f"{axis.key}={keys[axis.key]}" for axis in axes if len(axis.values) > 1 and axis.key != without]
    return " ".join(filter(None, [name, *words]))


def _bases(line: str) -> Iterator[Line]:
    axes = _axes("bases", line, f"basis={line.removeprefix('basis=')}")
    for keys in combinations(axes):
        yield " ".join([str(keys["basis"]).lower(), *(f"{k}={v}" for k, v in keys.items() if k != "basis")]), keys


def _workloads(
    content: Mapping[str, Any], everywhere: Mapping[str, Any], protocol: Protocol
) -> Iterator[tuple[str, str, bool, dict[str, Any]]]:
    lines = _lines(content, "workloads")
    names = {key: [_one_of(key, name, lines) for name in _listed(content[key])] for key in ("only", "unjudged")}
    paths = {
        _one_of("paths", k.partition(".")[2], choices("data")): v for k, v in content.items() if k.startswith("paths.")
    }
    unused = set(everywhere)
    for name in names["only"] or lines:
        axes = list(
            {
                a.key: a
                for a in (*_axes("workloads", "shared", content["shared"]), *_axes("workloads", name, lines[name]))
            }.values()
        )
        axes = [axis for axis in axes if axis.key not in everywhere]
        for own in combinations(axes):
            keys = PROBES | own
            config = _configured(name, keys)
            if "validation" in protocol.rules and not config["data"].get("validation"):
                keys["data.validation"] = 0.1
            for key, value in everywhere.items():
                group, _, inner = key.lower().partition(".")
                if not inner or inner in config.get(group, {}):
                    keys[key] = value
                    unused.discard(key)
            if config["choices"]["data"] in paths:
                keys.pop("data.root", None)
                keys["data.path"] = paths[config["choices"]["data"]]
            yield (
                _swept(name, axes, own, "data.dimension"),
                _swept(name, axes, own),
                name not in names["unjudged"],
                keys,
            )
    if unused:
        _configured(name, keys | {key: everywhere[key] for key in unused})
        raise InputError(f"No workload has the key {unused.pop()}.")


def _arm(workload: str, name: str, keys: Mapping[str, Any], axes: Sequence[Axis]) -> Arm:
    special = {axis.key.lower(): axis.values for axis in axes if axis.key.lower() in ("optim.lr", "tune")}
    axes = [axis for axis in axes if axis.key.lower() not in special]
    if not any(axis.key.lower() == "optim" for axis in axes):
        raise InputError(f"In optimizers, {name}: say which one, as in optim=adam.")
    where, rates = f"{workload}, with {name}", special.get("optim.lr")
    variants = {_swept("", axes, own): _settings(where, {**keys, **own}) for own in combinations(axes)}
    if rates:
        rates = tuple(_settings(where, {**keys, **next(combinations(axes)), "optim.lr": lr}).lr for lr in rates)
    elif not typed("tune", special.get("tune", (True,))[0], bool):
        rates = (next(iter(variants.values())).lr,)
    return Arm(name, variants, rates)


def _configured(where: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return configure("train", dict(keys))
    except InputError as error:
        raise InputError(f"In {where}: {error}") from error


def _settings(where: str, keys: Mapping[str, Any]) -> Any:
    config = _configured(where, keys)
    try:
        settings = settings_of(config)
        require(settings.steps > 0, "steps", settings.steps, "positive in a study")
    except InputError as error:
        raise InputError(f"In {where}: {error}") from error
    return settings


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _one_of(key: str, value: Any, known: Sequence[str] | Mapping[str, Any]) -> str:
    matches = [name for name in known if name == str(value)] or [n for n in known if n.lower() == str(value).lower()]
    if not matches:
        raise InputError(
            f"{key} names '{value}', which is not one of: {', '.join(known)}.{suggestion(str(value), known)}"
        )
    return matches[0]
