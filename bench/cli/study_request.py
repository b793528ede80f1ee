"""What a `bench.study` command line asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.checks import require, suggestion, typed
from bench.cli.cluster_request import slurm_launcher
from bench.cli.overrides import Config, configure, single
from bench.cli.reading import read
from bench.cli.request import Output, output_of
from bench.cli.study_file import DEFAULTS, is_study_key, read_design, study_path
from bench.errors import InputError
from bench.experiment.design import Design, LocalLauncher
from bench.results.files import slug


@dataclass(frozen=True)
class StudyRequest:
    design: Design
    folder: Path
    output: Output
    launcher: LocalLauncher
    dry_run: bool
    status: bool = False


def read_request(words: Sequence[str]) -> StudyRequest:
    given = single(words)
    for key in given:
        if not is_study_key(key) and key.partition(".")[0] in ("seed", "seeds", "grid", "basis", "rule", "optim"):
            raise InputError(f"A study has no key '{key}'.{suggestion(key, DEFAULTS)}")
    config = configure("study", {key: value for key, value in given.items() if not is_study_key(key)})
    path = study_path(typed("study", config["study"], str))
    design = read_design(path, {key: value for key, value in given.items() if is_study_key(key)})
    output, launcher = output_of(config), _launcher(config["launcher"])
    folder = output.out or Path("runs") / (slug(design.name) or "study")
    dry_run, status = (typed(key, config[key], bool) for key in ("dry_run", "status"))
    return StudyRequest(design, folder, output, launcher, dry_run, status)


def _launcher(config: Config) -> LocalLauncher:
    launcher = read(LocalLauncher, config, "launcher.")
    for key, value in vars(launcher).items():
        require(value is None or value > 0, f"launcher.{key}", value, "positive")
    return slurm_launcher(config) if config["name"] == "slurm" else launcher
