"""Tune optimizers, compare them on fresh seeds, and set the result beside the paper's prediction.

python -m bench.study study=quick
python -m bench.study study=path/to/mine.yaml dry_run=true
python -m bench.study study=paper launcher=slurm
python -m bench.study study=paper status=true

A study file's keys, such as seeds.compare=7, and a workload's, such as steps=200, may be set here too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench import command
from bench.config.checks import read, suggestion, typed
from bench.config.idle_keys import warn_of_idle_keys
from bench.config.overrides import configure, single
from bench.config.settings import Machine, Output
from bench.config.study_design import is_study_key, read_design
from bench.config.study_file import DEFAULTS, study_path
from bench.config.study_lines import WORDS
from bench.errors import InputError, UnfinishedError
from bench.experiment.design import Design, LocalLauncher
from bench.launchers.slurm.script import SlurmLauncher, slurm_launcher
from bench.report import write_report
from bench.results.files import require_writable, slug


@dataclass(frozen=True)
class Request:
    """bench/conf/study.yaml explains the fields."""

    design: Design
    output: Output
    launcher: LocalLauncher
    dry_run: bool
    status: bool

    @property
    def folder(self) -> Path:
        return self.output.out or self.output.root / (slug(self.design.name) or "study")


def main(argv: Sequence[str]) -> Path:
    """Returns the study's folder. The slow imports wait until the study file has been checked."""
    request = read_request(command.arguments("study", __doc__, argv).overrides)
    require_writable(request.output.root)
    if request.status:
        from bench.launchers.slurm.status import print_status
        from bench.results.study_folder import StudyFolder

        print_status(request.design, StudyFolder(request.folder))
        return request.folder

    from bench.config.identity import look_again

    look_again()
    if isinstance(request.launcher, SlurmLauncher):
        _submit(request, request.launcher)
    else:
        _run_here(request)
    return request.folder


def read_request(words: Sequence[str]) -> Request:
    given = single(words)
    own = {key: value for key, value in given.items() if not is_study_key(key)}
    for key in own:
        if key.partition(".")[0] in ("seed", "seeds", "grid", "tuning", "basis", "rule", "optim"):
            raise InputError(f"A study has no key '{key}'.{suggestion(key, DEFAULTS)}")
    config = configure("study", own, also=[*DEFAULTS, *WORDS["workloads"]])
    launcher = read(LocalLauncher, config["launcher"], "launcher.")
    if config["choices"]["launcher"] == "slurm":
        launcher = slurm_launcher(config["launcher"])
    path = study_path(typed("study", config["study"], str))
    design = read_design(path, {key: value for key, value in given.items() if key not in own})
    warn_of_idle_keys(list(given), [arm.settings for condition in design.conditions for arm in condition.arms])
    return read(Request, config, design=design, output=Output.of(config), launcher=launcher)


def _submit(request: Request, launcher: SlurmLauncher) -> None:
    from bench.launchers.slurm.submission import Submission
    from bench.results.study_folder import StudyFolder

    output, folder = request.output, StudyFolder(request.folder)
    submission = Submission(request.design, folder, launcher, output.machine, output.logger, output.overwrite)
    if request.dry_run:
        submission.print_scripts()
    elif not submission.submit():  # nothing is left to train, so the login node can show the result
        _run_here(replace(request, launcher=LocalLauncher(), output=replace(output, machine=Machine())))


def _run_here(request: Request) -> None:
    from bench.engine.assembly import choose_device
    from bench.engine.process import keep_freed_memory
    from bench.experiment.arms import StudyRunner
    from bench.experiment.preparation import prepare, verify
    from bench.launchers import local
    from bench.launchers.estimate import estimate
    from bench.launchers.slurm.status import require_no_tasks
    from bench.reporting.terminal import print_estimate, print_study, progress_bar, terminal
    from bench.reporting.wandb.process import require_key, send
    from bench.results import load_study
    from bench.results.study_folder import StudyFolder

    keep_freed_memory()
    design, folder = request.design, StudyFolder(request.folder)
    runner = StudyRunner(folder, design.protocol, request.output.machine)
    folder.require_own(design.name)
    choose_device(runner.machine.device)  # refused now, before anything is discarded
    verify(design, strict=request.dry_run)
    if request.dry_run:
        missing = local.missing(design, runner, request.output.overwrite)
        print_estimate(design, estimate(missing, runner, request.launcher))
        return
    if logger := request.output.logger:
        require_key(logger)
    with folder.locked():
        require_no_tasks(folder)
        prepare(design, folder, request.output.overwrite)
        assignments, total = local.missing(design, runner), sum(len(c.arms) for c in design.conditions)
        with progress_bar() as progress:
            line = progress.add_task(
                design.name, total=total, completed=total - sum(len(a.arms) for a in assignments), note=""
            )

            def done(assignment: local.Assignment) -> None:
                progress.update(line, advance=len(assignment.arms), note=assignment.condition)
                if not progress.console.is_terminal:
                    progress.console.print(f"Finished {assignment}", markup=False)

            local.launch(assignments, runner, request.launcher, done)
        report = write_report(folder.path)
    print_study(load_study(folder.path))
    terminal().print(f"Report: {report}")
    if logger:
        send(folder.path, logger, must_succeed=False)
    if failures := [failure for assignment in assignments for failure in assignment.failures(runner)]:
        raise UnfinishedError(failures)


if __name__ == "__main__":
    command.run(main)
