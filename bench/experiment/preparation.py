"""Before anything trains: check every arm, prepare the data, and say in the folder what the study is."""

from dataclasses import asdict, replace
from typing import Any

from bench.engine.assembly import check
from bench.errors import InputError
from bench.experiment.arms import family_name, lean, record_name, starting_rates
from bench.experiment.design import Condition, Design
from bench.results.study_folder import StudyFolder


def verify(design: Design) -> None:
    """Loads each dataset once, which also fills the cache for the workers."""
    owners: dict[str, str] = {}
    for condition in design.conditions:
        for arm in condition.arms:
            rates = starting_rates(arm) or dict.fromkeys(arm.variants, (arm.rates or [None])[0])
            for variant, settings in arm.variants.items():
                try:
                    check(replace(settings, lr=rates[variant]))
                except InputError as error:
                    raise InputError(f"In {condition.name}, with {arm.optimizer}: {error}") from error
                if (other := owners.setdefault(family_name(lean(settings)), condition.name)) != condition.name:
                    raise InputError(f"{other} and {condition.name} are the same condition. Remove one.")


def prepare(design: Design, folder: StudyFolder, overwrite: bool) -> None:
    """Call it with the folder locked, after `verify`."""
    folder.require_own(design.name)
    if overwrite:
        arms = [arm for condition in design.conditions for arm in condition.arms]
        families = {family_name(s) for arm in arms for full in arm.variants.values() for s in (full, lean(full))}
        folder.discard(families)
    conditions = [_describe(condition, design) for condition in design.conditions]
    folder.write_manifest(
        {
            "name": design.name,
            "baseline": design.baseline,
            "protocol": asdict(design.protocol),
            "conditions": conditions,
        }
    )


def _describe(condition: Condition, design: Design) -> dict[str, Any]:
    config = condition.arms[0].settings.config()
    shared = ("model", "data", "basis", "steps", "batch_size", "sampling", "precision")
    arms = {
        arm.optimizer: {
            "method": arm.method,
            "record": record_name(arm, design.protocol, arm.optimizer == design.baseline),
        }
        for arm in condition.arms
    }
    names = {key: getattr(condition, key) for key in ("name", "workload", "unit", "basis", "judged")}
    choices = {group: config["choices"][group] for group in shared[:3]}
    return names | {"config": {"choices": choices} | {key: config[key] for key in shared}, "arms": arms}
