"""The one figure of a run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.reporting import geometry_charts as geometry
from bench.reporting.chart import DASHED, DIVERGED, Axis, Chart, Look, Plate, Series
from bench.reporting.scene import lay_out
from bench.reporting.sheet import sheet
from bench.reporting.style import BLUE, GREEN, VERMILION, render, styled
from bench.reporting.wording import number
from bench.results.files import write_bytes
from bench.results.run import Run, load_run
from bench.results.run_folder import FIGURE

PROFILE_POINTS = 100
TRAINING, TEST = Look(BLUE, "o", size=3), Look(VERMILION, "s", size=3)


def save_run_figure(folder: Path) -> None:
    with styled():
        write_bytes(folder / FIGURE, render(run_figure(load_run(folder)), "png"))


def run_figure(run: Run) -> Figure:
    charts = run_charts(run)
    return sheet(Plate("run", "", charts, shared=False), [lay_out(chart) for chart in charts], *_heading(run))


def run_charts(run: Run) -> list[Chart]:
    """The loss, and whatever else was measured."""
    metrics, log = run.metrics, Axis(scale="log")
    norms = {"grad/l1": ("‖∇F‖₁", geometry.GRADIENT), "noise/l1": ("‖σ‖₁", geometry.NOISE)}
    curvature = {
        "curvature/l1": ("‖L‖₁", geometry.CURVATURE),
        "curvature/linf": ("‖L‖∞", Look(geometry.CURVATURE.colour, "v", dashes=DASHED, size=3.5)),
        "curvature/lambda_max": ("λ = ‖H‖₂", Look(GREEN, "D", size=2.5)),
    }
    loss = geometry.over_time("Loss", log, metrics, {"loss": ("training, F", TRAINING), "test/loss": ("test", TEST)})
    if _diverged(run):
        loss = replace(loss, series=[*loss.series, Series([metrics["step"].max()], [np.inf], DIVERGED, "diverged")])
    others = [
        geometry.over_time("Accuracy", Axis(scale="percent"), metrics, {"test/accuracy": ("test", TEST)}),
        geometry.over_time("Gradient and noise", log, metrics, norms),
        geometry.over_time("Curvature", log, metrics, curvature),
        geometry.densities(metrics),
        geometry.predictors(metrics),
        geometry.sorted_sizes(_profiles(run)),
        geometry.by_layer(run.layers),
    ]
    return [loss, *(chart for chart in others if not chart.empty)]


def _diverged(run: Run) -> bool:
    return run.summary is not None and run.summary["status"] == "diverged"


def _profiles(run: Run) -> geometry.Profiles:
    steps = run.vector_steps
    return {
        (name, step): profile
        for step in {*steps[:1], *steps[-1:]}
        for name, profile in run.vectors(step).profiles(PROFILE_POINTS).items()
    }


def _heading(run: Run) -> tuple[str, str]:
    config, last, summary = run.config, run.metrics.iloc[-1], run.summary or {}
    title = "{model} on {data}, {optim}".format(**config["choices"])
    if _diverged(run):
        title += f": diverged by step {last['step']:,.0f}"
    facts = [f"d = {summary['d']:,}"] if summary else []
    facts += [f"step size {lr:g}"] if (lr := config["optim"]["lr"]) else []
    facts += [f"batch {config['batch_size']:,}", f"{config['choices']['basis']} basis", f"seed {config['seed']}"]
    facts += [f"last loss {number(last['loss'])}"] if np.isfinite(last["loss"]) else []
    return title, " · ".join(facts)
