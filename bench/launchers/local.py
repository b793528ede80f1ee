"""Spread a study's conditions over this machine's GPUs or cores."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.queues import SimpleQueue

import torch
from scipy.cluster.hierarchy import DisjointSet

from bench import machine, progress, signals
from bench.engine.assembly import choose_device
from bench.engine.process import keep_freed_memory
from bench.errors import InputError
from bench.experiment.arm_runs import families, record_name
from bench.experiment.arms import StudyRunner
from bench.experiment.design import Arm, Design, LocalLauncher, Protocol
from bench.probes.fast.threads import using_threads

WORKERS_PER_GPU = 8  # one cohort leaves a GPU idle while its process traces, probes and writes
WORKER_BYTES = 2 * 2**30  # the least that a worker should have of the host's memory, and of a GPU's
WINDOWS_WORKERS = 61  # the most that ProcessPoolExecutor takes there

_busy = threading.Lock()  # held by a worker while it has anything to save


@dataclass(frozen=True)
class Assignment:
    """Arms that one process takes from start to end."""

    condition: str
    arms: tuple[Arm, ...]
    baseline: str

    def __str__(self) -> str:
        return f"{self.condition}: {', '.join(dict.fromkeys(arm.optimizer for arm in self.arms))}"

    def complete(self, runner: StudyRunner, threads: int) -> None:
        with using_threads(threads):  # the same everywhere, since it affects the rounding
            for arm in self.arms:
                try:
                    runner.complete(arm, path=arm.optimizer == self.baseline)
                except InputError as error:
                    raise type(error)(f"In {self.condition}: {error}") from error

    def failures(self, runner: StudyRunner) -> list[str]:
        """A sentence for each arm that has failed."""
        records = [(arm, record_name(arm, runner.protocol, arm.optimizer == self.baseline)) for arm in self.arms]
        errors = [(arm.optimizer, runner.folder.failure(record)) for arm, record in records]
        return [f"In {self.condition}, {optimizer} failed: {error}" for optimizer, error in errors if error]

    def split(self, protocol: Protocol) -> list["Assignment"]:
        groups = _sharing_runs([(arm,) for arm in self.arms], protocol)
        return [replace(self, arms=tuple(self.arms[index] for index in group)) for group in groups]


def missing(design: Design, runner: StudyRunner, overwrite: bool = False) -> list[Assignment]:
    """For each unfinished condition, its unfinished arms. With `overwrite`, every arm counts as unfinished.

    Conditions that share runs, as the doses of a constructed dial do, make one assignment.
    """

    def undone(arm: Arm) -> bool:
        return overwrite or not runner.is_done(arm, arm.optimizer == design.baseline)

    left = {c.name: arms for c in design.conditions if (arms := tuple(filter(undone, c.arms)))}
    groups = [[[*left][index] for index in group] for group in _sharing_runs([*left.values()], runner.protocol)]
    return [
        Assignment(
            names[0] + (f" and {len(names) - 1} more" if names[1:] else ""),
            tuple(arm for name in names for arm in left[name]),
            design.baseline,
        )
        for names in groups
    ]


def _sharing_runs(parts: Sequence[Sequence[Arm]], protocol: Protocol) -> list[list[int]]:
    """The parts' indices, in groups that no two processes may divide, since they would write the same run."""
    groups, owners = DisjointSet(range(len(parts))), dict[str, int]()
    for index, arms in enumerate(parts):
        for family in {family for arm in arms for family in families(arm, protocol)}:
            groups.merge(index, owners.setdefault(family, index))
    return sorted(map(sorted, groups.subsets()))


def launch(
    assignments: Sequence[Assignment], runner: StudyRunner, launcher: LocalLauncher, done: Callable[[Assignment], None]
) -> None:
    """Complete every assignment, in worker processes if there is room for several, and report each to `done`."""
    gpus = torch.cuda.device_count() if choose_device(runner.machine.device).type == "cuda" else 0
    places = _places(gpus, launcher)
    if len(places) > 1 and (not gpus or len(assignments) < len(places)):  # on a GPU, arms share a compilation
        assignments = [part for assignment in assignments for part in assignment.split(runner.protocol)]
    if len(places := places[: len(assignments)]) > 1:
        _launch_workers(assignments, runner, launcher.threads, places, done)
        return
    for assignment in assignments:
        with torch.cuda.device(-1 if places[0] is None else places[0]):  # -1 changes nothing
            assignment.complete(runner, launcher.threads)
        done(assignment)


def capacity(gpus: int, threads: int) -> int:
    """How many workers this machine takes by default."""
    return len(_places(gpus, LocalLauncher(None, threads)))


def _places(gpus: int, launcher: LocalLauncher) -> list[int | None]:
    """The GPU of each worker, or None for the CPU. By default, a GPU that others have filled gets fewer or none."""
    room = min(machine.cores() // launcher.threads, machine.free_host_memory() // WORKER_BYTES)
    workers = launcher.workers or max(1, room)
    if machine.SYSTEM == "win32":
        workers = min(workers, WINDOWS_WORKERS)
    if launcher.workers or not gpus:
        return [worker % gpus if gpus else None for worker in range(workers)]
    free = {gpu: machine.free_gpu_memory(gpu) for gpu in range(gpus)}
    turns = [gpu for turn in range(1, WORKERS_PER_GPU + 1) for gpu in free if free[gpu] >= turn * WORKER_BYTES]
    return [*turns[:workers]] or [max(free, key=free.__getitem__)]


def _launch_workers(
    assignments: Sequence[Assignment],
    runner: StudyRunner,
    threads: int,
    places: list[int | None],
    done: Callable[[Assignment], None],
) -> None:
    context = _context()
    untaken: SimpleQueue[int | None] = context.SimpleQueue()
    for place in places:
        untaken.put(place)
    lifeline, our_end = context.Pipe(duplex=False)  # closing it stops the workers, on any system and however we end
    pool = ProcessPoolExecutor(len(places), context, _start_worker, (places, untaken, lifeline))
    with lifeline, our_end, pool:
        try:
            with signals.held():  # the workers start here, and cannot answer a signal while they import torch
                futures = {pool.submit(_work, each, runner, threads): each for each in assignments}
            for future in _as_completed(set(futures)):
                future.result()
                done(futures[future])
        except BaseException as error:
            our_end.close()
            signals.check()
            if isinstance(error, BrokenProcessPool):
                raise InputError(
                    "A worker was killed, perhaps for memory. Run again, with fewer launcher.workers."
                ) from error
            raise


def _as_completed(pending: set[Future[None]]) -> Iterator[Future[None]]:
    while pending:
        finished, pending = wait(pending, timeout=0.2, return_when=FIRST_COMPLETED)
        signals.check()
        yield from finished


def _context() -> BaseContext:
    """On Linux, workers are forked from a server that has imported torch once, and has never touched CUDA.

    Windows cannot fork, and on a Mac a fork after the system's libraries have loaded may crash.
    """
    if os.name == "posix":
        from multiprocessing import resource_tracker

        with signals.held():  # a signal to the whole process group would kill it
            resource_tracker.ensure_running()
    if machine.SYSTEM != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([__name__])
    with signals.held():  # anew, since starting the tracker lets some signals in
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _start_worker(places: list[int | None], untaken: "SimpleQueue[int | None]", lifeline: Connection) -> None:
    signals.install()
    progress.silence()
    keep_freed_memory()
    if (gpu := untaken.get()) is not None:
        torch.cuda.set_device(gpu)
    machine.share(host=len(places), gpu=places.count(gpu))
    threading.Thread(target=_end_when_let_go, args=(lifeline,), daemon=True).start()


def _work(assignment: Assignment, runner: StudyRunner, threads: int) -> None:
    with _busy:
        signals.check()
        assignment.complete(runner, threads)


def _end_when_let_go(lifeline: Connection) -> None:
    """When the command closes the lifeline, make this worker save at its next step, and then end it.

    If the command was killed, the worker ends at once: it would hold its runs' locks against the next command.
    """
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.connection.wait([lifeline])
    signal.raise_signal(signal.SIGTERM)  # only from within: on Windows, one sent by another process kills at once
    if machine.SYSTEM == "win32":  # the pool ends us. If we left first, it would kill the others before they had saved
        parent.join()
    # Elsewhere, a pool that has lost a worker would wait for ever for the others to die of SIGTERM.
    while parent.is_alive() and not _busy.acquire(timeout=0.05):
        pass
    os._exit(1)
