"""Runs on W&B, through its own client. Only the follower's process imports this."""

import io
import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import wandb
from matplotlib.figure import Figure
from PIL import Image

from bench.config.settings import Logger, digest
from bench.reporting.style import render, styled
from bench.reporting.wandb.contents import RunView
from bench.reporting.wandb.privacy import PRIVATE_SETTINGS
from bench.results.files import slug
from bench.results.uploads import Destination

REFUSALS = (b"filestream: fatal error", b"failed to upload", b"CreateRunFiles returned error")
REOPENING_PAUSES = (0, 0.5, 2)  # seconds for a server to store a summary
NO_KEY = "logger=wandb found no API key. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."


class Client:
    """Several threads may use it, each for another run."""

    def __init__(self, logger: Logger, scratch: Path) -> None:
        """Checks the key and the project's name, with no network."""
        own: dict[str, Any] = {"project": logger.project, "root_dir": str(scratch), "silent": True, "symlink": False}
        own["init_timeout"] = logger.timeout / 2  # so that W&B names its cause before the command gives up
        own["x_file_stream_transmit_interval"] = 5  # rows have already waited for a save
        own |= {"entity": logger.entity} if logger.entity else {}
        self.settings = wandb.setup(wandb.Settings(**PRIVATE_SETTINGS, **own)).settings
        self.project, self.disabled = logger.project, self.settings.mode == "disabled"
        self.offline = self.settings.mode in ("offline", "dryrun", "disabled")
        if not self.offline and not wandb.login(prompt=False, verify=False):
            raise ValueError(NO_KEY)
        self.open_runs: dict[str, wandb.Run] = {}  # by id, as are the next three
        self.next_step: dict[str, int] = {}
        self.completed: dict[str, RunView] = {}
        self.written: dict[str, Path] = {}  # the temporary folders of offline runs

    @cached_property
    def destination(self) -> Destination:
        if self.offline:
            return Destination(None, self.settings.entity or None, self.project)
        api = wandb.Api()  # it checks the key, even where the entity is known
        if not (entity := self.settings.entity or api.default_entity):
            raise ValueError("Your account has no default entity: set logger.entity.")
        return Destination(self.settings.base_url, entity, self.project)

    def extend(self, view: RunView) -> str:
        """Open the run if need be, and add the rows that it lacks. Returns its address."""
        key = view.receipt.id
        run = self.open_runs.get(key) or self._open(view)
        for step, row, histograms in view.history(self.next_step[key]):
            logged: dict[str, Any] = {name: value for name, value in row.items() if not math.isnan(value)}
            logged |= {name: wandb.Histogram(np_histogram=bins) for name, bins in histograms.items()}  # type: ignore[arg-type]
            run.log(logged, step=step, commit=True)
            self.next_step[key] = step + 1
        return "" if self.offline else run.url or ""

    def complete(self, view: RunView) -> None:
        """Send the rest of a finished run, and note that in its receipt."""
        destination = self.destination
        view.receipt.save()
        address = self.extend(view)
        run = self.open_runs.pop(view.receipt.id)
        if view.figures:
            run.log({name: _image(draw) for name, draw in view.figures.items()})
        run.summary.update(view.summary | {name: _table(frame, name, run) for name, frame in view.tables.items()})
        if view.run:
            run.summary["step"] = self.next_step[view.receipt.id] - 1  # `_open` may have removed it
        folder = Path(run.settings.sync_dir)
        self._finish(run, 0)
        if self.offline:
            self.written[view.receipt.id] = folder
        else:
            view.receipt.note_online(destination, view.version, address)
        self.completed[view.receipt.id] = view

    def abandon(self, key: str) -> None:
        """An interrupted run shows as failed until it resumes."""
        self.open_runs.pop(key).finish(exit_code=1)

    def store_offline_runs(self, root: Path) -> None:
        """Their files are whole only once W&B's service has ended, so nothing can be sent after this."""
        if self.written:
            wandb.teardown()
        for key, folder in self.written.items():
            view = self.completed[key]
            view.receipt.note_offline(self.destination, view.version, folder, root)

    def _open(self, view: RunView) -> wandb.Run:
        """Online, the server's rows say how far it got. Offline, a run is always written from its first row.

        W&B's client resumes after the summary's step, even where the rows have not come as far, and silently drops
        any row before it. So a resumed run first has the step removed from its summary, and is then opened again.
        """
        run, pauses = self._start(view), iter(REOPENING_PAUSES)
        while run.resumed and (steps := {"step", "_step"} & set(run.summary.keys())):
            for name in steps:
                del run.summary[name]
            self._finish(run, 1)
            if (pause := next(pauses, None)) is None:
                raise ConnectionError("the server does not say where a run stopped")
            time.sleep(pause)
            run = self._start(view)
        self.open_runs[view.receipt.id], self.next_step[view.receipt.id] = run, run.step
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    def _start(self, view: RunView) -> wandb.Run:
        return wandb.init(
            id=view.receipt.id,
            name=view.name,
            group=view.group[:128],
            job_type=view.job_type[:64],
            config=view.config,
            reinit="create_new",
            resume=None if self.offline else "allow",
        )

    def _finish(self, run: wandb.Run, exit_code: int) -> None:
        """If the server refuses something, finish() returns as usual, and only the client's log tells."""
        log = Path(run.settings.log_internal)
        run.finish(exit_code=exit_code)
        if not self.offline and any(sign in log.read_bytes() for sign in REFUSALS):
            raise ConnectionError("the server refused part of a run")


@styled()
def _image(draw: Callable[[], Figure]) -> wandb.Image:
    return wandb.Image(Image.open(io.BytesIO(render(draw(), "png"))))


def _table(frame: pd.DataFrame, name: str, run: wandb.Run) -> wandb.Table:
    """As a file of the run. Otherwise it becomes an artifact, whose offline record is a path on this machine."""
    wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS = max(wandb.Table.MAX_ARTIFACT_ROWS, len(frame))
    rows: list[Any] = [[_cell(cell) for cell in row] for row in frame.to_dict("split")["data"]]
    table = wandb.Table(columns=list(frame.columns), data=rows, allow_mixed_types=True)
    table.bind_to_run(run, f"{slug(name)}-{digest(name)[:4]}", "summary")  # this names a file
    return table


def _cell(value: Any) -> Any:
    """JSON has no infinity, and a defeat must not look like a gap."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
