"""What `bench.train` prints at its end."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from bench.results.run_folder import RunFolder

LINES = {
    "loss": "training loss F",
    "test/loss": "test loss",
    "test/accuracy": "test accuracy",
    "grad/phi": "gradient density φ(∇F)",
    "noise/phi": "noise density φ(σ)",
    "curvature/phi_tilde": "curvature density φ̃(L)",
    "predict/r1": "R₁",
    "predict/r2": "R₂",
    "predict/kappa": "κ (the paper assumes ≪ 1)",
    "predict/ratio": "predicted ratio",
}
BOUNDS = (
    "The predicted ratio is a ratio of bounds, SGD's over AdaGrad's, and no measured speed-up. "
    "Above 1 it favours AdaGrad."
)


def terminal() -> Console:
    """Names and paths are the user's text: never markup, and never wrapped."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """At its full width, however narrow the terminal: a cut number is a wrong one."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def print_run(folder: RunFolder) -> None:
    summary, rows = folder.summary(), folder.rows()
    ends = [rows[0], rows[-1]][: len(rows)]
    shown = [key for key in LINES if any(key in row for row in ends)]
    headers = [f"d = {summary['d']:,}", *(f"step {row['step']:,.0f}" for row in ends)]
    print_table(headers, [[LINES[key], *(_figure(key, row) for row in ends)] for key in shown])
    for remark in [*([BOUNDS] if "predict/ratio" in shown else []), *_remarks(summary)]:
        terminal().print(remark)


def print_runs(folders: Mapping[str, RunFolder]) -> None:
    """The last figures of each run of a multirun."""
    ends = {name: folder.rows()[-1] for name, folder in folders.items()}
    keys = [
        key for key in ("loss", "test/accuracy", "grad/phi", "predict/ratio") if any(key in r for r in ends.values())
    ]
    rows = [
        [name, folders[name].summary()["status"], *(_figure(key, row) for key in keys)] for name, row in ends.items()
    ]
    print_table(["run", "status", *(LINES[key] for key in keys)], rows, text_columns=2)
    if "predict/ratio" in keys:
        terminal().print(BOUNDS)


def _remarks(summary: Mapping[str, Any]) -> list[str]:
    remarks = [*summary["notes"], *(f"{text}." for text in summary["broken_assumptions"])]
    if summary["status"] == "diverged":
        remarks.append(f"The run diverged by step {summary['metrics']['step']:,.0f}. Try a smaller optim.lr.")
    return remarks


def _figure(key: str, row: Mapping[str, float]) -> str:
    value = row.get(key, math.nan)
    return "–" if math.isnan(value) else f"{value:.1%}" if key.endswith("accuracy") else f"{value:.3g}"
