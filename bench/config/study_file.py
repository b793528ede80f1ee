"""A study file's keys, and the protocol that they set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, PositiveInt

from bench.config.checks import require, suggestion, typed
from bench.config.overrides import LINES, choices
from bench.config.settings import CONF, Share
from bench.config.study_lines import one_of
from bench.errors import InputError
from bench.experiment.design import FIRST_TUNING_SEED, Protocol, TuningRule

MAX_BYTES = 2**20
DEFAULTS: dict[str, Any] = {
    "workloads": {},
    "optimizers": {"sgd": "optim=sgd", "adagrad": "optim=adagrad"},
    "baseline": None,
    "bases": ["plain"],
    "seeds.tune": 2,
    "seeds.confirm": 2,
    "seeds.compare": 5,
    "seeds.tune_from": FIRST_TUNING_SEED,
    "rules": ["loss", "gradient"],
    "loss_rule": True,
    "gradient_rule": True,
    "tuning.budget": None,
    "metric": None,
    "race": None,
    "pairs": {},
    "datasets": {},
    "dials": {},
    "grid.size": 7,
    "grid.limit": 31,
    "grid.gate": 0.9,
    "shared": "",
    "unjudged": [],
    "only": None,
}
NUMBERS = {
    "seeds.tune": Annotated[int, Field(ge=1, le=FIRST_TUNING_SEED)],
    "seeds.confirm": Annotated[int, Field(ge=0, le=FIRST_TUNING_SEED)],
    "seeds.tune_from": Annotated[int, Field(ge=FIRST_TUNING_SEED, le=2**30)],
    "seeds.compare": Annotated[int, Field(ge=2, le=FIRST_TUNING_SEED)],
    "grid.size": Annotated[int, Field(ge=3)],
    "grid.limit": Annotated[int, Field(le=100)],
    "grid.gate": Share,
    "race": PositiveInt | None,
    "tuning.budget": Annotated[int, Field(ge=2, le=1000)] | None,
}


def study_path(study: str) -> Path:
    if study.lower() in choices("study"):
        return CONF / "study" / f"{study.lower()}.yaml"
    if not (path := Path(study).expanduser()).is_file():
        known = choices("study")
        raise InputError(
            f"Unknown study '{study}'.{suggestion(study, known)} Give {', '.join(known)} or a file's path."
        )
    return path


def is_file_key(key: str) -> bool:
    return key in DEFAULTS or key.startswith(("paths.", *LINES))


def listed(value: Any) -> list[Any]:
    """One name needs no brackets."""
    return value if isinstance(value, list) else [] if value is None else [value]


def load(path: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys, flat, on top of those of the study that it `extends`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which is too large for a study file.")
        with path.open("rb") as file:  # OmegaConf's loader refuses a name that stands twice
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys such as workloads and optimizers.")
    flat: dict[str, Any] = {}
    for written, value in content.items():
        group, dot, name = str(written).partition(".")
        key = group.lower() + dot + (name if f"{group.lower()}." in LINES else name.lower())
        nested = key in ("seeds", "grid", "tuning", "paths") and isinstance(value, dict)
        flat |= {f"{key}.{inner}".lower(): item for inner, item in value.items()} if nested else {key: value}
    base = flat.pop("extends", None)
    for key in flat:
        if not is_file_key(key):
            raise InputError(f"Unknown key '{key}' in {path}.{suggestion(key, [*DEFAULTS, 'paths', 'extends'])}")
    if base is None:
        return updated(DEFAULTS, flat)
    parent = study_path(str(base) if str(base).lower() in choices("study") else str(path.parent / str(base))).resolve()
    require(parent not in seen, "extends", base, "a study that does not extend this one")
    return updated(load(parent, (*seen, parent)), flat)


def updated(content: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """With these keys. `optimizers.NAME` or `workloads.NAME` adds or replaces one line, and as null removes it."""
    merged = dict(content) | {key: value for key, value in keys.items() if not key.startswith(LINES)}
    for key in filter(lambda key: key.startswith(LINES), keys):
        kind, _, name = key.partition(".")
        lines = {str(known): line for known, line in typed(kind, merged[kind], dict).items()}
        if keys[key] is None:
            del lines[name := one_of(kind, name, lines)]
            if kind == "workloads" and isinstance(metrics := merged["metric"], dict):
                merged["metric"] = {line: own for line, own in metrics.items() if str(line).lower() != name.lower()}
        merged[kind] = lines if keys[key] is None else lines | {name: keys[key]}
    return merged


def protocol_of(content: Mapping[str, Any]) -> Protocol:
    numbers = (typed(key, content[key], kind) for key, kind in NUMBERS.items())
    tune, confirm, first, compare, size, limit, gate, race, budget = numbers
    require(size <= limit, "grid.limit", limit, "at least grid.size")
    rules = dict.fromkeys(typed("rules", rule, TuningRule) for rule in ("loss", "gradient", *listed(content["rules"])))
    for rule in ("loss", "gradient"):
        if not typed(f"{rule}_rule", content[f"{rule}_rule"], bool):
            del rules[rule]
    if "loss" not in rules and ("validation" not in rules or race or content["dials"]):
        raise InputError("loss_rule=false needs rules: [validation], and a study without dials or a race.")
    seeds = tuple(range(first, first + tune + confirm))
    return Protocol(seeds[:tune], tuple(range(compare)), tuple(rules), size, limit, gate, seeds[tune:], race, budget)
