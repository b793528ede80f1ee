"""Charts of what the probes measured along a run. A run's figure and a study's report share them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from bench.reporting.chart import DASHED, Axis, Chart, Look, Series, nth_look, over_seeds
from bench.reporting.style import BLACK, GREEN, MUTED, ORANGE, PURPLE
from bench.results.run import Profile

STEPS = Axis("step", "count")
GRADIENT, NOISE, CURVATURE = Look(BLACK, "o", size=3), Look(ORANGE, "s", size=3), Look(PURPLE, "^", size=3.5)
VECTORS = {"smoothness": ("L", CURVATURE), "sigma": ("σ", NOISE), "grad": ("∇F", GRADIENT)}
FLOOR = 0.01  # of the mean: a vector's tail falls without limit, and would flatten the rest
MOST_LAYERS = 12

Profiles = Mapping[tuple[str, int], Profile]  # by vector and step


def over_time(title: str, axis: Axis, metrics: pd.DataFrame, lines: Mapping[str, tuple[str, Look]]) -> Chart:
    """`lines` gives each column's label and look. `metrics` may hold several seeds."""
    steps = metrics["step"]
    series = [over_seeds(steps, metrics[key], look, label) for key, (label, look) in lines.items() if key in metrics]
    return Chart(title, STEPS, axis, series)


def densities(metrics: pd.DataFrame) -> Chart:
    lines = {"grad/phi": ("φ(∇F)", GRADIENT), "noise/phi": ("φ(σ)", NOISE), "curvature/phi_tilde": ("φ̃(L)", CURVATURE)}
    return over_time("Densities", Axis("1/d is a spike, 1 is flat", "log", reference=1), metrics, lines)


def predictors(metrics: pd.DataFrame) -> Chart:
    lines = {
        "predict/ratio": ("predicted ratio", replace(GRADIENT, width=2.2, size=4)),
        "predict/r1": ("R₁", CURVATURE),
        "predict/r2": ("R₂", NOISE),
        "predict/kappa": ("κ", replace(nth_look(3), colour=GREEN, dashes=DASHED, width=1.2, size=2.5)),
    }
    return over_time("Predictors", Axis("above 1 favours AdaGrad", "log", reference=1), metrics, lines)


def sorted_sizes(profiles: Profiles) -> Chart:
    series, steps = [], sorted({step for _, step in profiles})
    for vector, (label, look) in VECTORS.items():
        for step in reversed(own := [step for step in steps if (vector, step) in profiles]):
            ranks, sizes, shares = profiles[vector, step]
            sizes = sizes / (sizes[0] / shares[0] / ranks[-1])  # over their mean
            line = Look(look.colour) if step == steps[-1] else Look(look.colour, width=1.1, dashes=DASHED)
            series.append(Series(ranks[sizes >= FLOOR], sizes[sizes >= FLOOR], line, label if step == own[-1] else ""))
    series += [Series([], [], Look(width=1.1, dashes=DASHED), f"step {step:,}") for step in steps[:-1]]
    return Chart("Where L and σ sit: sorted", Axis("coordinate's rank", "log"), Axis("size ÷ mean", "log", 1), series)


def by_layer(layers: pd.DataFrame) -> Chart:
    """Each layer's share of a vector's sum, at the first and last steps that measured it, beside its share of d."""
    title, axis = "Where L and σ sit: by layer", Axis("share of the sum", "percent", reference=0)
    vectors = [vector for vector in ("smoothness", "sigma") if vector in layers and layers[vector].notna().any()]
    if not vectors:
        return Chart(title, axis, Axis(), [])
    parameters = list(dict.fromkeys(layers["parameter"]))
    rows, names = pd.factorize(np.array(_layer_names(parameters), object))
    row_of, steps = layers["parameter"].map(dict(zip(parameters, rows, strict=True))).to_numpy(), layers["step"]

    def shares(column: str, step: int) -> np.ndarray:
        now = steps.to_numpy() == step
        sums = np.bincount(row_of[now], layers[column].to_numpy(float)[now], len(names))
        return sums / sums.sum() if 0 < sums.sum() < np.inf else sums * np.nan

    ends = {vector: steps[layers[vector].notna()].agg(["max", "min"]).unique() for vector in vectors}
    places, series, last = np.arange(len(names)), [], max(own[0] for own in ends.values())
    for vector, offset in zip(vectors, (-0.12, 0.12), strict=False):
        label, line = VECTORS[vector]
        for step in ends[vector]:
            look = replace(line, width=0, size=5.5, hollow=bool(step < last))
            series.append(Series(shares(vector, step), places + offset, look, label if step == ends[vector][0] else ""))
    hollow = sorted({step for own in ends.values() for step in own} - {last})
    series.append(Series(shares("size", steps.min()), places, Look(MUTED, "|", 0, size=11), "coordinates"))
    series += [Series([], [], Look(MUTED, "o", 0, hollow=True), f"step {step:,}") for step in hollow]
    return Chart(title, axis, Axis(names=list(names)), series)


def _layer_names(parameters: list[str]) -> list[str]:
    """A row for each parameter if they fit, else for each of the deepest modules that do, else for runs of them."""
    parts = [name.split(".") for name in parameters]
    for depth in range(max(map(len, parts)), 0, -1):
        names = [".".join(part[:depth]) for part in parts]
        if len(set(names)) <= MOST_LAYERS:
            break
        finer = names
    if len(set(names)) == len(parameters) <= MOST_LAYERS or 3 <= len(set(names)) <= MOST_LAYERS:
        return names
    modules = list(dict.fromkeys(finer))
    runs = np.array_split(np.array(modules, object), MOST_LAYERS)
    merged = {name: run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs for name in run}
    return [merged[name] for name in finer]
