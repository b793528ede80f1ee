"""Keep paths, and all that describes this machine, out of what is sent to W&B."""

import configparser
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bench.config.settings import digest
from bench.results.study import TEXT, Study

PRIVATE_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("host", "username", "program", "program_abspath", "program_relpath"), ""),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info", "disable_git"), True),
    **dict.fromkeys(("disable_code", "disable_job_creation", "sagemaker_disable", "label_disable"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "console": "off",
}
# The only settings of the user's that W&B gets: they say where its server is, and how to reach it.
CONNECTION = re.compile(
    r"WANDB_(API_KEY|BASE_URL|APP_URL|ENTITY|ORGANIZATION|MODE|IDENTITY_TOKEN_FILE|CREDENTIALS_FILE|INSECURE_DISABLE_SSL"
    r"|HTTPS?_PROXY|(_|X_)(PROXIES|EXTRA_HTTP_HEADERS|SERVICE_WAIT)|HTTP_TIMEOUT|FILE_PUSHER_TIMEOUT)"
)
PLACE = re.compile(r"(?:^|[._])(?:path|root|dir|file|folder)s?$")  # a key whose value is a path, whatever it looks like
# In a name such as "corpus data.path=my texts/a.txt steps=50 / plain", a value runs to the next key or the basis.
SETTING = re.compile(r"(?P<key>[\w.]+)=(?P<value>.*?)(?= [\w.]+=| / |$)")
ABSOLUTE = re.compile(r"(?<![^\s'\"(\[])(?:[~.]*|[A-Za-z]:)[/\\]\S+")


def private_environment(scratch: Path) -> dict[str, str]:
    """For the W&B process, which works in the empty folder `scratch`.

    W&B takes any of its settings, such as notes, tags or a sweep, from a variable or from a settings file. So it is
    shown no such file, and gets only the connection's settings, as variables.
    """
    home = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    stored = configparser.ConfigParser(interpolation=None)
    for folder in (home, Path(".wandb" if Path(".wandb").exists() else "wandb")):  # the later one overrides
        with suppress(configparser.Error, UnicodeError):
            stored.read(folder / "settings", encoding="utf-8")
    given = {f"WANDB_{key.upper()}": value for key, value in stored.items("default")} if "default" in stored else {}
    kept = {k: v for k, v in (given | os.environ).items() if CONNECTION.fullmatch(k) or not k.startswith("WANDB_")}
    files = {k: v for k, v in kept.items() if k.endswith(("_FILE", "NETRC", "_BUNDLE")) and os.path.isfile(v)}  # noqa: PTH113
    return {
        **kept,
        **{key: str(Path(value).absolute()) for key, value in files.items()},
        **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "TMPDIR"), str(scratch)),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DOCKER": "",  # if it is unset, W&B asks Kubernetes for the image's name, and sends it
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }


def private_text(text: str) -> str:
    """Each path becomes a token of its own, so that names which differ only in a path stay apart."""
    text = SETTING.sub(lambda found: f"{found['key']}={_value(found['key'], found['value'])}", text)
    return ABSOLUTE.sub(lambda found: _token(found[0]), text)


def private_config(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {_value("", str(name)): private_config(item, str(name)) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [private_config(item, key) for item in value]
    return _value(key, value) if isinstance(value, str) else value


def private_study(study: Study) -> Study:
    """With the paths gone from its names. The `folder` column stays, for finding the runs: it must not be sent.

    An error may hold anything, and a package's version describes this machine, so both are dropped.
    """
    study = replace(study, results=study.results.drop(columns=["error", "packages"]))
    doses = _hidden_doses(study.manifest["conditions"])

    def hide(text: str) -> str:
        return doses.get(text) or private_text(text)

    tables: dict[str, Any] = {
        entry.name: table.assign(**{n: table[n].map(hide) for n in TEXT if n in table and n != "folder"})
        for entry in fields(study)
        if isinstance(table := getattr(study, entry.name), pd.DataFrame)
    }
    return replace(study, manifest=_names(study.manifest, hide), verdict=_names(study.verdict, hide), **tables)


def _hidden_doses(conditions: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A dose stands in a name without its key. Gives those that are paths, and their conditions, other names."""
    found: dict[str, str] = {}
    for condition in (condition for condition in conditions if condition.get("dose")):
        dose, config = condition["dose"], condition["config"]
        if _value("", dose) != dose or repr(config).count(repr(dose)) > repr(private_config(config)).count(repr(dose)):
            found |= {
                dose: _token(dose),
                condition["name"]: private_text(condition["name"].replace(dose, _token(dose))),
            }
    return found


def _names(value: Any, hide: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {
            hide(key): private_config(v) if key in ("config", "swept") else _names(v, hide) for key, v in value.items()
        }
    if isinstance(value, list):
        return [_names(item, hide) for item in value]
    return hide(value) if isinstance(value, str) else value


def _value(key: str, value: str) -> str:
    return _token(value) if PLACE.search(key.lower()) or re.search(r"[/\\]", value) else value


def _token(path: str) -> str:
    return f"path-{digest(path)[:6]}"
