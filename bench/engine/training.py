"""Train the runs of one plan, from their start or their last save to their summaries."""

import logging
import sys
import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from bench import signals
from bench.callbacks.probes import build_probes
from bench.callbacks.record import Reading, Record
from bench.config.identity import provenance
from bench.config.settings import Machine
from bench.engine.assembly import build_task
from bench.engine.checkpoint import Saver
from bench.engine.optimizers import rule_of
from bench.engine.plan import Job, Plan, build_cohort
from bench.engine.remarks import broken_assumptions, notes_on
from bench.engine.task import Trainee
from bench.metrics import EVALUATIONS
from bench.probes.fast.threads import using_threads
from bench.probes.isolation import own_randomness, tensor_float
from bench.results.checkpoints import is_plain, write_checkpoint
from bench.results.provenance import versions
from bench.results.run_folder import CHECKPOINT, PROGRESS


class Observer(Protocol):
    """Hears how training goes: a progress bar, or a live logger."""

    def started(self, jobs: Sequence[Job], step: int) -> None:
        """These jobs advance together from `step`, which is not 0 after a resume."""

    def advanced(self, step: int) -> None: ...

    def measured(self, job: Job, reading: Reading) -> None: ...

    def finished(self, job: Job) -> None:
        """Its summary has been written."""


class Stopwatch(Callback):
    """Time the training steps alone. It goes before the probes, and leaves out the first, which warms up."""

    def __init__(self, module: Trainee) -> None:
        self.module, self.seconds, self.steps = module, 0.0, 0
        self.began, self.first_step = 0.0, 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.began, self.first_step = time.perf_counter(), self.module.steps_done

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, _: Any, __: Any, index: int) -> None:
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        if index:
            self.seconds += time.perf_counter() - self.began
            self.steps += self.module.steps_done - self.first_step


def train(
    plan: Plan, owned: Sequence[Job], machine: Machine, device: torch.device, observers: Sequence[Observer]
) -> None:
    """Finish the `owned` members of a cohort, or on the plain route the first of them.

    A cohort's other members train along and are not written, since their number affects the rounding.
    """
    settings, route = owned[0].settings, plan.route
    with using_threads(plan.threads), tensor_float(settings.precision == "tf32"), own_randomness(device):
        if route.backend:
            module: Trainee = build_cohort([job.settings for job in plan.jobs], route, device)
        else:
            module, owned = build_task(settings, device, route.keeps_graph), owned[:1]
        _finish(module, plan if route.backend else replace(plan, jobs=tuple(owned)), owned, machine, observers)


def _finish(module: Trainee, plan: Plan, owned: Sequence[Job], machine: Machine, observers: Sequence[Observer]) -> None:
    settings, task = owned[0].settings, module.first
    probes, notes = build_probes(settings), notes_on(task)
    recorder, device = probes[0].recorder, task.batches.device
    recorder.records = [
        Record(job.folder if job in owned else None, caveats=broken_assumptions(job.settings, task))
        for job in plan.jobs
    ]

    def measured(reading: Reading) -> None:
        for observer in observers if plan.jobs[reading.member] in owned else ():
            observer.measured(plan.jobs[reading.member], reading)

    def advanced(step: int) -> None:
        for observer in observers:
            observer.advanced(step)

    recorder.listeners.append(measured)
    progress, stopwatch = owned[0].folder.path / PROGRESS, Stopwatch(module)
    saver = Saver(module, recorder, progress, plan.key, machine.save_seconds, advanced)
    try:
        saver.restore()
        for observer in observers:
            observer.started(owned, module.steps_done)
        _fit(module, [stopwatch, *probes, saver], device)
        facts = {
            "seconds_per_step": stopwatch.seconds / (stopwatch.steps * len(plan.jobs)) if stopwatch.steps else None,
            "route": plan.route.summary(rule=rule_of(settings.optim) is not None),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "versions": versions(),
        }
        if module.each_step:
            module.note_last_step()
        for job in reversed(owned):  # the one that holds the progress goes last
            record = recorder.records[member := plan.jobs.index(job)]
            record.write_tables()
            if module.each_step:  # a member that has diverged may have been trained on, or not
                job.folder.write_each_step(module.each_step.rows(member)[: int(record.rows[-1]["step"]) + 1])
            if job.keep_weights and not record.diverged:
                write_checkpoint(job.folder.path / CHECKPOINT, _final_state(module, member, settings.pretrained))
            about: dict[str, Any] = {
                **provenance(job.settings),
                "notes": [*notes, *record.imprecisions(settings.probes.gap)],
            }
            about[EVALUATIONS] = int(record.rows[-1].get(EVALUATIONS, record.rows[-1]["step"]))
            job.folder.write_summary(record.summary() | about | facts)
            for observer in observers:
                observer.finished(job)
        progress.unlink(missing_ok=True)
    finally:
        saver.start.restore()  # a plug-in may count in a global or in its class, and the next run starts afresh


def _final_state(module: Trainee, member: int, pretrained: bool) -> dict[str, Any]:
    """Without a pretrained model's frozen weights, and without optimizers whose state is not safe to open."""
    frozen: Any = module.first.model.frozen if pretrained else ()
    weights = {key: value for key, value in module.state_dict_of(member).items() if key not in frozen}
    state = {"step": module.steps_done, "model": weights}
    saved = _copied([optimizer.state_dict() for optimizer in module.optimizers_of(member)])
    return state | ({"optimizers": saved} if is_plain(saved) else {})


def _copied(value: Any) -> Any:
    """On the host. A pickle shows which equal values are one object, and a resumed run's file must not differ so."""
    if isinstance(value, dict):
        return {_copied(key): _copied(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, deque)):
        return (tuple if isinstance(value, tuple) else list)(map(_copied, value))
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return sys.intern(value) if type(value) is str else value


def _fit(module: Trainee, callbacks: list[Callback], device: torch.device) -> None:
    for package in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")  # advice for other set-ups
        warnings.filterwarnings("ignore", "There is a performance drop|TensorFloat32 tensor cores")
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=[LightningEnvironment()],  # inside a SLURM job, Lightning would take over signals and ranks
        )
        try:
            trainer.fit(module)
        except SystemExit:  # Lightning's answer to SIGTERM, with status 0
            signals.check()
            raise
