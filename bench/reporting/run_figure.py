"""The one figure of a run."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.results import load_run
from bench.results.files import replacing
from bench.results.run_folder import FIGURE


def save_run_figure(folder: Path) -> None:
    figure = Figure()
    load_run(folder).metrics.plot(x="step", y="loss", ax=figure.subplots())
    with replacing(folder / FIGURE) as file:
        figure.savefig(file, format="png")
