"""A step of a cohort, beside stock Lightning, JAX and the arithmetic limit. On a GPU all use TF32."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from statistics import median
from typing import Literal

from bench.config.settings import Machine
from bench.engine.assembly import build_task
from bench.engine.plan import build_cohort, choose_route
from bench.probes.isolation import tensor_float
from benchmarks.arithmetic import flops_of_step, flops_per_second
from benchmarks.crowd import Crowd
from benchmarks.setting import WORKLOADS, Row, Setting
from benchmarks.stock import OPTIMIZERS, Pace, fit, setups, workload_step

LONG_RUN = 10_000  # the backend is the one that a run of so many steps would get
ROUNDS = 5  # in which the rivals and we take turns
MODELS, SMALL_MODELS, STRANGERS = ("MLP", "CNN", "GPT"), ("digits MLP", "digits CNN"), ("Lion", "NAdam")
CROWD, JAX, LIMIT = "Lightning, a process for each core", "JAX jit(scan(vmap))", "the arithmetic limit"

Timer = Callable[[], float]  # trains for a while, and gives the seconds for one step of one run
_shares: dict["Work", Timer] = {}


@dataclass(frozen=True)
class Work:
    model: str
    optimizer: str
    seeds: int
    rates: int
    compile: bool | Literal["auto"] = "auto"
    processes: bool = False  # the step sizes are divided among a process on each core, as in a study

    def __str__(self) -> str:
        members = f"{self.seeds} seed{'s' * (self.seeds > 1)} × {self.rates}"
        ways = ["compiled"] * (self.compile is True) + ["in processes"] * self.processes
        return ", ".join([self.model, self.optimizer, members, *ways])

    @property
    def headline(self) -> bool:
        """Whether JAX and the arithmetic limit are shown beside it."""
        return self.model in MODELS and self.optimizer == "AdaGrad" and self.rates >= 16


def rows(setting: Setting) -> Iterator[Row]:
    works = [work for work in _works(setting) if setting.wants(str(work))]
    with tensor_float(setting.gpu), nullcontext() if setting.gpu else Crowd(setting) as crowd:
        for _, alike in groupby(works, lambda work: (work.model, work.optimizer)):
            yield from _race(setting, list(alike), crowd)


def _works(setting: Setting) -> Iterator[Work]:
    for model in MODELS if setting.gpu else MODELS + SMALL_MODELS:
        if setting.gpu:
            cohorts = [(1, 64, True), (1, 1, True), (1, 1, False), (5, 2, False)]
        else:  # compiling takes longer than all the rest
            cohorts = [(1, 16, False), (5, 2, False), *([(1, 16, True)] if "compiled" in setting.only else [])]
        yield from (Work(model, "AdaGrad", *cohort) for cohort in cohorts)
        for name in ("AdaGrad", *STRANGERS) if model in MODELS else ():
            if name in STRANGERS:
                yield Work(model, name, 1, 64 if setting.gpu else 16)
            if not setting.gpu:
                yield Work(model, name, 1, 16, processes=True)


def _race(setting: Setting, works: Sequence[Work], crowd: Crowd | None) -> Iterator[Row]:
    """These works have one model and one optimizer."""
    model, heavy = works[0].model, not setting.gpu and works[0].model in ("CNN", "GPT")
    task = build_task(setting.settings(WORKLOADS[model]), setting.device)
    rivals, notes = _lightning(setting, works[0], crowd, 30 if heavy else 200), {}
    if headline := next((work for work in works if work.headline), None):
        if find_spec("jax") and not heavy:  # on a CPU, JAX is slower than Lightning on the other two models
            from benchmarks.jax_rival import jax_timer

            rivals[JAX], compiling = jax_timer(setting, task, model, headline.rates)
            notes[JAX] = f"JAX: {compiling:.1f} s to compile"
        flops = flops_of_step(task)
        rivals[LIMIT] = lambda: flops / flops_per_second(setting)
    steps = 8 if heavy else 64
    ours = {
        work: (partial(crowd.step, _share_step, replace(work, rates=max(1, work.rates // crowd.size)), 2 * steps), "")
        if crowd and work.processes
        else _cohort_timer(setting, work, steps)
        for work in works
    }
    timers: dict[Work | str, Timer] = {work: timer for work, (timer, _) in ours.items()} | rivals
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    seconds = {name: (min if name == LIMIT else median)(each[name] for each in rounds) for name in timers}
    if headline:
        notes[LIMIT] = f"{flops / 1e6:,.0f} MFLOP at {flops / seconds[LIMIT] / 1e9:,.0f} GFLOP/s"
    for work, (_, note) in ours.items():
        for rival in rivals:
            if work.headline or rival not in notes:
                yield Row(str(work), seconds[work], rival, seconds[rival], "µs", notes.get(rival, note))


def _lightning(setting: Setting, work: Work, crowd: Crowd | None, steps: int) -> dict[str, Timer]:
    """Each way to run stock Lightning, in the setup that a first round finds fastest for it."""
    ways: dict[str, Callable[..., float]] = (
        {CROWD: partial(crowd.step, partial(workload_step, resident=True))} if crowd else {}
    )
    if setting.gpu or work.optimizer == "AdaGrad":
        ways["Lightning, data on the device"] = partial(workload_step, setting, resident=True)
        ways["Lightning, DataLoader"] = partial(workload_step, setting, resident=False)
    timers: dict[str, Timer] = {}
    for name, way in ways.items():
        each = [partial(way, work.model, setup, steps) for setup in setups(setting, work.model, work.optimizer)]
        timers[name] = min(each, key=lambda timer: timer()) if len(each) > 1 else each[0]
    return timers


def _share_step(setting: Setting, work: Work, steps: int, ready: Callable[[], object]) -> float:
    """In one process of a crowd, which keeps its cohort from round to round."""
    if work not in _shares:
        _shares[work] = _cohort_timer(setting, work, steps)[0]
    ready()
    return _shares[work]()


def _cohort_timer(setting: Setting, work: Work, steps: int) -> tuple[Timer, str]:
    """It trains inside a Trainer, with the checks of a real run. The text says what the trial and tracing cost."""
    optimizer = OPTIMIZERS[work.optimizer]
    each = [setting.settings(f"{WORKLOADS[work.model]} {optimizer.words} seed={seed}") for seed in range(work.seeds)]
    rates = [optimizer.lr * 2 ** (-index / 8) for index in range(work.rates)]
    runs = [replace(settings, lr=lr, steps=LONG_RUN) for settings in each for lr in rates]
    began = time.perf_counter()
    chosen, route = choose_route(runs, Machine(compile=work.compile), setting.device)
    cohort = build_cohort(chosen, route, setting.device)
    cohort.advance(2)
    note, span = f"{setting.now() - began:.1f} s to prepare", min(steps, cohort.span)

    def timer() -> float:
        pace, start = Pace(setting, 0, lambda trainer: cohort.steps_done), cohort.steps_done // span * span
        fit(setting, cohort, [pace], iter(range(start + span, start + steps + 1, span)))
        return pace.step / len(chosen)

    return timer, "; ".join([note, *[f"{len(chosen)} at once"] * (len(chosen) < len(runs)), *route.why])
