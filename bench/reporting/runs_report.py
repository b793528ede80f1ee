"""The report of any folder of runs: what differs between them, how they ended, and their curves."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.reporting.chart import DIVERGED, Axis, Chart, Plate, Series, nth_look, over_seeds
from bench.reporting.document import Document
from bench.reporting.geometry_charts import STEPS
from bench.reporting.style import styled
from bench.reporting.table import Column, Row, Table
from bench.reporting.wording import counted, number
from bench.results.run import Run

LOG = Axis(scale="log")
CURVES = {
    "loss": ("Loss F", LOG),
    "test/loss": ("Test loss", LOG),
    "test/accuracy": ("Test accuracy", Axis(scale="percent")),
    "grad/l1": ("‖∇F‖₁", LOG),
    "grad/phi": ("Gradient density φ(∇F)", LOG),
    "noise/phi": ("Noise density φ(σ)", LOG),
    "curvature/phi_tilde": ("Curvature density φ̃(L)", LOG),
    "predict/r1": ("R₁", replace(LOG, reference=1)),
    "predict/ratio": ("Predicted ratio, of bounds", replace(LOG, reference=1)),
}
FINALS = [
    *(Column("step", "step", "count"), Column("loss", "loss"), Column("test/loss", "test loss")),
    *(Column("test/accuracy", "test accuracy", "percent"), Column("grad/l1", "‖∇F‖₁"), Column("grad/phi", "φ(∇F)")),
    *(Column("noise/phi", "φ(σ)"), Column("curvature/phi_tilde", "φ̃(L)"), Column("predict/ratio", "predicted ratio")),
]


def write_runs_report(folder: Path, runs: Sequence[Run], studies: Sequence[Path] = ()) -> Path:
    """`studies` lie under the folder too, and have reports of their own."""
    document, settings = Document(folder), differences([run.config for run in runs])
    keys = list(dict.fromkeys(key for own in settings for key in own))
    rows = [_row(folder, run, own) for run, own in zip(runs, settings, strict=True)]
    groups = _groups(folder, runs, settings)
    columns = [*(Column(f"config/{key}", key, "text") for key in keys), Column("status", "status", "text"), *FINALS]
    each = Table(
        "runs",
        "Each run: the keys that differ, and its last figures.",
        [*columns, Column("folder", "folder", "text")],
        rows,
    )
    caption = "The median over seeds, in a band from the least to the greatest. A run that diverged is a × at its end."
    with styled():
        curves = document.plate(Plate("runs", caption, list(_charts(groups))))
        document.headline(curves)
    summary = _summary(groups)
    return document.finish(
        "runs.html.j2",
        name=folder.resolve().name,
        facts=[counted(len(runs), "run"), counted(len(groups), "setting")],
        answer=_answer(summary.rows, rows),
        curves=curves,
        tables={table.stem: document.table(table) for table in (summary, each, _assumptions(groups))},
        studies=[str(path.relative_to(folder)) for path in studies],
    )


def differences(configs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Each config's keys that tell it from another, without those that merely follow from the choice of a group."""
    flat = [_flat(config) for config in configs]
    seen: dict[tuple[str, str | None], set[str | None]] = {}
    keys = list(dict.fromkeys(key for own in flat for key in own))

    def among(key: str, own: Mapping[str, str]) -> tuple[str, str | None]:
        return key, own.get(key.partition(".")[0]) if "." in key and key != "optim.lr" else None

    for own in flat:
        for key in keys:
            seen.setdefault(among(key, own), set()).add(own.get(key))
    return [{key: text for key, text in own.items() if len(seen[among(key, own)]) > 1} for own in flat]


def _flat(config: Mapping[str, Any]) -> dict[str, str]:
    flat = dict(config.get("choices", {}))
    for key, value in config.items():
        if key != "choices":
            flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str) for key, v in flat.items()}


def _groups(folder: Path, runs: Sequence[Run], settings: Sequence[Mapping[str, str]]) -> dict[str, list[Run]]:
    """Runs that differ only in their seed. Where a config cannot tell two runs apart, their folders do."""
    groups: dict[str, list[Run]] = {}
    for run, own in zip(runs, settings, strict=True):
        label = " ".join(f"{key}={text}" for key, text in own.items() if key != "seed")
        groups.setdefault(label, []).append(run)
    found = {}
    for label, members in groups.items():
        if len({run.config.get("seed") for run in members}) == len(members):
            found[label or folder.resolve().name] = members
        else:
            found |= {f"{label} ({run.folder.relative_to(folder)})".strip(): [run] for run in members}
    return found


def _status(run: Run) -> str:
    return run.summary["status"] if run.summary else "unfinished"


def _row(folder: Path, run: Run, settings: Mapping[str, str]) -> Row:
    about = {"status": _status(run), "folder": str(run.folder.relative_to(folder))}
    last = run.metrics.iloc[-1].to_dict() if len(run.metrics) else {}
    return last | about | {f"config/{key}": text for key, text in settings.items()}


def _charts(groups: Mapping[str, Sequence[Run]]) -> Iterator[Chart]:
    kept = {label: [run.metrics for run in runs if _status(run) != "diverged"] for label, runs in groups.items()}
    joined = {label: pd.concat(tables) for label, tables in kept.items() if tables}
    for metric, (title, axis) in CURVES.items():
        series = []
        for index, (label, runs) in enumerate(groups.items()):
            look = replace(nth_look(index), size=3.5)
            if metric in joined.get(label, ()):
                series.append(over_seeds(joined[label]["step"], joined[label][metric], look, label))
            if metric == "loss" and (ends := [r.metrics["step"].max() for r in runs if _status(r) == "diverged"]):
                cross = replace(DIVERGED, colour=look.colour)
                series.append(Series(ends, [np.inf] * len(ends), cross, "" if label in joined else label))
        if not (chart := Chart(title, STEPS, axis, series)).empty or metric == "loss":
            yield chart


def _summary(groups: Mapping[str, Sequence[Run]]) -> Table:
    rows = []
    for label, runs in groups.items():
        finals = pd.DataFrame([run.metrics.iloc[-1] for run in runs if _status(run) == "finished"])
        counts = {"runs": len(runs), "diverged": sum(_status(run) == "diverged" for run in runs)}
        rows.append({"setting": label, "finished": len(finals)} | counts | finals.median().to_dict())
    columns = [Column("setting", "setting", "text"), *(Column(k, k, "count") for k in ("runs", "finished", "diverged"))]
    return Table("settings", "Each setting's last figures: medians over its finished runs.", [*columns, *FINALS], rows)


def _assumptions(groups: Mapping[str, Sequence[Run]]) -> Table:
    broken: dict[str, dict[str, None]] = {}
    for label, runs in groups.items():
        for text in (text for run in runs for text in (run.summary or {}).get("broken_assumptions", ())):
            broken.setdefault(text, {})[label] = None
    rows = [{"assumption": text, "settings": "; ".join(labels)} for text, labels in broken.items()]
    columns = [Column(key, key, "text") for key in ("assumption", "settings")]
    return Table("assumptions", "Assumptions of the paper that these runs break.", columns, rows)


def _answer(settings: Sequence[Row], runs: Sequence[Row]) -> list[str]:
    statuses = pd.Series([run["status"] for run in runs]).value_counts()
    found = [f"{counted(len(runs), 'run')}: {', '.join(f'{count} {word}' for word, count in statuses.items())}."]
    if len(ended := [row for row in settings if np.isfinite(row.get("loss", np.nan))]) > 1:
        best = min(ended, key=lambda row: row["loss"])
        found.append(
            f"The least median final loss, {number(best['loss'])}, is that of {best['setting']}. Losses compare only "
            "on the same data, and nothing here is tuned or tested on fresh seeds: bench.study does both."
        )
    return found
