"""Turn what is missing of a study into job arrays, and a report that follows them."""

import math
import os
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import TypeVar

from hydra.core.override_parser.types import Quote, QuotedString

from bench import signals
from bench.config import plugins
from bench.config.settings import Logger, Machine
from bench.experiment.arms import StudyRunner
from bench.experiment.design import Design
from bench.experiment.preparation import prepare, verify
from bench.launchers import local
from bench.launchers.local import Assignment
from bench.launchers.slurm.client import Cluster, TooManyJobs, require_slurm
from bench.launchers.slurm.script import Options, Script, SlurmLauncher, log_pattern
from bench.launchers.slurm.status import Queue
from bench.launchers.slurm.work import Work, record_of
from bench.reporting.wandb.process import require_key
from bench.reporting.wording import counted
from bench.results.files import slug
from bench.results.job_folder import Claim, JobFolder
from bench.results.study_folder import REPORT, StudyFolder

T = TypeVar("T")
USUAL_ARRAY_LIMIT = 1001
TASK_MODULE = "bench.launchers.slurm.task"
# For a job that is granted no GPU, SLURM unsets this variable. Without cgroups, it then sees those of other jobs.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class SlurmJob:
    """An array, or with no tasks the report."""

    folder: JobFolder
    script: Script
    tasks: Sequence[Work] = ()
    claims: Sequence[Claim] = ()

    def __str__(self) -> str:
        if self.tasks:
            return f"an array of {counted(len(self.tasks), 'task')}"
        return "the report, which follows every array"

    def submit(self, cluster: Cluster, after: Sequence[str]) -> str:
        """Stored first, so that even a job whose id never reached us is found in the queue."""
        signals.check()
        for index, work in enumerate(self.tasks):
            work.store(self.folder, index)
        name = str(self.script.options["job-name"])
        self.folder.write(name, cluster.name, self.script.command, self.script.text(), self.claims)
        return cluster.submit(self.script, after)


@dataclass(frozen=True)
class Submission:
    """One `bench.study launcher=slurm` command."""

    design: Design
    folder: StudyFolder
    launcher: SlurmLauncher
    machine: Machine
    logger: Logger | None
    overwrite: bool

    def print_scripts(self) -> None:
        """What `dry_run=true` shows. It needs no SLURM."""
        self.folder.require_own(self.design.name)
        verify(self.design, strict=True)
        queue = Queue.of(self.folder)
        jobs = self._jobs(queue, self._unclaimed(queue), self.launcher.per_task, USUAL_ARRAY_LIMIT)
        for job in jobs:
            print(f"# ---- {str(job).capitalize()}")
            for index, work in enumerate(job.tasks):
                print(f"# {index}: {', '.join(repr(each.condition) for each in work.assignments)}")
            print(job.script.text())
        print("# Nothing was submitted." if jobs else "# Nothing to submit: all is done, queued or running.")

    def submit(self) -> bool:
        """Submit what is neither finished nor queued. Returns whether SLURM now has any job of the study."""
        self.folder.require_own(self.design.name)
        require_slurm()
        verify(self.design)
        if self.logger:
            require_key(self.logger)
        with self.folder.locked():
            queue = Queue.of(self.folder)  # first, so that a task which ends meanwhile is seen as live or as done
            unclaimed, cluster = self._unclaimed(queue), queue.cluster or self._choose_cluster()
            limit = cluster.array_limit()
            jobs = self._jobs(queue, unclaimed, self._per_task(cluster, len(unclaimed), limit), limit)
            for job in jobs if self.overwrite else ():  # nothing is discarded for a job that will be refused
                if refusal := cluster.refusal(job.script):
                    raise refusal
            prepare(self.design, self.folder, self.overwrite)
            if live := queue.live_tasks():
                print(f"Already queued or running: {counted(len(live), 'task')}.")
            self._submit_in_order(cluster, queue, jobs)
        if queued := bool(jobs or queue.cluster):
            print(f"Add status=true to see how it goes. The report will be {self.folder.path / REPORT}")
        return queued

    def _unclaimed(self, queue: Queue) -> list[Assignment]:
        """The unfinished arms that no queued or running task has."""
        if self.overwrite:
            queue.require_idle("overwrite")
        protocol = self.design.protocol
        claimed = {record for _, claim in queue.live_tasks() for record in claim.records}
        left = [
            replace(each, arms=tuple(arm for arm in each.arms if record_of(each, arm, protocol) not in claimed))
            for each in local.missing(self.design, StudyRunner(self.folder, protocol, self.machine), self.overwrite)
        ]
        return [assignment for assignment in left if assignment.arms]

    def _choose_cluster(self) -> Cluster:
        """Of several, the first that would take a task. If none would, submitting to the first says why."""
        offered = Cluster.offered()
        return next((each for each in offered if offered[1:] and not each.refusal(self._trial(1))), offered[0])

    def _per_task(self, cluster: Cluster, conditions: int, array_limit: int) -> int:
        """launcher.per_task, or more where the user may not queue that many tasks and the report.

        Only an accounting database could tell the limit, and not every user may read it. So trial arrays find it.
        """

        def too_many(jobs: int) -> bool:
            return isinstance(cluster.refusal(self._trial(jobs)), TooManyJobs)

        wanted = min(math.ceil(conditions / self.launcher.per_task) + 1, array_limit)
        if not conditions or not too_many(wanted):
            return self.launcher.per_task
        room = bisect_left(range(1, wanted), True, key=too_many)
        if room < 2:
            raise TooManyJobs(
                f"The cluster lets you queue {counted(room, 'more job')} (MaxSubmitJobs), and a study needs two. "
                "Run the same command when some of your jobs have ended."
            )
        per_task = math.ceil(conditions / (room - 1))
        print(f"The cluster lets you queue {room} more jobs, so each task takes up to {per_task} conditions.")
        return per_task

    def _jobs(self, queue: Queue, unclaimed: Sequence[Assignment], per_task: int, array_limit: int) -> list[SlurmJob]:
        """Arrays for the unclaimed arms, and the report unless the right one is waiting."""
        numbers = count(queue.jobs[-1].number + 1 if queue.jobs else 1)
        folders = (JobFolder.numbered(self.folder, number) for number in numbers)
        tasks = [self._work(share) for share in _portions(unclaimed, per_task)]
        size = self.launcher.array_size or array_limit
        arrays = [self._array(next(folders), share) for share in _portions(tasks, size)]
        report = self._report(next(folders))
        waiting = any(job == queue.jobs[-1] and job.command == report.script.command for _, job in queue.live_reports())
        return [*arrays, report] if arrays or (queue.live_tasks() and not waiting) else []

    def _submit_in_order(self, cluster: Cluster, queue: Queue, jobs: Sequence[SlurmJob]) -> None:
        earlier = [(entry.job, claim) for entry, claim in queue.live_tasks()]
        for job in jobs:
            if job.tasks:
                # The cap is each array's own, so capped arrays take turns. So do tasks that share runs.
                families = {family for claim in job.claims for family in claim.families}
                after = [id for id, claim in earlier if self.launcher.max_running or families & set(claim.families)]
            else:
                after = [id for id, _ in earlier] + [entry.job for entry, _ in queue.live_reports()]
            id = job.submit(cluster, list(dict.fromkeys(after)))
            earlier += [(id, claim) for claim in job.claims]
            print(f"Submitted job {id}{f' to {cluster.name}' if cluster.name else ''}: {job}.")
        for entry, _ in queue.live_reports() if jobs else ():
            entry.cluster.withdraw(entry)

    @property
    def _uses_gpus(self) -> bool:
        """device=cuda alone serves a cluster that grants GPUs unasked."""
        return self.machine.device == "cuda" or (self.machine.device == "auto" and self.launcher.asks_for_gpus)

    def _work(self, assignments: Sequence[Assignment]) -> Work:
        """The device is settled here: a broken GPU must not mean a silent run on the CPU."""
        machine = replace(self.machine, device="cuda" if self._uses_gpus else "cpu")
        launcher = self.launcher
        return Work(tuple(assignments), self.design.protocol, machine, launcher.within_task, launcher.requeues)

    def _array(self, folder: JobFolder, tasks: Sequence[Work]) -> SlurmJob:
        cap = f"%{self.launcher.max_running}" if self.launcher.max_running else ""
        own = {"array": f"0-{len(tasks) - 1}{cap}", "output": log_pattern(folder.log("%a"))}
        options = self._named(self.launcher.for_tasks() | own)
        environment = _environment() | ({} if self._uses_gpus else NO_GPU)
        script = Script(options, environment, self.launcher.setup, [TASK_MODULE, str(folder.path)])
        return SlurmJob(folder, script, tasks, [work.claim() for work in tasks])

    def _trial(self, tasks: int) -> Script:
        """An array that asks for what the real ones do. It is never submitted."""
        return Script(self.launcher.for_tasks() | {"array": f"0-{tasks - 1}"}, {}, [], [TASK_MODULE])

    def _report(self, folder: JobFolder) -> SlurmJob:
        options = self._named(self.launcher.for_report() | {"output": log_pattern(folder.log(None))}, "report")
        command = ["bench.report", f"out={folder.study.path}", *_logger_keys(self.logger)]
        return SlurmJob(folder, Script(options, _environment() | NO_GPU, self.launcher.setup, command))

    def _named(self, options: Options, kind: str = "") -> Options:
        words = [slug(str(options.pop("job-name", None) or self.design.name))[:40], kind, secrets.token_hex(4)]
        return {"job-name": "-".join(filter(None, words))} | options


def _environment() -> dict[str, str]:
    """Written out, since some clusters pass no variables on. All data is in the cache by now."""
    cache = plugins.resolve("data", "bench.builtin.data.cache.cache_root")().parent.absolute()
    inherited = {name: os.environ[name] for name in ("PYTHONPATH", "HF_HOME") if name in os.environ}
    return {"BENCH_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"} | inherited


def _logger_keys(logger: Logger | None) -> list[str]:
    if not logger:
        return []
    values = {
        key: QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else value
        for key, value in asdict(logger).items()
    }
    return ["logger=wandb", *(f"logger.{key}={value}" for key, value in values.items() if value is not None)]


def _portions(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
