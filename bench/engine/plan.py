"""Which runs train together, and by which route. Recorded before step 0 and reused on resume."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch

from bench.config.identity import identity, provenance, settings_key
from bench.config.settings import Machine, Settings, digest
from bench.engine.assembly import build_task, workload_of
from bench.engine.cohort import Cohort
from bench.engine.elementwise import may_be_flat
from bench.engine.optimizers import rule_of
from bench.engine.recipe import Recipe, differing_keys, with_keys
from bench.engine.route import NEEDS_GRAPH, Backend, Route, ShortcutError
from bench.engine.task import Task
from bench.engine.tracing import Programs
from bench.engine.trial import Habits, habits_of, needs_graph
from bench.errors import FolderError
from bench.machine import memory_budget
from bench.probes.fast.matrices import prefers_onednn
from bench.probes.isolation import own_randomness, tensor_float
from bench.probes.traits import workspace
from bench.results.files import relative
from bench.results.run_folder import RunFolder

MOST_MEMBERS = 128
LARGE_BYTES = 2**24  # of weights, which each member of a cohort holds and saves for itself
TRIAL_STEPS = 2
FLAT_MEMBERS = 3  # with fewer, a flat vector saves less time than its witness takes
CPU_VMAP_BYTES = 2**20  # of one member's tensors: beyond it, a CPU's time goes to arithmetic and not to dispatch
COMPILE_SECONDS = 30.0  # on a GPU, compiling takes about 15 s and halves a step; on a CPU it may as well slow it
BYTES_PER_SECOND = 1.5e11  # of activations on a GPU, uncompiled: a rough guide to the time of a step
LEAST_STEP_SECONDS = 3e-4
TRACE_STEPS = 200  # tracing costs about as much as it saves in so many steps


@dataclass(frozen=True)
class Job:
    """A run, and where its results go."""

    settings: Settings
    folder: RunFolder
    keep_weights: bool = True


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]  # they differ only in their seeds and in the numbers of their recipes
    route: Route
    device: str
    threads: int
    key: str  # names this group of runs, and stays if their route changes

    def record(self, job: Job) -> dict[str, Any]:
        """What goes into one member's plan.json. Each member is its folder, its seed, its step size and, if there are
        any, the other keys in which it differs from this one."""
        members = [
            [relative(other.folder.path, job.folder.path), other.settings.seed, other.settings.lr]
            + ([keys] if (keys := differing_keys(job.settings, other.settings)) else [])
            for other in self.jobs
        ]
        about = provenance(job.settings) | {"settings": settings_key(job.settings), "cohort": self.key}
        return about | self.route.record() | {"device": self.device, "threads": self.threads, "members": members}


def recorded_plan(job: Job, device: torch.device) -> Plan | None:
    if not (record := job.folder.plan()):
        return None
    if record["device"] != device.type:
        raise FolderError(
            f"{job.folder.path} was begun with device={record['device']}. Use that, or restart with overwrite=true."
        )
    jobs = [
        replace(
            job,
            settings=replace(with_keys(job.settings, dict(*keys)), seed=seed, lr=lr),
            folder=RunFolder((job.folder.path / path).resolve()),
        )
        for path, seed, lr, *keys in record["members"]
    ]
    return Plan(tuple(jobs), Route.recorded(record), device.type, record["threads"], record["cohort"])


def new_plan(jobs: Sequence[Job], machine: Machine, device: torch.device) -> Plan:
    """For the first job, and as many of the others as can train with it."""
    runs, route = choose_route([job.settings for job in jobs], machine, device)
    chosen, threads = tuple(job for job in jobs if job.settings in runs), torch.get_num_threads()
    members = [identity(job.settings) for job in chosen]
    key = digest([members, route.backend and asdict(route.backend), device.type, threads])
    return Plan(chosen, route, device.type, threads, key)


def choose_route(runs: Sequence[Settings], machine: Machine, device: torch.device) -> tuple[Sequence[Settings], Route]:
    """Which of these runs train with the first, and the fastest route that matches plain PyTorch on them.

    This is the one place that decides what a cohort can do. It goes by trial, whoever wrote the model and optimizer.
    """
    first = runs[0]
    with own_randomness(device), tensor_float(first.precision == "tf32"):
        task = build_task(first, device)
        if not rule_of(first.optim) and needs_graph(task):
            return runs[:MOST_MEMBERS], Route(keeps_graph=True, why=(NEEDS_GRAPH,))
        if sum(p.nbytes for p in task.frozen.values()) > LARGE_BYTES:
            return runs[:MOST_MEMBERS], Route(why=("a cohort would hold a copy of the frozen weights for each run",))
        if first.pretrained and device.type == "cpu" and task.point().nbytes > LARGE_BYTES:
            return runs[:MOST_MEMBERS], Route(why=("on a CPU, a cohort of so large a model saves no time",))
        try:
            habits = _known(first, device).habits(task)
        except ShortcutError as failure:
            return runs[:MOST_MEMBERS], Route().without(failure)
        one_seed = [run for run in runs if run.seed == first.seed]
        # Members share their random draws and their data, which a user's Problem may make anew for each seed.
        apart = habits.random or (first.problem and not first.trusted)
        for group in [one_seed] if apart or one_seed == list(runs) else [runs, one_seed]:
            cohorts = -(-len(group) // _most_members(task, device))
            group = group[: -(-len(group) // cohorts)]  # cohorts of equal size
            backend = _fastest_backend(task, habits, len(group), machine)
            flat = len(group) >= FLAT_MEMBERS and not rule_of(first.optim) and may_be_flat(task, habits.unused)
            route = _after_trial(group, Route(backend, stacked=backend.vectorised, flat=flat), device)
            if route.backend:  # otherwise the model may keep a part of its random start outside its tensors
                break
    return group, route


def build_cohort(runs: Sequence[Settings], route: Route, device: torch.device, on_trial: bool = False) -> Cohort:
    tasks = {seed: build_task(replace(runs[0], seed=seed), device) for seed in dict.fromkeys(run.seed for run in runs)}
    known = _known(runs[0], device)
    members = [(tasks[run.seed], Recipe.of(run)) for run in runs]
    return Cohort(members, route, known.programs, known.habits(tasks[runs[0].seed]), on_trial)


def _after_trial(runs: Sequence[Settings], route: Route, device: torch.device) -> Route:
    """On fresh builds: a member against plain PyTorch, a few steps, and then one member of each seed."""
    while route.backend:
        try:
            cohort = build_cohort(runs, route, device, on_trial=True)
            state = cohort.state()
            try:
                cohort.verify([0])
                cohort.advance(TRIAL_STEPS)
                cohort.verify([cohort.tasks.index(task) for task in dict.fromkeys(cohort.tasks)])
                cohort.update.judged()
            finally:
                state.restore()  # an optimizer may count in a global
            break
        except ShortcutError as failure:
            route = route.without(failure)
    return route


def _most_members(task: Task, device: torch.device) -> int:
    """How many members fit in a cohort, leaving room for other processes on the device."""
    room = min(8 * workspace(device) if device.type == "cuda" else 2**30, memory_budget(device) // 2)
    need = 48 * task.layout.dimension + 2 * sum(tensor.nbytes for tensor in task.constants().values())
    return max(1, min(MOST_MEMBERS, room // (need + 3 * task.step_bytes * _vmap_pays(task))))


def _fastest_backend(task: Task, habits: Habits, members: int, machine: Machine) -> Backend:
    gpu, steps, vectorised = task.batches.device.type == "cuda", task.total_steps, members > 1 and _vmap_pays(task)
    regular = task.batches.in_memory  # otherwise its batches may differ in shape
    seconds = steps * max(members * task.step_bytes / BYTES_PER_SECOND, LEAST_STEP_SECONDS)
    pays = gpu and seconds > COMPILE_SECONDS and find_spec("triton") is not None
    compiled = regular and (pays if machine.compile == "auto" else machine.compile)
    traced = regular and (compiled or gpu or steps * (1 if vectorised else members) >= TRACE_STEPS)
    # A compiler draws other random numbers, and another layout puts them in other places.
    compiled = compiled and not (task.objective.traits.coupled or habits.random)
    channels_last = traced and not (gpu or vectorised or habits.random)
    rewritten = not (gpu or compiled) and (traced or not _vmap_pays(task))  # untraced, only a large model gains
    return Backend(vectorised, traced, compiled, channels_last, rewritten, onednn=rewritten and prefers_onednn())


def _vmap_pays(task: Task) -> bool:
    return task.batches.device.type == "cuda" or task.step_bytes + 4 * task.layout.dimension <= CPU_VMAP_BYTES


class _Known:
    """What has been learnt of one workload, and of a stranger's under one seed. It serves every basis and optimizer."""

    def __init__(self) -> None:
        self.programs = Programs()
        self._habits: Habits | None = None

    def habits(self, task: Task) -> Habits:
        self._habits = self._habits or habits_of(task)
        return self._habits


def _known(settings: Settings, device: torch.device) -> _Known:
    if settings.trusted:
        settings = replace(settings, seed=0, steps=0)
    return _known_by_key(workload_of(settings)[1], settings.seed, device)


@lru_cache(maxsize=4)
def _known_by_key(workload: str, seed: int, device: torch.device) -> _Known:
    return _Known()
