"""From the finished arms' records to the study's tables and verdict. It needs no run and no model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bench.experiment.budget import budget_rows
from bench.experiment.claims import claims
from bench.experiment.comparison import compare, curves_of, for_pair, path_curves, predictions, race, seed_rows
from bench.experiment.outcomes import outcomes_of
from bench.experiment.performance import performance_rows
from bench.experiment.ranking import rank
from bench.experiment.scoring import score_predictors
from bench.experiment.standings import Standings, reported_measure, score_rows
from bench.experiment.verdict import changed_verdicts, verdicts
from bench.metrics import EVALUATIONS
from bench.results.dials import pair_of
from bench.results.faults import fault_of_arm
from bench.results.study_folder import COMPARISON, StudyFolder
from bench.results.study_records import PROTOCOL_CHANGES, ArmRecord, BaselinePath, StoredCondition

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with the name of its table


def tabulate(folder: StudyFolder) -> None:
    """A condition enters the tables when each of its arms has finished or failed. verdict.json lists what is `missing`.

    An arm that a faulty release may have computed wrongly keeps its own rows, but is compared with no other.
    verdict.json lists it as `suspect`.
    """
    manifest = folder.manifest()
    baseline, protocol = manifest["baseline"], manifest["protocol"]
    tables: dict[str, list[Row]] = defaultdict(list)
    ranked: dict[str, list[Standings]] = {rule: [] for rule in protocol["rules"]}
    for condition in manifest["conditions"]:
        arms = _Arms.read(folder, condition)
        for table, row in arms.notices():
            tables[table].append({"condition": condition["name"]} | row)
        if arms.missing:
            continue
        standings = {rule: arms.standings(rule, protocol["comparison_seeds"]) for rule in ranked}
        for table, row in _condition_rows(arms, standings.values(), manifest):
            tables[table].append(row)
        for rule, (sound, _) in standings.items():
            ranked[rule] += [sound] * (baseline in sound.entries)
    confirming = len(protocol.get("confirming_seeds", ()))
    tables["ranking"] = [row for conditions in ranked.values() for row in rank(conditions, baseline, confirming)]
    paper, control = _judged(tables.pop("paper", [])), _judged(tables["control"])
    tables["predictors"] = score_predictors(paper, _judged(tables["pairs"]))
    verdict = verdicts(paper, control, protocol["rules"])
    tables["dials"], verdict["claims"] = _claims(tables, manifest)
    verdict["judged"] |= any(row["verdict"] and not math.isnan(row["slope"]) for row in tables["dials"])
    verdict["headline"] = "validation" if "validation" in ranked else "loss"
    verdict["equal_budgets"] = _equal_budgets(tables["results"])
    verdict |= {name: tables.pop(name, []) for name in ("missing", "failed", "suspect")}
    folder.keep_earlier()
    folder.write_tables(tables)
    folder.write_verdict(verdict | {"earlier": _earlier(folder, verdict)})


@dataclass(frozen=True)
class _Arms:
    """What a study's folder holds of one condition, by optimizer."""

    condition: StoredCondition
    records: dict[str, ArmRecord]
    errors: dict[str, str]  # of those that failed, and so have no record
    faults: dict[str, str]  # of those whose record is suspect
    missing: list[str]

    @classmethod
    def read(cls, folder: StudyFolder, condition: StoredCondition) -> "_Arms":
        files = {name: arm["record"] for name, arm in condition["arms"].items()}
        absent = {name: folder.failure(file) for name, file in files.items() if not folder.has_record(file)}
        errors = {name: error for name, error in absent.items() if error is not None}
        if missing := [name for name in absent if name not in errors]:
            return cls(condition, {}, errors, {}, missing)
        records = {name: folder.record(file) for name, file in files.items() if name not in absent}
        faults = {name: fault_of_arm(condition["config"], files[name], record) for name, record in records.items()}
        return cls(condition, records, errors, {name: fault for name, fault in faults.items() if fault}, [])

    def notices(self) -> Rows:
        """The entries of the lists in verdict.json."""
        yield from (("missing", {"optimizer": name}) for name in self.missing)
        yield from (("failed", {"optimizer": name, "error": error}) for name, error in self.errors.items())
        yield from (("suspect", {"optimizer": name, "fault": fault}) for name, fault in self.faults.items())

    def standings(self, rule: str, seeds: Sequence[int]) -> tuple[Standings, Standings]:
        """Those of the sound optimizers, with the failed ones, and those of the suspect."""
        measure = reported_measure(self.condition, list(self.records.values()))
        sound = {name: self.records.get(name) for name in self.condition["arms"] if name not in self.faults}
        suspect = {name: self.records[name] for name in self.faults}
        return (
            Standings.of(self.condition, sound, rule, measure, seeds),
            Standings.of(self.condition, suspect, rule, measure, seeds),
        )


def _condition_rows(arms: _Arms, standings: Iterable[tuple[Standings, Standings]], manifest: Row) -> Rows:
    condition, baseline, seeds = arms.condition, manifest["baseline"], manifest["protocol"]["comparison_seeds"]
    path = arms.records[baseline].get("path") if baseline in arms.records else None
    name = {"condition": condition["name"]}
    labels: Row = name | {"workload": condition["workload"], "basis": condition["basis"]}
    for sound, suspect in standings:
        scores = score_rows(sound, suspect, arms.errors)
        yield from (("results", labels | {"unit": condition["unit"]} | row) for row in scores)
        yield from (("budget", name | row) for row in budget_rows(condition, sound))
        yield from (("performance", name | row) for row in performance_rows(sound))
    labels["d"] = path["d"] if path else math.nan
    for optimizer, record in arms.records.items():
        yield from _arm_rows(labels | {"optimizer": optimizer}, record, seeds, optimizer in arms.faults)
    if path:
        yield from _path_rows(condition, path)
    if baseline not in arms.faults:
        comparable = {optimizer: record for optimizer, record in arms.records.items() if optimizer not in arms.faults}
        yield from _comparisons(condition, labels, comparable, path, manifest)


def _equal_budgets(results: Iterable[Row]) -> bool:
    """Whether in each condition, all the optimizers that did not fail had the same number of trials."""
    budgets = {(row["condition"], row["trials"]) for row in results if "trials" in row}
    return len(budgets) == len({condition for condition, _ in budgets})


def _claims(tables: Mapping[str, list[Row]], manifest: Row) -> tuple[list[Row], Row]:
    """A dial has no slope or verdict until all its conditions are in the tables: a part could say otherwise."""
    pair = pair_of(manifest)
    compared = [
        row for row in (*tables["conditions"], *tables["pairs"]) if (row["baseline"], row["challenger"]) == pair
    ]
    present = {row["condition"] for row in compared if row["rule"] == "loss" and not math.isnan(row["d"])}
    unfinished = {each.get("dial") for each in manifest["conditions"] if each["name"] not in present}
    if not (rows := [row for row in compared if row["dial"] not in unfinished]):
        return [], {}
    return claims(pd.DataFrame(rows), pd.DataFrame(tables["seeds"]), pair)


def _judged(rows: list[Row]) -> pd.DataFrame:
    judged = [row for row in rows if row["judged"]]
    return pd.DataFrame(judged, columns=None if judged else COMPARISON.split())


def _earlier(folder: StudyFolder, verdict: Row) -> list[Row]:
    """Where the study's tables under each older protocol are kept, and what has changed since."""
    return [
        {
            "protocol_version": version,
            "folder": copy.path.relative_to(folder.path).as_posix(),
            "changes": [text for later, texts in PROTOCOL_CHANGES.items() if later > version for text in texts],
            "changed_verdicts": changed_verdicts(copy.verdict() or verdict, verdict),
        }
        for version, copy in folder.earlier().items()
    ]


def _comparisons(
    condition: StoredCondition, labels: Row, arms: Mapping[str, ArmRecord], path: BaselinePath | None, manifest: Row
) -> Rows:
    """Each optimizer against the baseline, the study's further pairs, and the two that the verdict judges."""
    baseline, protocol = manifest["baseline"], manifest["protocol"]
    about = labels | {"unit": condition["unit"], "judged": condition["judged"]}
    about |= {key: condition["config"][key] for key in ("steps", "batch_size")}
    about["dataset"] = condition.get("dataset") or condition["config"]["choices"].get("data", condition["workload"])
    about |= {"dial": condition.get("dial", ""), "dose": condition.get("dose", "")}
    about["extra"] = (condition.get("extra") or {}).get("coordinates", 0)
    predicted = predictions(path, condition["config"]["steps"])
    method = {optimizer: condition["arms"][optimizer]["method"] for optimizer in arms}
    named = {kind: optimizer for optimizer, kind in reversed(method.items())}
    pairs = [("conditions", baseline, optimizer) for optimizer in arms if optimizer != baseline and baseline in arms]
    pairs += [("pairs", first, second) for first, second in manifest.get("pairs", ()) if arms.keys() >= {first, second}]
    for table, rival in (("paper", "sgd"), ("control", "adagrad_norm")):
        if rival in named and "adagrad" in named:
            pairs.append((table, named[rival], named["adagrad"]))
    for rule in protocol["rules"]:
        for table, first, second in pairs:
            sides = {"rule": rule, "baseline": first, "challenger": second}
            choices = arms[first]["choices"][rule], arms[second]["choices"][rule], protocol["comparison_seeds"]
            row = about | sides | for_pair(predicted, method[first], method[second]) | compare(*choices)
            if "race" in arms[first]:
                row |= race(arms[first]["race"], arms[second]["race"], protocol["tuning_seeds"])
            yield table, row
            if table in ("conditions", "pairs"):
                yield from (("seeds", {"condition": condition["name"]} | sides | own) for own in seed_rows(*choices))


def _path_rows(condition: StoredCondition, path: BaselinePath) -> Rows:
    name: Row = {"condition": condition["name"]}
    for run, curve in zip(path["runs"], path_curves(path, condition["config"]["steps"]), strict=True):
        yield from (("geometry", name | {"seed": run["seed"]} | dict(row)) for row in curve.rows)
    yield from (("profiles", name | row) for row in path["profiles"])
    yield from (("layers", name | row) for row in path["layers"])
    yield from (("remarks", name | {"optimizer": "", "kind": "data", "text": note}) for note in path["notes"])
    yield "remarks", name | {"optimizer": "", "kind": "device", "text": path["device"]}


def _arm_rows(labels: Row, record: ArmRecord, seeds: Sequence[int], suspect: bool) -> Rows:
    name = {key: labels[key] for key in ("condition", "optimizer")}
    for trial in record["trials"]:
        rules = [r for r, c in record["choices"].items() if (c["variant"], c["lr"]) == (trial["variant"], trial["lr"])]
        yield "tuning", name | trial | {"chosen_by": " ".join(rules)}
    for rule, choice in record["choices"].items():
        folders = [run["folder"] for run in choice["runs"]] or [""] * len(seeds)
        for seed, curve, folder in zip(seeds, curves_of(choice, seeds), folders, strict=True):
            run = {"rule": rule, "seed": seed}
            status = "suspect" if suspect else "diverged" if curve.diverged else "finished"
            about = {"variant": choice["variant"], "lr": choice["lr"], "status": status}
            yield "outcomes", labels | run | about | outcomes_of(curve) | {"folder": folder}
            for row in curve.rows:
                yield "curves", name | run | dict(row) | {EVALUATIONS: row.get(EVALUATIONS) or row["step"]}
    broken = {*record["broken_assumptions"], *(record["path"]["broken_assumptions"] if "path" in record else ())}
    yield from (("remarks", name | {"kind": "assumption", "text": text}) for text in sorted(broken))
