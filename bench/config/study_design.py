"""Expand a study file's lines into a Design. Whatever is wrong with them is found here, before anything trains."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from bench.config import study_file
from bench.config.checks import require, typed
from bench.config.overrides import REPLACED, Axis, choices, combinations, configure, is_extra
from bench.config.settings import digest
from bench.config.study_arms import arms_of
from bench.config.study_file import is_file_key, listed
from bench.config.study_lines import SCHEDULE, WORDS, Keys, axes_of, one_of, overlaid, swept, within
from bench.errors import InputError
from bench.experiment.design import Condition, Design, Protocol, Range, Score

MAX_ARMS = 10_000
PROBES = {"probes.count": 16, "probes.spacing": "early", "probes.curvature_count": 2}
HIGHER = {"accuracy": True, "loss": False, "mae": False}  # our own scores, and whether more is better
VALIDATION = 0.1  # of the training set, held out for the validation rule


class Workload(NamedTuple):
    """One combination of a line's values. Condition explains the names."""

    name: str
    unit: str
    judged: bool
    keys: Keys
    line: str  # its name in the file
    swept: Collection[str]  # the keys whose values are in its name


class Treatment(NamedTuple):
    """What is done to a workload: a basis, or one dose of a dial."""

    basis: str
    keys: Keys
    dial: str = ""
    dose: str = ""
    only: Collection[str] = ()  # the workloads that it is for, unless it is for all


def is_study_key(key: str) -> bool:
    """Whether a key on the command line is the study file's: one of its own, or a workload's."""
    return is_file_key(key) or key.partition(".")[0] in WORDS["workloads"]


def read_design(path: Path, overrides: Keys) -> Design:
    """`overrides` replace the file's own keys. Those of a workload apply to every workload that has them."""
    content = study_file.updated(study_file.load(path), {k: v for k, v in overrides.items() if is_file_key(k)})
    everywhere = {key: value for key, value in overrides.items() if not is_file_key(key)}
    protocol = study_file.protocol_of(content)
    optimizers = _optimizers(content, protocol)
    usual = "sgd" if "sgd" in optimizers else next(iter(optimizers))
    baseline = one_of("baseline", content["baseline"] or usual, optimizers)
    pairs = _pairs(content, optimizers)
    lines, dials = _lines(content, "workloads"), _lines(content, "dials") if content["dials"] else {}
    only = [one_of("only", name, [*lines, *dials]) for name in listed(content["only"])]
    dials = {name: dials[name] for name in [name for name in only if name in dials] or dials}
    treatments, datasets = _treatments(content, dials, lines, everywhere), _datasets(content, lines)
    metrics = _metrics(content, lines)
    paths = {
        one_of("paths", k.partition(".")[2], choices("data")): v for k, v in content.items() if k.startswith("paths.")
    }
    conditions: list[Condition] = []
    for workload in _workloads(content, [name for name in only if name in lines], everywhere):
        for treatment in (each for each in treatments if workload.line in (each.only or lines)):
            place = f"{workload.unit} / {treatment.dial}" if treatment.dial else workload.unit
            with within(place):
                for key in treatment.keys.keys() & workload.swept:
                    raise InputError(f"the dial sets {key}, which the workload sweeps too. Leave it to one of them.")
                _require_free({*treatment.keys, *workload.swept}, optimizers)
                keys = _with_data(overlaid(workload.keys, treatment.keys), paths, protocol)
            arms = tuple(replace(arm, metric=metrics.get(workload.line)) for arm in arms_of(place, keys, optimizers))
            data = arms[0].settings.data
            condition = Condition(
                workload=workload.unit if treatment.dial else workload.name,  # a dial has a slope for each dimension
                unit=workload.unit,
                basis=treatment.basis,
                judged=workload.judged and not treatment.dial,
                arms=arms,
                dataset=datasets.get(workload.line, data.name if data else workload.line),
                dial=treatment.dial,
                dose=treatment.dose,
                line=workload.line,
                swept={key: keys[key] for key in workload.swept if key in keys},
            )
            # An override such as steps=100 can turn a repeat into the very workload that it repeats.
            if workload.judged or treatment.dial or all(arms != earlier.arms for earlier in conditions):
                conditions.append(condition)
            if len(conditions) * sum(len(arm.variants) for arm in arms) > MAX_ARMS:
                raise InputError(f"A study may have {MAX_ARMS:,} pairs of condition and optimizer, and this has more.")
    require(bool(conditions), "only", only, "a choice that leaves a condition")
    require(not (protocol.race and dials), "race", protocol.race, "null in a study with dials")
    if dials:
        _require_distinct_doses(conditions)
        pairs += [pair for pair in _papers_pair(conditions) if pair[0] != baseline and pair not in pairs]
    return Design(path.stem, tuple(conditions), baseline, protocol, tuple(pairs))


def _optimizers(content: Keys, protocol: Protocol) -> dict[str, list[Axis]]:
    optimizers = {name: axes_of("optimizers", name, line) for name, line in _lines(content, "optimizers").items()}
    wanted = "at least two. To add one to those of a study that this one extends, write optimizers.NAME: LINE"
    require(len(optimizers) >= 2, "optimizers", list(optimizers), wanted)
    for name, axes in optimizers.items():
        if not protocol.budget and (ranged := [axis.key for axis in axes if isinstance(axis.values[0], Range)]):
            raise InputError(f"In optimizers, {name}: the range of {ranged[0]} needs tuning: {{budget: N}}.")
    return optimizers


def _require_free(varied: Collection[str], optimizers: dict[str, list[Axis]]) -> None:
    """An optimizer's own schedule replaces the workload's, and would undo a sweep or a dial of it."""
    for name, axes in optimizers.items():
        if own := [axis.key for axis in axes if axis.key in SCHEDULE and axis.key in varied]:
            raise InputError(f"the study varies {own[0]}, which the line of {name} sets too. Leave it to one of them.")


def _metrics(content: Keys, lines: Collection[str]) -> dict[str, Score]:
    """By workload, for those that name one."""
    if (given := content["metric"]) is None:
        return {}
    found = {}
    for line, text in given.items() if isinstance(given, dict) else dict.fromkeys(lines, given).items():
        way, _, name = typed("metric", text, str).rpartition(":")
        name = name.removeprefix("test/")
        higher = {"max": True, "min": False}.get(way.lower()) if way else HIGHER.get(name)
        require(higher is not None, "metric", text, f"{', '.join(HIGHER)}, or your own score as max:NAME or min:NAME")
        found[one_of("metric", line, lines)] = Score(name, bool(higher))
    return found


def _pairs(content: Keys, optimizers: Collection[str]) -> list[tuple[str, str]]:
    named = typed("pairs", content["pairs"], dict[str, str])
    pairs = [(one_of("pairs", named[second], optimizers), one_of("pairs", second, optimizers)) for second in named]
    require(all(first != second for first, second in pairs), "pairs", named, "pairs of two different optimizers")
    return list(dict.fromkeys(pairs))


def _papers_pair(conditions: Sequence[Condition]) -> list[tuple[str, str]]:
    """SGD and AdaGrad, if the study has both. Its dials compare these two, whatever its baseline is."""
    named = {arm.method: arm.optimizer for condition in reversed(conditions) for arm in reversed(condition.arms)}
    return [(named["sgd"], named["adagrad"])] if named.keys() >= {"sgd", "adagrad"} else []


def _datasets(content: Keys, lines: Collection[str]) -> dict[str, str]:
    grouped = typed("datasets", content["datasets"], dict[str, list[str]])
    members = [(one_of("datasets", line, lines), name) for name in grouped for line in grouped[name]]
    require(len(dict(members)) == len(set(members)), "datasets", grouped, "groups that have no workload in common")
    return dict(members)


def _require_distinct_doses(conditions: Sequence[Condition]) -> None:
    """A repeated dose would count twice towards its dial's slope, and an idle key would pass for one without effect."""
    doses: dict[tuple[str, str, str], Condition] = {}
    for condition in conditions:
        runs = [
            [arm.extra and asdict(arm.extra), [s.config() for s in arm.variants.values()]] for arm in condition.arms
        ]
        if (first := doses.setdefault((condition.unit, condition.dial, digest(runs)), condition)) is not condition:
            raise InputError(
                f"{first.name} and {condition.name} are the same condition. "
                "Remove one, or see to it that the dial's key has an effect."
            )


def _lines(content: Keys, kind: str) -> Keys:
    if not (isinstance(content[kind], dict) and content[kind]):
        raise InputError(f"A study needs {kind}: names, each with a line of key=value words.")
    return {str(name): line for name, line in content[kind].items()}


def _treatments(content: Keys, dials: Keys, workloads: Collection[str], everywhere: Keys) -> list[Treatment]:
    bases = [basis for line in listed(content["bases"]) for basis in _bases(str(line))]
    require(0 < len(bases) == len({each.basis for each in bases}), "bases", content["bases"], "a list without repeats")
    if not dials:
        return bases
    require(
        [each.basis for each in bases] == ["plain"], "bases", content["bases"], "[plain]: a dial sets its own basis"
    )
    lines = {name: axes_of("dials", name, line) for name, line in dials.items()}
    return [dose for name, axes in lines.items() for dose in _doses(name, axes, workloads, everywhere)]


def _bases(line: str) -> Iterator[Treatment]:
    for keys in combinations(axes_of("bases", line, f"basis={line.removeprefix('basis=')}")):
        name = " ".join([str(keys["basis"]).lower(), *(f"{k}={v}" for k, v in keys.items() if k != "basis")])
        yield Treatment(name, keys)


def _doses(dial: str, axes: Sequence[Axis], workloads: Collection[str], everywhere: Keys) -> Iterator[Treatment]:
    """The command line replaces a dial's keys as it does a workload's, but leaves it its doses."""
    lists = [axis.key for axis in axes if len(axis.values) > 1]
    with within(f"dials, {dial}"):
        if len(lists) != 1 or lists == ["only"]:
            raise InputError("exactly one key needs a comma list, which gives the doses: batch_size=4,16,64.")
        if chosen := {"optim", "optim.lr"} & {axis.key for axis in axes}:
            raise InputError(f"'{chosen.pop()}' cannot be set here. It belongs to the lines of optimizers.")
        for keys in combinations(axes):
            keys |= {key: everywhere[key] for key in keys if key in everywhere and key not in lists}
            only = [one_of("only", name, workloads) for name in listed(keys.pop("only", None))]
            yield Treatment(str(keys.get("basis", "plain")).lower(), keys, dial, str(keys[lists[0]]), only)


def _workloads(content: Keys, only: Sequence[str], everywhere: Keys) -> Iterator[Workload]:
    lines, shared = _lines(content, "workloads"), axes_of("workloads", "shared", content["shared"])
    unjudged = [one_of("unjudged", name, lines) for name in listed(content["unjudged"])]
    written = {name: axes_of("workloads", name, lines[name]) for name in only or lines}
    new = everywhere.keys() - {axis.key for axes in (shared, *written.values()) for axis in axes}
    unused = dict(everywhere)
    for name, line in written.items():
        # A study may mix problems with models on data. Each takes only the common keys of its own kind.
        merged = overlaid({a.key: a for a in shared if not _is_foreign(a.key, line)}, {a.key: a for a in line})
        common = {key: value for key, value in everywhere.items() if not _is_foreign(key, list(merged.values()))}
        axes = [merged[key] for key in overlaid(merged, common) if key not in common]
        for own in combinations(axes):
            with within(name):
                keys = _completed(PROBES | own, common, new | merged.keys())
            unused = {key: value for key, value in unused.items() if key not in keys}
            names = swept(name, axes, own, "data.dimension"), swept(name, axes, own)
            yield Workload(*names, name not in unjudged, keys, name, [a.key for a in axes if len(a.values) > 1])
    if unused:
        with within(name):
            configure("train", keys | unused)
        raise InputError(f"No workload has the key {next(iter(unused))}.")


def _is_foreign(key: str, line: Sequence[Axis]) -> bool:
    """Whether `key` is a problem's while the line has a model or data, or the other way round."""
    group, groups = key.partition(".")[0], {axis.key.partition(".")[0] for axis in line}
    return "problem" in groups if group in REPLACED else group == "problem" and not groups.isdisjoint(REPLACED)


def _completed(keys: Keys, everywhere: Keys, arguments: Collection[str]) -> Keys:
    """A workload's keys, with those of the command line that its parts have.

    The user's own parts have the keys in `arguments`: those of the workload's line, and those that no line has.
    """
    keys = keys | {key: value for key, value in everywhere.items() if "." not in key}
    config = configure("train", keys)
    for key, value in everywhere.items():
        group, _, inner = key.partition(".")
        own = key in arguments and (config["choices"].get(group) == "custom" or is_extra(key))
        if own or (isinstance(config.get(group), dict) and {inner, inner.lower()} & config[group].keys()):
            keys[key] = value
    return keys


def _with_data(keys: Keys, paths: Keys, protocol: Protocol) -> Keys:
    """With what the study adds to a condition's dataset, which a dial may have chosen."""
    config = configure("train", {key: keys[key] for key in (*REPLACED, "problem") if key in keys})
    if "validation" in protocol.rules and "data" in config:  # a problem brings its own validation set
        share = keys.setdefault("data.validation", VALIDATION)
        require(bool(share), "data.validation", share, "positive for the validation rule")
    if config["choices"].get("data") in paths:
        keys.pop("data.root", None)
        keys["data.path"] = paths[config["choices"]["data"]]
    return keys
