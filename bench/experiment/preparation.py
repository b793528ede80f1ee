"""Before anything trains: check every arm, prepare the data, and say in the folder what the study is."""

import sys
from collections.abc import Iterator
from dataclasses import asdict, replace

from bench.config.plugins import load_data, require_arguments
from bench.config.settings import Settings
from bench.engine.assembly import SGD
from bench.engine.refusal import check, check_scores
from bench.errors import InputError, one_line
from bench.experiment.arm_runs import families, family_name, for_tuning, record_name
from bench.experiment.design import STEP_SIZE, Arm, Condition, Design, Protocol
from bench.experiment.search import draws, ranges_of, starting_rates
from bench.results.study_folder import StudyFolder
from bench.results.study_records import StoredArm, StoredCondition, shared_config


def verify(design: Design, strict: bool = False) -> None:
    """Loads each dataset once, which also fills the cache for the workers.

    A stranger's optimizer that is called rightly and yet fails gets a warning, so that the others can finish.
    `strict` refuses it too.
    """
    owners: dict[str, str] = {}
    for condition in design.conditions:
        for arm in condition.arms:
            try:
                for settings in _samples(arm, design.protocol):
                    if failure := _failure(settings, strict):
                        print(
                            f"Warning: In {condition.name}, {arm.optimizer} will fail: {one_line(failure)}",
                            file=sys.stderr,
                        )
                        break
                if arm is condition.arms[0]:
                    score = arm.metric.name if arm.metric else "loss"
                    check_scores(arm.settings, "validation" in design.protocol.rules, score)
            except InputError as error:
                raise InputError(f"In {condition.name}, with {arm.optimizer}: {error}") from error
            for settings in () if condition.dial else arm.variants.values():  # several dials start from one network
                other = owners.setdefault(family_name(for_tuning(settings, design.protocol)), condition.name)
                if other != condition.name:
                    raise InputError(f"{other} and {condition.name} are the same condition. Remove one.")


def _samples(arm: Arm, protocol: Protocol) -> Iterator[Settings]:
    """Each variant at one step size, and with the least and the largest values that a budget draws for other keys."""
    rates = starting_rates(arm) or dict.fromkeys(arm.variants, (arm.rates or [None])[0])
    drawn, keys = draws(arm, protocol) if arm.ranges else [], arm.ranges.keys() - {STEP_SIZE}
    ends = [{key: end(draw.values[key] for draw in drawn) for key in keys} for end in (min, max)[: 1 + bool(keys)]]
    for variant, settings in arm.variants.items():
        lr = arm.ranges[STEP_SIZE].at(0.5) if STEP_SIZE in arm.ranges else rates[variant]
        yield from (replace(settings, lr=lr).having(values) for values in ends)


def _failure(settings: Settings, strict: bool) -> Exception | None:
    """The error of an optimizer's own code when it is built, or at its first step. Any other is raised."""
    try:
        check(settings)
    except Exception as error:
        if strict or settings.optim.name != "custom":
            raise
        require_arguments("optim", settings.optim, 1)
        check(replace(settings, optim=SGD, lr=1e-6))
        return error
    return None


def prepare(design: Design, folder: StudyFolder, overwrite: bool) -> None:
    """Call it with the folder locked, after `verify`."""
    folder.require_own(design.name)
    folder.keep_earlier()
    if overwrite:
        arms = [arm for condition in design.conditions for arm in condition.arms]
        folder.discard({family for arm in arms for family in _ever_tried(arm, design.protocol, folder)})
    conditions = [_stored(condition, design) for condition in design.conditions]
    folder.write_manifest(design.name, design.baseline, asdict(design.protocol), conditions, design.pairs)


def _ever_tried(arm: Arm, protocol: Protocol, folder: StudyFolder) -> set[str]:
    """The arm's families, with those of any larger budget that it had before and may have again."""
    found = families(arm, protocol)
    while protocol.budget:
        protocol = replace(protocol, budget=2 * protocol.budget)
        if not any(map(folder.has_runs, more := families(arm, protocol) - found)):
            break
        found |= more
    return found


def _stored(condition: Condition, design: Design) -> StoredCondition:
    arms = {
        arm.optimizer: StoredArm(
            method=arm.method,
            record=record_name(arm, design.protocol, arm.optimizer == design.baseline),
            ranges={key: asdict(own) for key, own in ranges_of(arm, design.protocol).items()},
        )
        for arm in condition.arms
    }
    first = condition.arms[0]
    return StoredCondition(
        name=condition.name,
        workload=condition.workload,
        unit=condition.unit,
        basis=condition.basis,
        judged=condition.judged,
        config=shared_config(first.settings.config()),
        arms=arms,
        dataset=condition.dataset,
        dial=condition.dial,
        dose=condition.dose,
        extra=asdict(first.extra) if first.extra else None,
        line=condition.line,
        swept=condition.swept,
        metric=asdict(first.metric) if first.metric else None,
        kind=load_data(first.settings.data).spec.kind if first.settings.data else "",
    )
