"""Where each condition of a study stands, from its folder and the queue. It loads no model and no data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from bench.errors import InputError
from bench.experiment.design import Design
from bench.launchers.slurm.client import Cluster, Entry
from bench.reporting.terminal import print_table
from bench.results.job_folder import Claim, JobFolder
from bench.results.study_folder import REPORT, StudyFolder

State = Literal["done", "running", "pending", "failed", "missing"]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True)
class Standing:
    state: State
    entry: Entry | None = None  # None once SLURM has forgotten the task
    log: Path | None = None


@dataclass(frozen=True)
class Queue:
    """A study's jobs, and what SLURM says of them."""

    jobs: Sequence[JobFolder]
    entries: Mapping[tuple[str, int | None], Entry]  # by the job's name and the task's index

    @classmethod
    def of(cls, folder: StudyFolder) -> "Queue":
        jobs = JobFolder.all(folder)
        names: dict[Cluster, list[str]] = {}
        for job in jobs:
            names.setdefault(Cluster.offered()[0] if job.cluster is None else Cluster(job.cluster), []).append(job.name)
        entries = [entry for cluster in names for entry in cluster.queue(names[cluster])]
        return cls(jobs, {(entry.name, entry.task): entry for entry in entries})

    @property
    def cluster(self) -> Cluster | None:
        """Where the study's live jobs are, if it has any."""
        return next((entry.cluster for entry in self.entries.values() if entry.live), None)

    def tasks(self) -> Iterator[tuple[JobFolder, int, Claim]]:
        return ((job, task, claim) for job in self.jobs for task, claim in enumerate(job.claims))

    def live_tasks(self) -> list[tuple[Entry, Claim]]:
        found = ((self.entries.get((job.name, task)), claim) for job, task, claim in self.tasks())
        return [(entry, claim) for entry, claim in found if entry and entry.live]

    def live_reports(self) -> list[tuple[Entry, JobFolder]]:
        found = ((self.entries.get((job.name, None)), job) for job in self.jobs if not job.claims)
        return [(entry, job) for entry, job in found if entry and entry.live]

    def require_idle(self, purpose: str) -> None:
        if self.live_tasks():
            ids = dict.fromkeys(entry.job for entry in self.entries.values() if entry.live)
            where = f"--clusters={self.cluster.name} " if self.cluster and self.cluster.name else ""
            raise InputError(
                f"Cannot {purpose} while SLURM tasks of this study are queued or running. "
                f"Wait for them, or stop them with: scancel {where}{' '.join(ids)}"
            )

    def standing(self, job: JobFolder, task: int | None) -> Standing:
        """Of a task, or a report's job, whose results are not there."""
        entry, log = self.entries.get((job.name, task)), job.log(task)
        if entry and entry.live:
            return Standing("pending", entry) if entry.waiting else Standing("running", entry, log)
        if task is not None and job.finished(task):  # its results were discarded since
            return Standing("missing")
        if log.exists():
            return Standing("failed", entry, log)
        return Standing("failed", entry) if entry and entry.state != "CANCELLED" else Standing("missing")


def require_no_tasks(folder: StudyFolder) -> None:
    """Before a study runs on this machine. Only an unfinished task makes it worth asking SLURM."""
    if not all(job.finished(task) for job in JobFolder.all(folder) for task in range(len(job.claims))):
        Queue.of(folder).require_idle("run it here")


def standings(folder: StudyFolder, queue: Queue) -> dict[str, Standing]:
    """By condition, for the study as it was last started. Ask for the queue first: a task may end meanwhile."""
    owners: dict[str, list[tuple[JobFolder, int]]] = {}
    for job, task, claim in queue.tasks():
        for record in claim.records:
            owners.setdefault(record, []).insert(0, (job, task))
    here = not queue.live_tasks() and not queue.live_reports() and _is_locked(folder)
    found = {}
    for condition in folder.manifest()["conditions"]:
        records = [arm["record"] for arm in condition["arms"].values()]
        if not (absent := [record for record in records if not folder.has_record(record)]):
            found[condition["name"]] = Standing("done")
        elif not queue.jobs and all(map(folder.failure, absent)):
            found[condition["name"]] = Standing("failed")
        elif here:  # a record's name is its family's with a suffix
            begun = any(folder.has_runs(record.rpartition("-")[0]) for record in absent)
            found[condition["name"]] = Standing("running" if begun else "pending")
        else:
            attempts = [queue.standing(*owner) for record in absent for owner in owners.get(record, [])]
            found[condition["name"]] = min(attempts, key=lambda s: STATES.index(s.state), default=Standing("missing"))
    return found


def _is_locked(folder: StudyFolder) -> bool:
    try:
        with folder.locked():
            return False
    except InputError:
        return True


def print_status(design: Design, folder: StudyFolder) -> None:
    """What `bench.study status=true` shows."""
    queue = Queue.of(folder)
    name = folder.manifest()["name"] if folder.exists else design.name
    found = standings(folder, queue) if folder.exists else {}
    if name == design.name:  # out alone may name the folder of any study
        found |= {each.name: Standing("missing") for each in design.conditions if each.name not in found}
    print_table(["condition", "state", "job", "log"], [[name, *_cells(s)] for name, s in found.items()], text_columns=4)
    for condition, standing in found.items():
        if standing.state == "failed" and standing.log:
            print(f"The log of {condition} ends: {_last_line(standing.log)}")
    counts = Counter(standing.state for standing in found.values())
    print(f"\n{name}, in {folder.path}: " + ", ".join(f"{counts[s]} {s}" for s in STATES if counts[s]) + ".")
    if report := _report(folder, queue):
        print(f"Report: {report}")
    if counts["failed"] or counts["missing"]:
        # The status needs no launcher, and without one the rest would train on the login node.
        command = "The command that submitted it" if queue.jobs else "The same command without status=true"
        print(f"{command} runs what is failed or missing.")


def _cells(standing: Standing) -> list[str]:
    entry, job = standing.entry, ""
    if entry:
        detail = entry.reason if entry.waiting else entry.state
        job = entry.id if detail in ("None", "RUNNING") else f"{entry.id} ({detail})"
    return [standing.state, job, str(standing.log or "")]


def _report(folder: StudyFolder, queue: Queue) -> str:
    """The page, unless the last report's job has yet to write it, or has failed since it was written."""
    page = folder.path / REPORT
    if last := next((job for job in reversed(queue.jobs) if not job.claims), None):
        standing, written = queue.standing(last, None), page.stat().st_mtime if page.exists() else 0
        log = last.log(None)
        refused = log.exists() and log.stat().st_mtime >= written and _last_line(log).startswith("Error:")  # an upload
        if standing.state in ("running", "pending") or written < last.script.stat().st_mtime or refused:
            return "  ".join(filter(None, _cells(standing)))
    return str(page) if page.exists() else ""


def _last_line(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2] or "(it is empty)"
