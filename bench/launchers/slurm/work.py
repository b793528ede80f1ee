"""One task of an array: its conditions as they were when the study was submitted."""

from dataclasses import asdict, dataclass

from pydantic import TypeAdapter, ValidationError

from bench.config.settings import Machine
from bench.errors import InputError, UnfinishedError
from bench.experiment.arm_runs import families, record_name
from bench.experiment.arms import StudyRunner
from bench.experiment.design import Arm, LocalLauncher, Protocol
from bench.launchers import local
from bench.launchers.local import Assignment
from bench.results.job_folder import Claim, JobFolder


@dataclass(frozen=True)
class Work:
    """All that a task needs, so that it never reads the study file, which may have been edited."""

    assignments: tuple[Assignment, ...]
    protocol: Protocol
    machine: Machine
    launcher: LocalLauncher
    requeues: int

    @classmethod
    def load(cls, job: JobFolder, task: int) -> "Work":
        try:
            return TypeAdapter(cls).validate_python(job.work(task))
        except ValidationError as error:
            raise InputError(
                f"Task {task} of {job.path} is damaged, or from another version. Submit the study again."
            ) from error

    def store(self, job: JobFolder, task: int) -> None:
        job.write_work(task, asdict(self))

    def claim(self) -> Claim:
        records = [record_of(assignment, arm, self.protocol) for assignment, arm in self._arms()]
        return Claim(records, sorted({family for _, arm in self._arms() for family in families(arm, self.protocol)}))

    def complete(self, job: JobFolder, task: int) -> None:
        """A record's name covers the data and the code, so a name other than the submitted one shows an edit."""
        submitted = list(zip(self._arms(), job.claims[task].records, strict=True))
        for (assignment, arm), record in submitted:
            if record_of(assignment, arm, self.protocol) != record:
                raise _changed(assignment, arm)

        def done(assignment: Assignment) -> None:
            print(f"Finished {assignment}")

        runner = StudyRunner(job.study, self.protocol, self.machine)
        local.launch(self.assignments, runner, self.launcher, done)
        if failures := [failure for assignment in self.assignments for failure in assignment.failures(runner)]:
            raise UnfinishedError(failures)
        for (assignment, arm), record in submitted:
            if not job.study.has_record(record):  # workers read the data and the code for themselves, later
                raise _changed(assignment, arm)
        job.mark_finished(task)

    def _arms(self) -> list[tuple[Assignment, Arm]]:
        return [(assignment, arm) for assignment in self.assignments for arm in assignment.arms]


def record_of(assignment: Assignment, arm: Arm, protocol: Protocol) -> str:
    return record_name(arm, protocol, arm.optimizer == assignment.baseline)


def _changed(assignment: Assignment, arm: Arm) -> InputError:
    return InputError(
        f"In {assignment.condition}, with {arm.optimizer}: the data, or the code of the model or the optimizer, "
        "has changed since the study was submitted. Undo the change, or submit the study again."
    )
