"""The report of any folder of runs: what differs between them, how they ended, and their curves."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench import metrics
from bench.reporting.document import Captioned, Document
from bench.reporting.drawing import DIVERGED, Panels, over_seeds, plot
from bench.reporting.geometry_charts import SMALL, by_layer, fit_curves, measured, vectors_in
from bench.reporting.run_figure import with_predictors
from bench.reporting.style import nth_look, styled
from bench.reporting.table import Column, Row, Table
from bench.reporting.wording import capitalised, counted, has_geometry, number
from bench.results.run import Run

MOST_BY_LAYER = 9


@dataclass(frozen=True)
class Entry:
    """A run as the report shows it."""

    run: Run
    place: str  # its folder, within the report's
    keys: dict[str, str]  # those that tell it from the other runs
    rows: pd.DataFrame

    @property
    def status(self) -> str:
        return "suspect" if self.run.fault else self.run.summary["status"] if self.run.summary else "unfinished"

    @property
    def last(self) -> Row:
        return self.rows.iloc[-1].to_dict() if len(self.rows) else {}


Settings = Mapping[str, Sequence[Entry]]  # the runs that are seeds of each setting, by its label


def write_runs_report(folder: Path, runs: Sequence[Run], studies: Sequence[Path] = ()) -> Path:
    """`studies` lie under the folder too, and have reports of their own."""
    document = Document(folder)
    entries = [
        Entry(run, run.folder.relative_to(folder).as_posix(), keys, with_predictors(run))
        for run, keys in zip(runs, _with_code(runs, differences([run.config for run in runs])), strict=True)
    ]
    settings = _settings(entries, folder.resolve().name)
    shown = metrics.shown(["loss", *(key for entry in entries for key in measured(entry.rows))])
    figures = [Column("step", "step", "count"), *map(Column.of, shown)]
    caption = "The median over seeds, in a band from the least to the greatest. A run that diverged is a × at its end."
    with styled():
        curves, *layers = document.figures([("runs", caption, _curves(settings, shown)), *_layers(settings)])
    document.headline(curves)
    medians = _medians(settings, figures)
    tables = (medians, _each(entries, figures), _assumptions(settings), _suspect(entries))
    return document.finish(
        "runs.html.j2",
        name=folder.resolve().name,
        facts=[counted(len(runs), "run"), counted(len(settings), "setting")],
        probed=any(has_geometry(measured(entry.rows)) for entry in entries),
        answer=_answer(medians.rows, entries),
        curves=curves,
        layers=layers,
        tables={table.stem: document.table(table) for table in tables},
        studies=[str(path.relative_to(folder)) for path in studies],
    )


def differences(configs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Each config's keys that tell it from another, without those that merely follow from the choice of a group.

    A run that someone else trained always has its optimizer and step size, if it recorded them.
    """
    flat = [_flat(config) for config in configs]
    seen: dict[tuple[str, str | None], set[str | None]] = {}
    keys = list(dict.fromkeys(key for own in flat for key in own))

    def among(key: str, own: Mapping[str, str]) -> tuple[str, str | None]:
        return key, own.get(key.partition(".")[0]) if "." in key and key != "optim.lr" else None

    for own in flat:
        for key in keys:
            seen.setdefault(among(key, own), set()).add(own.get(key))
    always = [() if "choices" in config else ("optim", "optim.lr") for config in configs]
    return [
        {key: text for key, text in own.items() if key in named or len(seen[among(key, own)]) > 1}
        for own, named in zip(flat, always, strict=True)
    ]


def _flat(config: Mapping[str, Any]) -> dict[str, str]:
    flat = dict(config.get("choices", {}))
    if "choices" not in config:  # what measured such a run is no part of its training
        optim = {key: value for key, value in config.get("optim", {}).items() if value is not None}
        flat = {"optim": optim.pop("name")} if "name" in optim else {}
        config = {"optim": optim} | {key: value for key, value in config.items() if key not in ("optim", "probes")}
    for key, value in config.items():
        if key != "choices":
            flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str) for key, v in flat.items()}


def _with_code(runs: Sequence[Run], keys: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    """One more key, where runs that differ only in seed and step size were made by different code or data."""
    families = [repr({key: text for key, text in own.items() if key not in ("seed", "optim.lr")}) for own in keys]
    codes: dict[str, set[str]] = {}
    for family, run in zip(families, runs, strict=True):
        codes.setdefault(family, set()).add(run.code)
    return [
        own | ({"code": run.code} if run.is_ours and len(codes[family]) > 1 else {})
        for own, family, run in zip(keys, families, runs, strict=True)
    ]


def _settings(entries: Sequence[Entry], default: str) -> Settings:
    """Runs that differ only in their seed, without the suspect ones. Where no key tells two apart, their folders do."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.status != "suspect":
            label = " ".join(f"{key}={text}" for key, text in entry.keys.items() if key != "seed")
            groups.setdefault(label, []).append(entry)
    found = {}
    for label, members in groups.items():
        seeds = {entry.run.config.get("seed") for entry in members}  # only ours have one, so no others are pooled
        if len(seeds) == len(members) and (label or len(groups) == 1 or None not in seeds):
            found[label or default] = members
        else:
            found |= {f"{label} ({entry.place})".strip(): [entry] for entry in members}
    return found


def _curves(settings: Settings, shown: Sequence[metrics.Metric]) -> Figure:
    panels = Panels()
    kept = {label: [entry.rows for entry in own if entry.status != "diverged"] for label, own in settings.items()}
    joined = {label: pd.concat(tables) for label, tables in kept.items() if tables}
    drawn = {"loss", *(key for rows in joined.values() for key in measured(rows))}
    for metric in (metric for metric in shown if metric.key in drawn):
        axes = panels.add(capitalised(metric.label))
        for index, (label, own) in enumerate(settings.items()):
            look = nth_look(index) | SMALL
            if metric.key in joined.get(label, ()):
                over_seeds(axes, joined[label]["step"], joined[label][metric.key], look, label)
            if metric.key == "loss" and (ends := [entry.last["step"] for entry in own if entry.status == "diverged"]):
                cross = DIVERGED | {"color": look["color"]}
                plot(axes, ends, [np.inf] * len(ends), cross, "" if label in joined else label)
        fit_curves(axes, [metric])
    return panels.arranged()


def _layers(settings: Settings) -> Iterator[Captioned]:
    sound = {
        label: (entry.run.layers for entry in own if entry.status != "diverged") for label, own in settings.items()
    }
    firsts = {label: layers for label, own in sound.items() for layers in islice(filter(vectors_in, own), 1)}
    panels = Panels((4.4, 2.6))
    for label, layers in islice(firsts.items(), MOST_BY_LAYER):
        # The optimizer and its step size come first in a label, and a folder that tells two runs apart comes last.
        by_layer(panels, layers, vectors_in(layers), label if len(label) <= 48 else f"{label[:32]}…{label[-15:]}")
    if firsts:
        which = "each setting" if len(firsts) <= MOST_BY_LAYER else f"each of the first {MOST_BY_LAYER} settings"
        caption = f"Each layer's share of the gradient, noise and curvature, in one run of {which}."
        yield "layers", f"{caption} Hollow marks are from its first measurement.", panels.arranged()


def _medians(settings: Settings, figures: Sequence[Column]) -> Table:
    rows = []
    for label, own in settings.items():
        finals = pd.DataFrame([entry.last for entry in own if entry.status == "finished"])
        counts = {"runs": len(own), "finished": len(finals), "diverged": sum(e.status == "diverged" for e in own)}
        rows.append({"setting": label} | counts | finals.median().to_dict())
    columns = [Column("setting", "setting", "text"), *(Column(k, k, "count") for k in ("runs", "finished", "diverged"))]
    return Table("settings", "Each setting's last figures: medians over its finished runs.", [*columns, *figures], rows)


def _each(entries: Sequence[Entry], figures: Sequence[Column]) -> Table:
    keys = dict.fromkeys(key for entry in entries for key in entry.keys)
    columns = [*(Column(f"config/{key}", key, "text") for key in keys), Column("status", "status", "text"), *figures]
    rows = [
        {**entry.last, "status": entry.status, "folder": entry.place}
        | {f"config/{k}": v for k, v in entry.keys.items()}
        for entry in entries
    ]
    caption = "Each run: the keys that differ, and its last figures."
    if "code" in keys:
        caption += " Runs whose code or data were edited in between have different codes, and are not pooled."
    return Table("runs", caption, [*columns, Column("folder", "folder", "text")], rows)


def _assumptions(settings: Settings) -> Table:
    broken: dict[str, dict[str, None]] = {}
    for label, own in settings.items():
        for text in (text for entry in own for text in (entry.run.summary or {}).get("broken_assumptions", ())):
            broken.setdefault(text, {})[label] = None
    rows = [{"assumption": text, "settings": "; ".join(labels)} for text, labels in broken.items()]
    columns = [Column(key, key, "text") for key in ("assumption", "settings")]
    return Table("assumptions", "Assumptions of the paper that these runs break.", columns, rows)


def _suspect(entries: Sequence[Entry]) -> Table:
    rows = [{"folder": entry.place, "why": entry.run.fault} for entry in entries if entry.run.fault]
    caption = "Runs that the release which stored them may have computed wrongly. They enter no curve and no median."
    return Table("suspect", caption, [Column(key, key, "text") for key in ("folder", "why")], rows)


def _answer(settings: Sequence[Row], entries: Sequence[Entry]) -> list[str]:
    statuses = pd.Series([entry.status for entry in entries]).value_counts()
    found = [f"{counted(len(entries), 'run')}: {', '.join(f'{count} {word}' for word, count in statuses.items())}."]
    if len(ended := [row for row in settings if np.isfinite(row.get("loss", np.nan))]) > 1:
        best = min(ended, key=lambda row: row["loss"])
        found.append(
            f"The least median final loss, {number(best['loss'])}, is that of {best['setting']}. Losses compare only "
            "on the same data, and nothing here is tuned or tested on fresh seeds: bench.study does both."
        )
    return found
