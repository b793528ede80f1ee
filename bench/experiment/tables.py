"""From the finished arms' records to the study's tables and verdict. It needs no run and no model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from bench.experiment.comparison import COLUMNS, PREDICTORS, Record, compare, curves_of, for_pair, predictions
from bench.experiment.outcomes import outcomes_of
from bench.experiment.ranking import rank
from bench.experiment.verdict import rank_predictors, verdicts
from bench.results.study_folder import StudyFolder

Row = dict[str, Any]


def tabulate(folder: StudyFolder) -> None:
    """A condition enters the tables when all its arms are finished. verdict.json lists the others."""
    manifest = folder.manifest()
    protocol, baseline = manifest["protocol"], manifest["baseline"]
    tables: dict[str, list[Row]] = defaultdict(list)
    finished, missing = [], []
    for condition in manifest["conditions"]:
        absent = [name for name, arm in condition["arms"].items() if not folder.has_record(arm["record"])]
        missing += [{"condition": condition["name"], "optimizer": name} for name in absent]
        if not absent:
            finished.append({name: folder.record(arm["record"]) for name, arm in condition["arms"].items()})
            for table, row in _rows(condition, finished[-1], baseline, protocol):
                tables[table].append(row)
    for rule in protocol["rules"]:
        tables["ranking"] += rank(finished, baseline, rule, protocol["comparison_seeds"])
    paper, control = (_judged(rows) for rows in (tables.pop("paper", []), tables["control"]))
    tables["predictors"] = rank_predictors(paper)
    folder.write_tables(tables, COLUMNS)
    folder.write_verdict(verdicts(paper, control, protocol["rules"]) | {"missing": missing})


def _judged(rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame([row for row in rows if row["judged"]], columns=list(dict.fromkeys([*COLUMNS, *PREDICTORS])))


def _rows(condition: Record, arms: Mapping[str, Record], baseline: str, protocol: Record) -> Iterator[tuple[str, Row]]:
    path, seeds = arms[baseline]["path"], protocol["comparison_seeds"]
    name = {"condition": condition["name"]}
    labels = name | {key: condition[key] for key in ("workload", "basis")} | {"d": path["d"]}
    about = labels | {key: condition[key] for key in ("unit", "judged")}
    about |= {key: condition["config"][key] for key in ("steps", "batch_size")}
    predicted = predictions(path, about["steps"])
    method = {optimizer: arm["method"] for optimizer, arm in condition["arms"].items()}
    named = {kind: optimizer for optimizer, kind in reversed(method.items())}
    pairs = [("conditions", baseline, optimizer) for optimizer in arms if optimizer != baseline]
    pairs += [
        (t, named[m], named["adagrad"])
        for t, m in (("paper", "sgd"), ("control", "adagrad_norm"))
        if {m, "adagrad"} <= set(named)
    ]
    for rule in protocol["rules"]:
        for table, first, second in pairs:
            measured = compare(arms[first]["choices"][rule], arms[second]["choices"][rule], seeds)
            sides = {"rule": rule, "baseline": first, "challenger": second}
            yield table, about | sides | for_pair(predicted, method[first], method[second]) | measured
    for optimizer, record in arms.items():
        yield from _arm_rows(labels | {"optimizer": optimizer}, record, seeds)
    yield from (("geometry", name | {"seed": run["seed"]} | row) for run in path["runs"] for row in run["rows"])
    yield from ((table, name | row) for table in ("profiles", "layers") for row in path[table])
    yield from (("remarks", name | {"optimizer": "", "kind": "data", "text": note}) for note in path["notes"])
    yield "remarks", name | {"optimizer": "", "kind": "device", "text": path["device"]}


def _arm_rows(labels: Row, record: Record, seeds: list[int]) -> Iterator[tuple[str, Row]]:
    name = {key: labels[key] for key in ("condition", "optimizer")}
    for trial in record["trials"]:
        rules = [r for r, c in record["choices"].items() if (c["variant"], c["lr"]) == (trial["variant"], trial["lr"])]
        yield "tuning", name | trial | {"chosen_by": " ".join(rules)}
    for rule, choice in record["choices"].items():
        folders = [run["folder"] for run in choice["runs"]] or [""] * len(seeds)
        for seed, curve, folder in zip(seeds, curves_of(choice, seeds), folders, strict=True):
            run = {"rule": rule, "seed": seed}
            status = {
                "variant": choice["variant"],
                "lr": choice["lr"],
                "status": "diverged" if curve.diverged else "finished",
            }
            yield "outcomes", labels | run | status | outcomes_of(curve) | {"folder": folder}
            yield from (("curves", name | run | dict(row)) for row in curve.rows)
    broken = {*record["broken_assumptions"], *record.get("path", {}).get("broken_assumptions", ())}
    yield from (("remarks", name | {"kind": "assumption", "text": text}) for text in sorted(broken))
