"""A study's folder with made-up records and no runs, for tests of its tables and its report."""

import math
from itertools import product

import numpy as np

from bench import __version__
from bench.experiment.tables import tabulate
from bench.results import load_study
from bench.results.study_folder import StudyFolder

OPTIMIZERS = (
    *("sgd", "momentum", "adagrad", "adam", "adamw", "lion"),
    *("muon", "soap", "sophia", "prodigy", "schedule_free", "adafactor"),
)
WORKLOADS = {  # with their data's kind
    "digits_mlp": "image",
    "fashion_cnn": "image",
    "cifar_resnet": "image",
    "news_bag": "sentence",
    "shakespeare_gpt": "language",
    "pydoc_gpt": "language",
}
STEPS = 500


def made_up_study(folder, *, edit=None, **options):
    """Write the records, tabulate them and load the study. `edit(condition, optimizer, record)` may change a record."""
    write_records(folder, edit=edit, **options)
    tabulate(StudyFolder(folder))
    return load_study(folder)


def write_records(
    folder,
    optimizers=OPTIMIZERS,
    workloads=WORKLOADS,
    *,
    rules=("validation",),
    trials=16,  # for all, or by optimizer
    seeds=5,
    sweeps=None,  # {workload: {key: values}}
    failed=(),  # optimizers, or (condition, optimizer) pairs
    diverged=(),  # the same; each diverges on its first comparison seed
    gradients=None,  # {optimizer: gradient evaluations in a step}
    test_curves=True,
    checkpoints=20,
    edit=None,
):
    """The first optimizer is the baseline. Its path has no geometry, as with `probes=off`."""
    stored, conditions = StudyFolder(folder), []
    budgets = trials if isinstance(trials, dict) else dict.fromkeys(optimizers, trials)
    steps = sorted({round(STEPS * (index / checkpoints) ** 1.5) for index in range(checkpoints + 1)})
    for place, (line, kind) in enumerate(workloads.items()):
        axes = (sweeps or {}).get(line, {})
        for values in product(*axes.values()):
            condition = _condition(line, kind, dict(zip(axes, values, strict=True)))
            name = condition["name"]
            for number, optimizer in enumerate(optimizers):
                file = f"arm-{len(conditions)}-{number}"
                method = optimizer if optimizer in ("sgd", "adagrad") else None
                ranges = {"optim.lr": {"low": 1e-4, "high": 1.0, "log": True}}
                condition["arms"][optimizer] = {"method": method, "record": file, "ranges": ranges}
                if {optimizer, (name, optimizer)} & set(failed):
                    stored.write_failure(file, f"RuntimeError: {optimizer} needs a matrix & got <50%> of $one_", "")
                    continue
                random = np.random.default_rng([len(conditions), number])
                skill = np.random.default_rng(number).normal(0, 0.3) + random.normal(0, 0.2) - 0.1 * place
                cost, lost = (gradients or {}).get(optimizer, 1), bool({optimizer, (name, optimizer)} & set(diverged))
                runs = [
                    _run(seed, skill + random.normal(0, 0.05), steps, cost, test_curves, lost and not seed)
                    for seed in range(seeds)
                ]
                record = _record(_trials(budgets[optimizer], skill, kind, random), runs, rules, number)
                record["config"] = condition["config"]
                if not number:
                    path = {"d": 10_000 * (place + 1), "device": "cpu", "notes": [], "broken_assumptions": []}
                    record["path"] = path | {"runs": [runs[-1] | {"seed": 1000}], "profiles": [], "layers": []}
                if edit:
                    edit(name, optimizer, record)
                stored.write_record(file, record)
            conditions.append(condition)
    protocol = {"tuning_seeds": [1000], "confirming_seeds": [1001], "comparison_seeds": list(range(seeds))}
    protocol |= {"rules": list(rules), "grid": 7, "grid_limit": 31, "gate": 0.9, "race": None}
    protocol["budget"] = None if isinstance(trials, dict) else trials
    stored.write_manifest("made_up", optimizers[0], protocol, conditions)


def _condition(line, kind, swept):
    unit = " ".join([line, *(f"{key}={value}" for key, value in swept.items())])
    config = {"choices": {"model": "mlp", "data": line, "basis": "plain"}, "model": {}, "data": {}, "basis": {}}
    config |= {"steps": STEPS, "batch_size": swept.get("batch_size", 64)}
    config |= {"sampling": "replacement", "precision": "float32"}
    metric = {"name": "loss", "higher": False} if kind == "language" else {"name": "accuracy", "higher": True}
    about = {"name": f"{unit} / plain", "workload": unit, "unit": unit, "basis": "plain", "judged": True}
    about |= {"dataset": line, "dial": "", "dose": "", "extra": None, "line": line, "swept": swept}
    return about | {"metric": metric, "kind": kind, "config": config, "arms": {}}


def _scores(skill, step):
    """The training loss, and the held-out loss and accuracy."""
    loss = 2.3 * (1 + step * math.exp(skill) / 20) ** -0.8
    held_out = loss + 0.2 * (1 - loss / 2.3)
    return loss, held_out, math.exp(-held_out)


def _run(seed, skill, steps, cost, test_curves, diverged):
    rows = []
    for step in steps[:3] if diverged else steps:
        loss, held_out, accuracy = _scores(skill, step)
        rows.append({"step": step, "loss": loss} | ({"gradient_evaluations": cost * step} if cost != 1 else {}))
        if test_curves or step in (0, STEPS):
            for split in ("test", "validation"):
                rows[-1] |= {f"{split}/loss": held_out, f"{split}/accuracy": accuracy}
    if diverged:
        rows[-1] = {"step": rows[-1]["step"], "loss": None}
    return {"seed": seed, "folder": "", "diverged": diverged, "rows": rows}


def _trials(count, skill, kind, random):
    """The best step size is near 0.01, and those above 0.4 diverge."""
    trials, best = [], random.normal(-2, 0.6)
    for number in range(1, count + 1):
        power = -4 * (number * 0.618034 % 1)
        loss, validation, accuracy = _scores(skill - (power - best) ** 2 + random.normal(0, 0.05), STEPS)
        figures = {"loss": loss, "gradient": math.nan, "validation": validation}
        figures["score"] = validation if kind == "language" else accuracy
        if diverged := int(10**power > 0.4):
            figures = dict.fromkeys(figures, math.nan)
        trial = {"variant": "", "lr": 10**power, "diverged": diverged, "drop": 2.3 - figures["loss"], "number": number}
        trials.append(trial | figures | {f"first_{key}": value for key, value in figures.items()})
    return [trial | {"confirmed": False, "gated": True} for trial in trials]


def _record(trials, runs, rules, number):
    leaders = sorted((trial for trial in trials if not trial["diverged"]), key=lambda trial: trial["loss"])[:3]
    for trial in leaders:
        trial["confirmed"] = True
    lr = leaders[0]["lr"] if leaders else 1.0
    edge = "low" if lr < 1e-3 else ""
    choice = {"variant": "", "lr": lr, "edge": edge, "edges": edge and f"optim.lr {edge}", "runs": runs}
    return {
        "version": __version__,
        "trials": trials,
        "tuning_runs": len(trials) + len(leaders),
        "confirming_runs": len(leaders),
        "choices": dict.fromkeys(rules, choice),
        "seconds_per_step": 1e-3 * (1 + number / 4),
        "broken_assumptions": ["Momentum is not part of the paper's methods."] * (number == 1),
        "packages": {"pytorch_optimizer": "3.8.0"} if number > 4 else {},
    }
