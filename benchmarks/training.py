"""A step of a cohort, beside stock Lightning and JAX. All run AdaGrad, with TF32 on a GPU."""

from collections.abc import Iterator
from importlib.util import find_spec
from statistics import median

from bench.engine import acceleration
from bench.engine.assembly import build_task
from bench.engine.cohort import Cohort
from bench.engine.optimizers import rule_of
from bench.probes.isolation import tensor_float
from benchmarks.setting import WORKLOADS, Row, Setting
from benchmarks.stock import Pace, fit, stock_step

LONG_RUN = 10_000  # the backend is the one that a run of so many steps would get


def rows(setting: Setting) -> Iterator[Row]:
    names = ("MLP", "CNN", "GPT") if setting.gpu else ("MLP", "CNN", "GPT", "digits MLP", "digits CNN")
    with tensor_float(setting.gpu):
        for name in names:
            yield from _workload(setting, name)


def _workload(setting: Setting, name: str) -> Iterator[Row]:
    heavy = not setting.gpu and name in ("CNN", "GPT")
    settings, steps = setting.settings(WORKLOADS[name]), 30 if heavy else 200
    stock = {
        rival: median(stock_step(setting, build_task(settings, setting.device), steps, resident) for _ in range(3))
        for rival, resident in (("Lightning, DataLoader", False), ("Lightning, data on the device", True))
    }
    shapes = (
        [(1, 64, True), (1, 1, True), (1, 1, False), (5, 2, False)] if setting.gpu else [(1, 16, False), (5, 2, False)]
    )
    for seeds, rates, compiled in shapes:
        ours, preparation = _cohort_step(setting, name, seeds, rates, compiled, 8 if heavy else 256)
        work = f"{name}, {seeds} seed{'s' * (seeds > 1)} × {rates}{', compiled' * compiled}"
        for rival, theirs in stock.items():
            yield Row(work, ours, rival, theirs, "µs", f"{preparation:.1f} s to prepare")
        if rates == 64 and find_spec("jax"):
            from benchmarks.jax_rival import jax_step

            theirs, compiling = jax_step(setting, build_task(settings, setting.device), name, rates)
            yield Row(work, ours, "JAX jit(scan(vmap))", theirs, "µs", f"JAX: {compiling:.1f} s to compile")


def _cohort_step(
    setting: Setting, name: str, seeds: int, rates: int, compiled: bool, steps: int
) -> tuple[float, float]:
    """Seconds for each step of each run, inside a Trainer, and seconds spent on tracing and compiling."""
    each = [setting.settings(f"{WORKLOADS[name]} seed={seed}") for seed in range(seeds)]
    tasks, rule = [build_task(settings, setting.device) for settings in each], rule_of(each[0].optim)
    assert rule
    members = [(task, 0.01 * 2 ** (-index / 8)) for task in tasks for index in range(rates)]
    cohort = Cohort(
        members, rule, acceleration.choose(tasks[0].shape, len(members), LONG_RUN, setting.device, compiled)
    )
    pace = Pace(setting, 1, lambda trainer: cohort.steps_done)
    span = min(steps, cohort.span)
    fit(setting, cohort, [pace], iter([2, *range(2 + span, 3 + steps, span)]))
    return pace.step / len(members), pace.preparation
