"""What the probes of one Trainer share: their subject, their records and the places that they log to."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from bench import progress
from bench.callbacks.foreign import Foreign, Source, device_of
from bench.callbacks.loop import Loop
from bench.callbacks.record import Reading, Record, Row
from bench.callbacks.request import Request
from bench.callbacks.subject import MemberSnapshot, Subject, evaluation_weights
from bench.errors import InputError
from bench.metrics import EVALUATIONS
from bench.probes.geometry import Geometry
from bench.probes.layout import is_lazy
from bench.probes.noise import examined_with_noise, gradient_noise
from bench.probes.saving import finish, optimizer_config
from bench.probes.snapshot import Snapshot
from bench.problem import Loss
from bench.results.run_folder import FIGURE, METRICS, RunFolder

FOREIGN_EXAMPLES = 8192


@runtime_checkable
class Native(Protocol):
    """A module that is its own adapter, as Task and Cohort are."""

    steps_done: int
    total_steps: int
    extra_gradients: int

    def subject(self) -> Subject: ...


class Recorder:
    """Runs the probes that are due, on each member, and keeps what they find."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.listeners: list[Callable[[Reading], None]] = []
        self.probes: Sequence[Request] = ()
        self.sources: Sequence[Source] = ()
        self.optim: dict[str, Any] | None = None  # a stranger's optimizer, as it was at the start
        self.seen: int | None = None  # the last step looked at
        self.final: int | None = None  # the step that has been measured as the last
        self.has_run = False  # whether the module has been given a batch
        self.uncounted = 0  # steps that changed the weights, and that the Trainer did not count
        self.last_batch: tuple[int, torch.Tensor] | None = None  # the Trainer's step, and a few of the weights
        self.traits: dict[str, bool] | None = None  # those that the first examination found on all examples
        self.native: Native | None = None
        self.foreign: Foreign | None = None
        self.out: RunFolder | None = None
        self.warned: set[str] = set()

    def open(self, loop: Loop, probes: Sequence[Request], loss: Loss | None = None) -> None:
        """`loss` is the loop's own, if it knows one."""
        self.probes, self.foreign, self.last_batch, self.has_run = probes, None, None, False
        self.sources = [*(probe.source for probe in probes), Source(loss)]
        told = any(source.loss for source in self.sources)
        self.native = loop.module if isinstance(loop.module, Native) and not told else None
        if not (self.native or told):
            raise InputError("The probes need your loss: pass loss=lambda module, batch: ... to one of them.")
        if told and loop.steps_done == 0:  # callbacks may serve one Trainer after another; a resume comes later
            self.records, self.seen, self.final, self.uncounted, self.traits = [], None, None, 0, None
            self.optim = None
        if len(outs := {Path(probe.out).expanduser() for probe in probes if probe.out}) > 1:
            raise InputError("The probes share one out=, but were given different ones: pass it to one of them.")
        self.out = RunFolder(outs.pop()) if outs else None

    def observe(self, loop: Loop, ended: bool = False) -> bool:
        """Measure, if this step is new and a probe is due, and say if so. Under DDP only the first rank does."""
        if not (self.native or self.optim) and loop.optimizers:  # before anything has changed its step size
            self.optim = optimizer_config(loop.optimizers)
        if not (self.native or self.has_run) and is_lazy(loop.module):
            return False  # its first batch will give it shapes
        step = self.native.steps_done if self.native else self._steps(loop)
        total = self.native.total_steps if self.native else loop.total_steps
        last = ended or step == total
        if not loop.is_first_rank or (step == self.seen and (not last or step == self.final)):
            return False
        if due := [probe for probe in self.probes if probe.is_due(step, self.seen, last)]:
            self._measure(loop, due, step, total if total > 0 else math.nan, last)
        self.seen, self.final = step, step if last else None
        return bool(due)

    def close(self, loop: Loop) -> None:
        self.observe(loop, ended=True)
        if self.out and loop.is_first_rank and self.records:
            self._claim_out(loop)  # a run that resumed at its last step has measured nothing
            for record in self.records:
                if record.folder:
                    record.write_tables()
                    finish(record.folder, record.summary(), device_of(loop.module))
                record.folder = None

    def discard(self) -> None:
        """Delete what an unfinished run has written."""
        for record in self.records:
            if record.folder:
                record.folder.discard()

    def state(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("seen", "final", "uncounted", "traits")}
        own |= {"optim": self.optim} if self.optim else {}
        return own | {"records": [record.state() for record in self.records]}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key != "records"})
        self.records = self.records or [Record() for _ in state["records"]]
        for record, saved in zip(self.records, state["records"], strict=True):
            record.restore(saved)

    def _steps(self, loop: Loop) -> int:
        """A Trainer counts calls of `step()`. A module that moves its weights in another way takes steps too."""
        if not loop.counts_all_steps:
            trained = (p for p in loop.module.parameters() if p.requires_grad)
            spread = (p.detach().flatten()[:: max(1, p.numel() // 16)] for p in trained)
            now, before = torch.cat([part.cpu().double().nan_to_num() for part in spread]), self.last_batch
            self.uncounted += bool(before and before[0] == loop.steps_done and not torch.equal(before[1], now))
            self.last_batch = loop.steps_done, now
        return loop.steps_done + self.uncounted

    def _examples(self) -> int | None:
        return max((p.examples for p in self.probes if p.examples), default=None if self.native else FOREIGN_EXAMPLES)

    def _measure(self, loop: Loop, due: Sequence[Request], step: int, total: float, last: bool) -> None:
        if self.records and all(record.diverged for record in self.records):
            return
        optimizers = loop.optimizers if step else []
        with progress.stage(f"Step {step:,}"), loop.as_in_training(), evaluation_weights(optimizers):
            subject = self.native.subject() if self.native else self._foreign(loop).subject()
            self.records = self.records or [Record() for _ in range(subject.size)]
            self._claim_out(loop)
            # Nothing is kept until all is measured, so this may be interrupted.
            readings = [self._read(member, at, due, total) for member, at in self._snapshots(subject, step, due)]
        saves = {probe.save for probe in self.probes}
        save = "all" in saves or ("none" not in saves and (last or self.seen is None))
        # Training may stop early, at a step that was measured and logged as an ordinary one.
        logged = [self.records[reading.member].withdraw(step) if step == self.seen else {} for reading in readings]
        readings = [replace(reading, row=old | reading.row) for reading, old in zip(readings, logged, strict=True)]
        for reading in readings:
            self.records[reading.member].keep(reading, save, last)
        for reading, old in zip(readings, logged, strict=True):
            self._log(loop, reading, old, subject.size)
            self._warn(reading.geometry.caveats)

    def _snapshots(self, subject: Subject, step: int, due: Sequence[Request]) -> Iterator[tuple[int, Snapshot]]:
        """Of each member that has not diverged. The members share one model, so the first is examined for all."""
        members = [member for member, record in enumerate(self.records) if not record.diverged]
        first, noise = subject.objective(members[0]), None
        if not first.traits.example_bytes:
            is_only_pass = self.traits is None and self._wants_only_noise(due)
            first, noise = examined_with_noise(first) if is_only_pass else (first.examined(self.traits), None)
            self.traits = first.traits.lasting
        counts = [probe.curvature_examples for probe in self.probes if probe.curvature_examples]
        kind: Callable[..., Snapshot] = Snapshot
        results: dict[str, list[Any] | None] = {}
        for member in members:
            objective = first if member == members[0] else subject.objective(member)
            if subject.together and first.traits.ordinary and (first.trusted or len(members) > 1):
                kind = partial(MemberSnapshot, together=subject.together, member=member, members=members, found=results)
            at = kind(
                replace(objective, traits=first.traits, augmented=first.augmented, examples=first.examples),
                step,
                self._examples(),
                max(counts, default=None),
                subject.held_out,
                subject.scores,
                partial(subject.optimizer, member),
                copy.deepcopy(self.records[member].memory),
            )
            if noise:
                at.take(noise)
            yield member, at

    def _wants_only_noise(self, due: Sequence[Request]) -> bool:
        """Of a stranger's module, on all the examples that are held: the pass for σ is then all there is to check."""
        if self.native or any(probe.further or probe.curvature_examples for probe in self.probes):
            return False
        return any(gradient_noise in probe.basic for probe in due)

    def _read(self, member: int, at: Snapshot, due: Sequence[Request], total: float) -> Reading:
        ordered = sorted(due, key=lambda probe: probe.order)
        basic = [function for probe in ordered for function in probe.basic]
        geometry = Geometry.of(at, basic, [function for probe in ordered for function in probe.further])
        rows = self.records[member].rows
        row = geometry.metrics(total, rows[0].get("loss") if rows else None)
        if self.native and self.native.extra_gradients:
            row = {EVALUATIONS: at.step + self.native.extra_gradients} | row
        return Reading(member, {"step": at.step} | row, geometry, at.memory)

    def _foreign(self, loop: Loop) -> Foreign:
        if not self.foreign:
            count = max(max(probe.curvature_examples or 0, self._examples() or 0) for probe in self.probes)
            self.foreign = Foreign(loop, self.sources, count)
        return self.foreign

    def _claim_out(self, loop: Loop) -> None:
        if not self.out or self.records[0].folder:
            return
        for member, record in enumerate(self.records):
            folder = self.out if len(self.records) == 1 else RunFolder(self.out.path / f"member-{member}")
            with folder.locked():
                if folder.occupied and not _begins_with(folder, record.rows):
                    raise InputError(f"{folder.path} holds another run's results. Choose another out=.")
                folder.write_config(self._config(loop))
                folder.reopen()
                # A run that goes on from a checkpoint leaves behind what it had measured after that.
                (folder.path / FIGURE).unlink(missing_ok=True)
                for step in set(folder.vector_steps()) - {row["step"] for row in record.rows}:
                    folder.vectors_path(step).unlink()
            record.folder = folder

    def _config(self, loop: Loop) -> dict[str, Any]:
        config: dict[str, Any] = {"probes": [probe.name for probe in self.probes]}
        if not self.native:
            config |= {"model": type(loop.module).__name__, "optim": self.optim, "schedule": loop.schedule()}
            config["batch_size"] = int(self._foreign(loop).batch_size)
            config["steps"] = int(loop.total_steps) if 0 < loop.total_steps < math.inf else None
        return {key: value for key, value in config.items() if value is not None}

    def _warn(self, caveats: Sequence[str]) -> None:
        """Our own runs list theirs in their summary, but a stranger may write none."""
        if not self.native and (new := [caveat for caveat in caveats if caveat not in self.warned]):
            self.warned.update(new)
            warnings.warn(f"The probes found limits to their figures. {'. '.join(new)}.", stacklevel=1)

    def _log(self, loop: Loop, reading: Reading, logged: Row, members: int) -> None:
        prefix = f"member-{reading.member}/" if members > 1 else ""
        # A stranger's module may well log a "loss" of its own.
        named = {
            prefix + (k if self.native or k != "loss" else "probe/loss"): v
            for k, v in reading.row.items()
            if k != "step" and k not in logged
        }
        if named:
            loop.log(named, int(reading.row["step"]))
        if self.out:
            self.records[reading.member].write_tables()
        for listener in self.listeners:
            listener(reading)


def _begins_with(folder: RunFolder, rows: Sequence[Row]) -> bool:
    """Whether a folder holds the run that these rows, from a checkpoint, came from."""
    stored = folder.rows() if (folder.path / METRICS).exists() else []
    if not (rows and stored):
        return False
    return all(stored[0].get(name) == value for name, value in rows[0].items() if math.isfinite(value))
