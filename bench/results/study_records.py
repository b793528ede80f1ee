"""What a study stores beside its runs: study.json, and a record of each arm. Its tables are made from these alone."""

from collections.abc import Mapping
from typing import Any, TypedDict

from typing_extensions import NotRequired

# The rules by which records become tables and verdicts. A new version says here how it differs from the one before.
PROTOCOL_CHANGES = {
    2: (
        "H2 is now the slope that is left once each workload's and each basis's level is removed, against permutations "
        "of whole workloads. The earlier test also passed where the basis alone moved both prediction and outcome.",
        "Verdicts now follow Holm's correction for the number of tests.",
        "Results that a faulty release may have computed wrongly are left out of comparisons, ranks and verdicts.",
    ),
    3: (
        "A seed's defeat now stands a factor of 2 beyond the other seeds, and no longer decides the comparison alone.",
        "The ranking now puts last only an optimizer that lost a condition on every seed.",
        "A speed-up now counts no step before the first checkpoint, and says where it is only a bound.",
        "New tuning refines the grid by √2 and confirms the leading step sizes on more seeds, and new comparisons have "
        "four times the checkpoints. Run the study's command again to get these.",
        "Predictors are now scored on whole datasets that the fit left out.",
    ),
    4: (
        "New comparisons measure the held-out scores at every checkpoint, unless the study says probes.test=ends.",
        "The ranking now goes by the held-out metric under the validation rule, and otherwise by the speed-up in "
        "gradient evaluations. Each workload weighs the same in it.",
        "The ranking's intervals now reflect the spread between workloads, and not only between seeds.",
        "There are new tables of scores with their ties, of results by tuning budget, and of costs to a target.",
    ),
}
PROTOCOL_VERSION = max(PROTOCOL_CHANGES)
FIRST_PROTOCOL = 1  # its studies record no version


class StoredArm(TypedDict):
    method: str | None  # which of the paper's methods it is, if any
    record: str  # the stem of its file in arms/
    ranges: NotRequired[dict[str, dict[str, Any]]]  # from protocol 4 on: what its budget searches, by key


class StoredCondition(TypedDict):
    name: str
    workload: str
    unit: str
    basis: str
    judged: bool
    config: dict[str, Any]  # from `shared_config`
    arms: dict[str, StoredArm]  # by optimizer
    # From protocol 3 on:
    dataset: NotRequired[str]
    dial: NotRequired[str]
    dose: NotRequired[str]
    extra: NotRequired[dict[str, Any] | None]  # the keys of its extra coordinates
    # From protocol 4 on:
    line: NotRequired[str]  # the workload's name in the study's file
    swept: NotRequired[dict[str, Any]]  # its value of each key that has a comma list
    metric: NotRequired[dict[str, Any] | None]  # the name of the score that the study chose, and if higher is better
    kind: NotRequired[str]  # of its data; "" for a Problem


class StoredRun(TypedDict):
    seed: int
    folder: str  # within the study's
    diverged: bool
    rows: list[dict[str, Any]]  # of its metrics.csv
    each_step: NotRequired[dict[str, list[float]]]  # the columns that it has for every step


class Choice(TypedDict):
    """What one tuning rule chose, with its runs on the fresh seeds. There are none if no step size was stable."""

    variant: str | None
    lr: float | None
    edge: str  # of the step size: "low", "high" or ""
    edges: NotRequired[str]  # of every tuned key: "optim.lr high, optim.weight_decay low"
    runs: list[StoredRun]


class Race(TypedDict):
    """A short race's best run on each tuning seed. There are none if no step size was stable."""

    steps: int
    tuning_runs: int
    runs: list[StoredRun]


class BaselinePath(TypedDict):
    """The baseline's tuned run on each tuning seed, with every probe. The profiles and layers are the first run's."""

    d: int
    device: str
    notes: list[str]
    broken_assumptions: list[str]
    runs: list[StoredRun]
    profiles: list[dict[str, Any]]
    layers: list[dict[str, Any]]


class ArmRecord(TypedDict):
    """All that the tables need of one optimizer under one condition."""

    version: NotRequired[str]  # of the release that trained it; the first recorded neither this nor the config
    config: NotRequired[dict[str, Any]]
    trials: list[dict[str, Any]]
    tuning_runs: int
    confirming_runs: NotRequired[int]  # those of them that are on the confirming seeds
    packages: NotRequired[dict[str, str]]  # the version of each library that the optimizer comes from
    choices: dict[str, Choice]  # by tuning rule
    seconds_per_step: float | None
    broken_assumptions: list[str]
    path: NotRequired[BaselinePath]
    race: NotRequired[Race]


def tuned_for(condition: Mapping[str, Any], rule: str) -> tuple[str, str, bool]:
    """The figure of a trial by which a rule chooses, the column that it comes from, and whether higher is better."""
    if rule == "validation" and (named := condition.get("metric")):
        return "score", f"validation/{named['name']}", named["higher"]
    return rule, {"loss": "loss", "gradient": "grad/l1", "validation": "validation/loss"}[rule], False


def shared_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a run's config that holds for every optimizer under its condition."""
    choices = {group: name for group, name in config["choices"].items() if group != "optim"}
    keys = (*choices, "steps", "batch_size", "sampling", "precision", "noise")
    return {"choices": choices} | {key: config[key] for key in keys if key in config}
