"""Bring a list of runs to completion: skip the finished, resume the begun, and group the rest into cohorts."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from bench import signals
from bench.config.identity import identity, settings_key
from bench.config.settings import Machine
from bench.engine.assembly import choose_device
from bench.engine.plan import Job, Plan, new_plan, recorded_plan
from bench.engine.recipe import kin
from bench.engine.route import ShortcutError
from bench.engine.training import Observer, train
from bench.errors import FolderError
from bench.results.run_folder import PROGRESS, RunFolder


def execute(jobs: Sequence[Job], machine: Machine, overwrite: bool = False, observers: Sequence[Observer] = ()) -> None:
    """Every folder is checked before anything trains."""
    device = choose_device(machine.device)
    jobs = [replace(job, folder=RunFolder(job.folder.path.resolve())) for job in jobs]
    _require_own(jobs, overwrite)
    related = defaultdict(list)
    for job in jobs:
        if overwrite and job.folder.occupied:
            with job.folder.locked():
                job.folder.discard()
        related[kin(job.settings)].append(job)
    for pending in related.values():
        while pending := [job for job in pending if not job.folder.done]:
            signals.check()
            begun = next(filter(None, (recorded_plan(job, device) for job in pending)), None)
            if not _follow(begun or new_plan(pending, machine, device), pending, machine, device, observers):
                _require_own(pending, overwrite=False)  # another process may have come first, with other settings
                if begun and not any(job.folder.done for job in pending):
                    raise FolderError(
                        f"{pending[0].folder.path} was moved or changed while unfinished. "
                        "Restart it with overwrite=true."
                    )


def _require_own(jobs: Sequence[Job], overwrite: bool) -> None:
    for job in jobs:
        job.folder.require_own(settings_key(job.settings), identity(job.settings), overwrite)


def _follow(
    plan: Plan, wanted: Sequence[Job], machine: Machine, device: torch.device, observers: Sequence[Observer]
) -> bool:
    """Whether any of the plan was still ours to do."""
    folders = {job.folder for job in wanted}

    def belongs(job: Job) -> bool:
        record = job.folder.plan()
        return not job.folder.done and (record["cohort"] == plan.key if record else job.folder in folders)

    with ExitStack() as locks:
        candidates = list(filter(belongs, plan.jobs))
        if not any(job.folder in folders for job in candidates):
            return False
        for job in candidates:
            locks.enter_context(job.folder.locked())
        if not (owned := list(filter(belongs, candidates))):  # another process finished them meanwhile
            return False
        if fresh := [job for job in owned if not job.folder.plan()]:
            (owned[0].folder.path / PROGRESS).unlink(missing_ok=True)  # a fresh member needs the earlier steps' vectors
        for job in fresh:
            job.folder.write_plan(plan.record(job))
        for job in owned:
            job.folder.write_config(job.settings.config())
        while owned := [job for job in owned if not job.folder.done]:
            try:
                train(plan, owned, machine, device, observers)
            except ShortcutError as failure:
                plan = _start_again(plan, owned, failure)
    return True


def _start_again(plan: Plan, owned: Sequence[Job], failure: ShortcutError) -> Plan:
    """A shortcut has failed during training, so nothing that it computed is kept.

    A kill in here is harmless: a member that still has the old route meets the same failure, and comes here again.
    """
    plan = replace(plan, route=plan.route.without(failure))
    for job in owned:
        (job.folder.path / PROGRESS).unlink(missing_ok=True)
    for job in reversed(owned):
        job.folder.write_plan(plan.record(job))
    return plan
