"""What a study will cost, from a few timed steps of each workload. Nothing is stored."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from bench.config.settings import Machine, Probing, Settings
from bench.engine.assembly import PLAIN, build_task, choose_device
from bench.engine.cohort import Cohort
from bench.engine.plan import build_cohort, choose_route
from bench.engine.route import ShortcutError
from bench.engine.task import Task
from bench.experiment.arm_runs import families, for_comparison, for_race, for_tuning, is_tuned
from bench.experiment.arms import StudyRunner
from bench.experiment.design import Arm, LocalLauncher, Protocol
from bench.experiment.search import draws, starting_rates
from bench.experiment.tuning import GROWTH, LEADERS
from bench.launchers.local import Assignment, capacity
from bench.probes.cost import Cost
from bench.probes.fast.threads import using_threads
from bench.probes.gradient import full_gradient
from bench.probes.isolation import own_randomness, tensor_float
from bench.probes.snapshot import Snapshot

MEMBERS, STEPS, EXAMPLES = 8, 3, 256
PRODUCTS, BESIDE_BUDGET = 333, 90  # Hessian-vector products in a usual measurement, and those that no budget limits
PRODUCT_GRADIENTS = 3
NOISE_GRADIENTS = 4
LOSS_GRADIENTS = 1 / 3  # the loss alone needs no backward pass
RUN_BYTES = 20_000  # a run's small files


@dataclass(frozen=True)
class Estimate:
    """Of what is not finished yet. It assumes that each grid grows once, and that the rules disagree."""

    tuning_runs: int
    comparison_runs: int
    path_runs: int
    seconds: float
    disk_bytes: int


@dataclass(frozen=True)
class Speed:
    step: float  # seconds for one member
    example: float  # seconds for one member's gradient on one example
    examples: int
    cost: Cost
    dimension: int

    def seconds(self, settings: Settings) -> float:
        """For one run, with its probes."""
        probes = settings.probes
        gradients = (1 if probes.gradient else LOSS_GRADIENTS) + NOISE_GRADIENTS * probes.noise
        sweeps = len(probes.steps(settings.steps)) * min(self.examples, probes.examples or self.examples)
        products = min(PRODUCTS, self.cost.products(probes.budget) + BESIDE_BUDGET) * probes.curvature
        curvature = len(probes.curvature_steps(settings.steps)) * products * PRODUCT_GRADIENTS
        curvature *= min(self.examples, probes.curvature_examples or self.cost.examples)
        return settings.steps * self.step + (gradients * sweeps + curvature) * self.example


def estimate(assignments: Sequence[Assignment], runner: StudyRunner, launcher: LocalLauncher) -> Estimate:
    protocol, device = runner.protocol, choose_device(runner.machine.device)
    tuning = comparison = paths = disk = 0
    durations = []  # of the pieces that one process takes whole
    for assignment in (part for whole in assignments for part in whole.split(protocol)):
        seconds, counted = 0.0, set()
        for arm in assignment.arms:
            if (shared := frozenset(families(arm, protocol))) in counted and arm.extra:
                continue  # another dose of extra coordinates, which has nearly all of its runs in common with that one
            counted.add(shared)
            settings, tried = _first_round(arm, protocol)
            plain = replace(settings, basis=PLAIN, probes=Probing())
            speed = _speed(plain, min(tried, MEMBERS), replace(runner.machine, compile=False), device, launcher.threads)
            tuned, raced, compared = _runs(arm, protocol, tried)
            path = len(protocol.tuning_seeds) * (arm.optimizer == assignment.baseline)
            in_comparison = partial(for_comparison, test_curves=arm.test_curves)
            kinds = (tuned, for_tuning), (raced, for_race), (compared, in_comparison)
            seconds += sum(runs * speed.seconds(kind(settings, protocol)) for runs, kind in kinds)
            seconds += path * speed.seconds(settings)
            disk += (tuned + raced + compared + path) * RUN_BYTES + 4 * speed.dimension * (compared + 8 * path)
            tuning, comparison, paths = tuning + tuned + raced, comparison + compared, paths + path
        durations.append(seconds)
    lanes = torch.cuda.device_count() if device.type == "cuda" else launcher.workers or capacity(0, launcher.threads)
    return Estimate(tuning, comparison, paths, max([sum(durations) / lanes, *durations]), disk)


def _first_round(arm: Arm, protocol: Protocol) -> tuple[Settings, int]:
    """A trial that is unlikely to diverge, and how many the arm has before any is refined or confirmed."""
    if protocol.budget and is_tuned(arm):
        drawn = [draw.settings for draw in draws(arm, protocol)]
        return min(drawn, key=lambda settings: settings.lr or 0), len(drawn)
    if centres := starting_rates(arm):
        return replace(arm.settings, lr=next(iter(centres.values()))), len(centres) * (protocol.grid + GROWTH)
    rates = arm.rates or [arm.settings.lr]
    return replace(arm.settings, lr=rates[0]), len(arm.variants) * len(rates)


def _runs(arm: Arm, protocol: Protocol, tried: int) -> tuple[int, int, int]:
    """Those of the arm's tuning, of its race and of its comparison, where its first round has `tried` trials."""
    rules, seeds = len(protocol.rules), len(protocol.tuning_seeds)
    if protocol.budget:
        trials, leaders = tried, LEADERS * rules
    else:
        trials, leaders = tried + 2 * len(arm.variants) * rules * bool(starting_rates(arm)), LEADERS + rules - 1
    tuned = trials * seeds + min(trials, leaders) * len(protocol.confirming_seeds) if trials > 1 else 0
    return tuned, tried * seeds * bool(protocol.race), min(trials, rules) * len(protocol.comparison_seeds)


@cache
def _speed(settings: Settings, members: int, machine: Machine, device: torch.device, threads: int) -> Speed:
    """On the route that the planner chooses for so many step sizes of this very optimizer."""
    runs = [replace(settings, lr=settings.lr and settings.lr / 2**power) for power in range(members)]
    with using_threads(threads), tensor_float(settings.precision == "tf32"), own_randomness(device):
        chosen, route = choose_route(runs, machine, device)
        while True:
            try:
                if route.backend:
                    return _speed_of(build_cohort(chosen, route, device), device)
                return _speed_of(build_task(settings, device, route.keeps_graph), device)
            except ShortcutError as failure:
                route = route.without(failure)


def _speed_of(module: Task | Cohort, device: torch.device) -> Speed:
    state, task, subject = module.state(), module.first, module.subject()
    examples = task.batches.examples
    sample = examples.at_most(EXAMPLES if device.type == "cpu" else 16 * EXAMPLES)

    def gradients() -> object:
        if subject.together and task.objective.traits.ordinary:
            return subject.together.gradients(sample, range(subject.size))
        return [full_gradient(task.objective.on(sample)) for _ in range(subject.size)]

    try:
        example = _seconds(gradients, device) / (len(sample) * subject.size)
        step = _seconds(lambda: module.advance(module.steps_done + STEPS), device) / (STEPS * subject.size)
    finally:
        state.restore()
    return Speed(step, example, len(examples), Snapshot(task.objective).cost, task.layout.dimension)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    for _ in range(2):  # the first warms up
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
    return time.perf_counter() - began
