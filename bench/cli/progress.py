"""A progress bar for runs."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bench.callbacks.recorder import Reading
from bench.engine.plan import Job
from bench.engine.training import Observer


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, TextColumn("{task.fields[note]}", markup=False), console=Console(stderr=True))


class StepBar(Observer):
    """One line for each cohort."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def started(self, jobs: Sequence[Job], step: int) -> None:
        settings, self.alone = jobs[0].settings, len(jobs) == 1
        label = f"{settings.model.name} on {settings.data.name}, {settings.optim.name}"
        label += ("" if self.alone else f", {len(jobs)} runs") + (f", resumed at {step}" if step else "")
        self.line = self.progress.add_task(label, total=settings.steps, completed=step, note="")

    def advanced(self, step: int) -> None:
        self.progress.update(self.line, completed=step)

    def measured(self, job: Job, reading: Reading) -> None:
        if self.alone:
            self.progress.update(self.line, note=f"loss {reading.row['loss']:.4g}")
