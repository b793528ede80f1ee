"""Take one arm through tuning, comparison and, for the baseline, the geometry of its path."""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from bench import __version__, signals
from bench.config.settings import Machine, Settings
from bench.config.sources import libraries_of
from bench.engine.execution import execute
from bench.engine.plan import Job
from bench.engine.training import Observer
from bench.errors import FolderError, InputError, one_line
from bench.experiment import search, tuning
from bench.experiment.arm_runs import (
    Kind,
    at_start,
    family_name,
    for_comparison,
    for_race,
    for_tuning,
    is_tuned,
    record_name,
    variants_of,
)
from bench.experiment.design import STEP_SIZE, Arm, Protocol
from bench.experiment.extra import Springs
from bench.experiment.outcomes import Curve
from bench.experiment.search import Draw, draws, ranges_of, starting_rates
from bench.experiment.tuning import Point, Trial
from bench.results.arm_record import Runs, baseline_path, broken_assumptions, seconds_per_step, stored_run
from bench.results.faults import why_arm_outdated
from bench.results.study_folder import StudyFolder
from bench.results.study_records import ArmRecord, BaselinePath, Choice, Race, StoredRun


@dataclass(frozen=True)
class StudyRunner:
    """Where and how a study's arms run."""

    folder: StudyFolder
    protocol: Protocol
    machine: Machine
    observers: Sequence[Observer] = ()

    def is_done(self, arm: Arm, path: bool) -> bool:
        """Whether the arm has a record that this release would not compute differently."""
        if not self.folder.has_record(name := record_name(arm, self.protocol, path)):
            return False
        settings = arm.settings if path else for_tuning(arm.settings, self.protocol)
        return not why_arm_outdated(settings.config(), self.folder.record(name))

    def complete(self, arm: Arm, path: bool) -> None:
        """Do what is missing of an arm, and write its record or its error. `path` asks for the geometry on its path.

        A failure ranks the optimizer last. So an error of the machine, or of the probes on that path, is raised.
        """
        if self.is_done(arm, path):
            return
        self.folder.forget_failure(name := record_name(arm, self.protocol, path))
        runner = _ArmRunner(self, arm)
        if arm.extra:
            _ = runner.springs  # a workload that they cannot be sized for is no failure of the optimizer
        try:
            record, followed = runner.record()
        except (FolderError, OSError):
            raise
        except (Exception, SystemExit) as error:
            signals.check()
            if isinstance(error.__context__, KeyboardInterrupt):  # which Lightning turns into an exit
                raise
            self.folder.write_failure(name, one_line(error), traceback.format_exc())
            if torch.cuda.is_initialized():  # after some errors the GPU refuses all work, and the next arm's too
                torch.cuda.synchronize()
            return
        if path:
            record["path"] = runner.path(followed)
        self.folder.write_record(name, record)

    def run(self, runs: Sequence[Settings], seeds: Sequence[int], keep_weights: bool = False) -> list[Runs]:
        """Train each of these on every seed."""
        names = list(map(family_name, runs))
        folders = [{s: self.folder.run(name, run.lr, s) for s in seeds} for name, run in zip(names, runs, strict=True)]
        jobs = [
            Job(replace(run, seed=seed), own[seed], keep_weights)
            for seed in sorted(seeds)
            for run, own in zip(runs, folders, strict=True)
        ]
        for job in jobs:
            job.folder.set_aside_if_outdated()
        execute(jobs, self.machine, observers=self.observers)
        return list(folders)


@dataclass
class _ArmRunner:
    study: StudyRunner
    arm: Arm

    def record(self) -> tuple[ArmRecord, Trial]:
        """The record, and the trial that the probes follow. With no stable one, a start is left to predict from."""
        arm, protocol = self.arm, self.study.protocol
        attempt = partial(self._attempt, for_tuning)
        explored = self._explore(protocol, attempt)
        if starting_rates(arm) and not protocol.budget:
            explored = tuning.refined(explored, protocol, attempt)
        trials = tuning.confirmed(explored, protocol, attempt)
        untuned = Trial(next(iter(arm.variants)), (arm.rates or [arm.settings.lr])[0], 0)
        choices = {rule: tuning.choose(trials, rule, protocol.gate) if trials else untuned for rule in protocol.rules}
        points = list(dict.fromkeys(choice.point for choice in choices.values() if choice))
        kind = partial(for_comparison, test_curves=arm.test_curves)
        runs = self._run(kind, points, protocol.comparison_seeds, keep_weights=True)
        folders = [folder for own in runs.values() for folder in own.values()]
        confirming = sum(trial.confirmed for trial in trials) * len(protocol.confirming_seeds)
        record: ArmRecord = {
            "version": __version__,
            "config": arm.settings.config(locations=False),
            "packages": libraries_of(arm.settings.optim.target.rpartition(".")[0]),
            "trials": [self._row(index, first, trials) for index, first in enumerate(explored)],
            "tuning_runs": len(trials) * len(protocol.tuning_seeds) + confirming,
            "confirming_runs": confirming,
            "choices": {rule: self._choice(choice, trials, runs) for rule, choice in choices.items()},
            "seconds_per_step": seconds_per_step(folders),
            "broken_assumptions": broken_assumptions(folders),
        }
        if protocol.race:
            record["race"] = self._race(untuned)
        return record, choices[protocol.first_rule] or trials[0]

    @cached_property
    def _variants(self) -> Mapping[str, Settings]:
        return variants_of(self.arm, self.study.protocol)

    @cached_property
    def _draws(self) -> dict[Point, Draw]:
        return {(draw.variant, draw.settings.lr): draw for draw in draws(self.arm, self.study.protocol)}

    def _explore(self, protocol: Protocol, attempt: tuning.Try) -> list[Trial]:
        """On the tuning seeds: the budget's draws, a growing grid, or the values that the file lists."""
        if not is_tuned(self.arm):
            return []
        if protocol.budget:
            return attempt(list(self._draws), protocol.tuning_seeds)
        if centres := starting_rates(self.arm):
            return tuning.search(centres, protocol, attempt)
        return attempt(
            [(words, lr) for words in self._variants for lr in self.arm.rates or [None]], protocol.tuning_seeds
        )

    def _run(
        self, kind: Kind, points: Sequence[Point], seeds: Sequence[int], keep_weights: bool = False
    ) -> dict[Point, Runs]:
        runs = [replace(kind(self._variants[variant], self.study.protocol), lr=lr) for variant, lr in points]
        return dict(zip(points, self.study.run(runs, seeds, keep_weights), strict=True))

    def _attempt(self, kind: Kind, points: Sequence[Point], seeds: Sequence[int]) -> list[Trial]:
        runs = self._run(kind, points, seeds)
        return [Trial.of(*p, [*map(Curve.of, self._stored(*p, runs[p]))], self.arm.metric) for p in points]

    def _row(self, index: int, first: Trial, trials: Sequence[Trial]) -> dict[str, Any]:
        """One trial in the record. `first` is the same trial before any confirming seed."""
        trial, protocol = trials[index], self.study.protocol
        rivals = tuning.finalists(trials) if trial.confirmed else trials
        row = {key: value for key, value in asdict(trial).items() if key != "higher"}
        row |= {f"first_{key}": getattr(first, key) for key in ("loss", "gradient", "validation", "score")}
        gated = trial not in tuning.eligible(rivals, "gradient", protocol.gate)
        return row | {"gated": gated, "number": protocol.budget and index + 1}

    def _choice(self, trial: Trial | None, trials: Sequence[Trial], runs: Mapping[Point, Runs]) -> Choice:
        edges = {STEP_SIZE: tuning.edge(trials, trial)}
        if trial and trials and self.study.protocol.budget:  # listed step sizes have one edge for all the variants
            edges = {STEP_SIZE: tuning.edge([replace(each, variant=trial.variant) for each in trials], trial)}
            ranges = ranges_of(self.arm, self.study.protocol)
            own = search.edges(self._draws[trial.point], list(self._draws.values()), ranges)
            edges = own if STEP_SIZE in ranges else edges | own
        text = ", ".join(f"{key} {side}" for key, side in edges.items() if side)
        variant, lr = trial.point if trial else (None, None)
        stored = self._stored(*trial.point, runs[trial.point]) if trial else []
        return Choice(variant=variant, lr=lr, edge=edges.get(STEP_SIZE, ""), edges=text, runs=stored)

    def _race(self, untuned: Trial) -> Race:
        """A short run on the tuning seeds, tuned for its own last loss, and with no knowledge of the long one."""
        protocol = replace(self.study.protocol, rules=("loss",))
        trials, runs = self._explore(protocol, partial(self._attempt, for_race)) or [untuned], []
        if best := tuning.choose(trials, "loss", protocol.gate) if is_tuned(self.arm) else untuned:
            runs = self._stored(*best.point, self._run(for_race, [best.point], protocol.tuning_seeds)[best.point])
        steps = for_race(self.arm.settings, protocol).steps
        return Race(steps=steps, tuning_runs=len(trials) * len(protocol.tuning_seeds), runs=runs)

    def path(self, choice: Trial) -> BaselinePath:
        """Every probe along the tuned run of each tuning seed. Step 0 gives the prediction.

        With extra coordinates there is step 0 alone, and no vectors, since the network's are not the whole problem's.
        """
        if self.arm.extra:
            path, m = self._start, self.arm.extra.coordinates
            runs: list[StoredRun] = [
                {**run, "rows": [self.springs.geometry(run["rows"][0], path["d"])], "each_step": {}}
                for run in path["runs"]
            ]
            return {**path, "d": path["d"] + m, "runs": runs, "profiles": [], "layers": []}
        return self._geometry(replace(self._variants[choice.variant], lr=choice.lr))

    def _geometry(self, settings: Settings) -> BaselinePath:
        (runs,) = self.study.run([settings], self.study.protocol.tuning_seeds)
        return baseline_path(self.study.folder.path, runs, settings.steps)

    @cached_property
    def _start(self) -> BaselinePath:
        return self._geometry(at_start(self.arm.settings))

    @cached_property
    def springs(self) -> Springs:
        assert self.arm.extra
        for run in self._start["runs"]:  # the gradient that training takes must be the one that the probes measure
            if not math.isclose(run["each_step"]["grad/l1"][0], run["rows"][0]["grad/l1"], rel_tol=1e-3):
                raise InputError("Extra coordinates need a gradient without noise: no dropout, and no augmentation.")
        return Springs.sized(self.arm.extra, [run["rows"][0] for run in self._start["runs"]])

    def _stored(self, variant: str, lr: float | None, runs: Runs) -> list[StoredRun]:
        stored = [stored_run(self.study.folder.path, seed, run) for seed, run in runs.items()]
        if not (self.arm.extra and lr):
            return stored
        delta = self._variants[variant].optim.options["eps"] if self.arm.method == "adagrad" else None
        return [self.springs.run(run, lr, delta) for run in stored]
