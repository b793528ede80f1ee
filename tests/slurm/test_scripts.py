"""What needs no cluster: the keys, the scripts, a task's stored work and the status of a local study."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import bench.report
from bench.config.settings import Logger, Machine
from bench.errors import InputError
from bench.experiment.design import LocalLauncher
from bench.launchers.local import Assignment
from bench.launchers.slurm.script import Script
from bench.launchers.slurm.work import Work
from bench.results.job_folder import JobFolder
from bench.results.study_folder import StudyFolder
from bench.study import read_request

ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('TEXT'), os.getcwd()]))"
texts = st.text(" '\"$`\\%#;&|*(){}!~\n\r\taé", min_size=1)


def scripts(printed):
    return [f"#!/bin/bash{part.partition('# ----')[0]}" for part in printed.split("#!/bin/bash")[1:]]


def directives(script):
    return set(re.findall(r"^#SBATCH (.*)$", script, re.MULTILINE))


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "echo.py").write_text(ECHO)
    return folder


@given(text=texts)
@example(text="$(touch x)\n#SBATCH --hold")
def test_bash_hands_any_text_to_python_unchanged(echo, text):
    script = Script({"comment": text}, {"TEXT": text, "PYTHONPATH": str(echo)}, [], ["echo", text]).text()
    done = subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True)
    assert json.loads(done.stdout) == [[text], text, str(Path.cwd())]
    assert "\r" not in script
    assert all(line.startswith("--comment=") for line in directives(script))


def test_a_failing_setup_line_stops_the_script(echo):
    script = Script({}, {"PYTHONPATH": str(echo)}, ["false"], ["echo"]).text()
    done = subprocess.run(["bash"], input=script.encode(), capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")


def test_dry_run_needs_no_slurm_and_stores_nothing(command, tiny, no_slurm):
    keys = "partition=a,b account=lab time=1-00:00:00 gpus=a100:2 cpus=6 memory=12G max_running=2 grace=300"
    more = "options.mail-type=END,FAIL options.exclude=n[1-4] options.exclusive=true report_options.partition=cpu"
    words = [f"launcher.{word}" for word in f"{keys} {more}".split()]
    setup = "launcher.setup=['module load cuda','export A=$B']"
    array, report = scripts(command(*tiny, "launcher=slurm", "dry_run=true", "out=out", setup, *words))
    shared = {"--account=lab", "--time=1-00:00:00", "--mem=12G", "--mail-type=END,FAIL", "--exclude=n[1-4]"}
    own = {"--partition=a,b", "--gres=gpu:a100:2", "--cpus-per-task=6", "--exclusive", "--signal=B:USR1@300"}
    assert shared | own | {"--array=0-3%2", "--requeue"} <= directives(array)
    assert shared | {"--partition=cpu", "--cpus-per-task=1"} <= directives(report)
    assert not own & directives(report)
    assert "\nmodule load cuda\nexport A=$B\n" in array
    assert "export HF_HUB_OFFLINE=1" in array
    assert f"export BENCH_CACHE={os.environ['BENCH_CACHE']}" in array
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "arrays"), [("array_size=3", ["0-2", "0-0"]), ("per_task=3", ["0-1"]), ("per_task=9", ["0-0"])]
)
def test_every_condition_is_in_one_task(command, tiny, words, arrays):
    printed = command(*tiny, "launcher=slurm", "dry_run=true", f"launcher.{words}")
    assert re.findall(r"--array=(\S+)", printed) == arrays
    assert re.findall(r"batch_size=(\d+) / plain", printed) == ["2", "4", "8", "16"]


def test_the_report_gets_the_folder_and_the_logger_as_text(command, tiny, echo, tmp_path):
    out = tmp_path / "it's $HOME, [a]"
    printed = command(
        *tiny, "launcher=slurm", "dry_run=true", f"out={out}", "logger=wandb", 'logger.project="a\'s, $b"'
    )
    script = scripts(printed)[-1].replace("-m bench.report", str(echo / "echo.py"))
    words = json.loads(subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True).stdout)[0]
    out.mkdir()
    assert tuple(bench.report.read_request(words)) == (out, Logger(None, "a's, $b"))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("launcher.time=2", "over 180 seconds"),
        ("launcher.time=0:02:59", "over 180 seconds"),
        ("launcher.time=4h", "minutes, H:MM:SS"),
        ("launcher.gpus=a100", "a type and a number"),
        ("launcher.gpus=-1", "a type and a number"),
        ("launcher.max_running=0", "positive"),
        ("launcher.partiton=gpu", "Did you mean launcher.partition"),
        ("launcher.options.array=0-9", "launcher.max_running"),
        ("launcher.options.p=gpu", "long name"),
        ("launcher.options.a b=1", "long name"),
        ("out=back\\slash", "backslash"),
    ],
)
def test_a_bad_key_is_named(command, tiny, word, message):
    with pytest.raises(InputError, match=message):
        command(*tiny, "launcher=slurm", "dry_run=true", word)


@pytest.mark.parametrize("time", ["4", "3:01", "0:03:01", "0-1", "0-0:04", "0", "UNLIMITED"])
def test_each_of_slurms_ways_to_write_a_time_is_taken(time):
    assert read_request(["launcher=slurm", f"launcher.time={time}"]).launcher.time == time


def test_tasks_have_the_local_launchers_threads_whatever_their_cpus():
    local = read_request([]).launcher
    assert read_request(["launcher=slurm"]).launcher.within_task == LocalLauncher(1, local.threads)
    assert read_request(["launcher=slurm", "launcher.cpus=8"]).launcher.within_task == LocalLauncher(8, local.threads)


def test_a_missing_sbatch_is_one_line_and_leaves_nothing(command, tiny, no_slurm):
    with pytest.raises(InputError, match=r"no sbatch.*launcher=local"):
        command(*tiny, "launcher=slurm", "out=out")
    assert not Path("out").exists()


def test_stored_work_comes_back_equal():
    design = read_request(["study=quick", "clip=1"]).design
    first = design.conditions[0].arms[0]
    odd = replace(first.settings.optim, options={"most": float("inf"), "by": {1: [1e-8, "1e-8", "no", None]}})
    arms = (replace(first, variants={"z": replace(first.settings, optim=odd), "a": first.settings}, rates=(0.1, None)),)
    assignments = (Assignment("odd", arms, "sgd"), *(Assignment(c.name, c.arms, "sgd") for c in design.conditions))
    work, job = Work(assignments, design.protocol, Machine(compile=False), LocalLauncher(), 3), JobFolder(Path("001"))
    work.store(job, 0)
    assert repr(Work.load(job, 0)) == repr(work)
    (job.path / "0.yaml").write_text("assignments: 3")
    with pytest.raises(InputError, match="damaged"):
        Work.load(job, 0)


def test_stored_ranges_and_metrics_keep_the_names_of_their_records():
    line = "optimizers.a=optim=adam optim.betas.0=interval(0,0.9) warmup=int(interval(1,4)) clip=interval(1,2)"
    design = read_request(["study=quick", "tuning.budget=4", "metric=loss", line]).design
    assignments = (Assignment("first", design.conditions[0].arms, "sgd"),)
    work, job = Work(assignments, design.protocol, Machine(), LocalLauncher(), 3), JobFolder(Path("001"))
    work.store(job, 0)
    assert Work.load(job, 0).claim() == work.claim()


def test_status_of_a_local_study(command, tiny, no_slurm):
    assert "4 missing" in command(*tiny, "status=true", "out=out")
    assert not Path("out").exists()
    command(*tiny, "out=out", "launcher.workers=1")
    assert "4 done." in command("status=true", "out=out")
    folder = StudyFolder(Path("out"))
    begun, untouched = (condition["arms"]["sgd"]["record"] for condition in folder.manifest()["conditions"][:2])
    Path(f"out/arms/{begun}.json").unlink()
    folder.discard([untouched.rpartition("-")[0]])
    assert "2 done, 2 missing." in command(*tiny, "status=true", "out=out")
    with folder.locked():
        assert "2 done, 1 running, 1 pending." in command(*tiny, "status=true", "out=out")


def test_status_imports_no_torch(tiny):
    program = "import sys; from bench import study; study.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, *tiny, "status=true", "launcher=slurm"], check=True)


@pytest.mark.parametrize(
    ("words", "sees"),
    [
        ("", ""),
        ("launcher.options.gres=scratch:10G", ""),
        ("launcher.gpus=1", None),
        ("launcher.options.gpus-per-node=1", None),
        ("device=cuda", None),
    ],
)
def test_a_job_that_asks_for_no_gpu_sees_none(command, tiny, tmp_path, monkeypatch, words, sees):
    """SLURM unsets the variable for such a job, and CUDA then offers every GPU of the node."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "show.py").write_text("import json, os; print(json.dumps(os.environ.get('CUDA_VISIBLE_DEVICES')))")
    printed = command(tiny[0], "launcher=slurm", "dry_run=true", *words.split())
    shown = [re.sub(r" -m \S+", " show.py", script).encode() for script in scripts(printed)]
    seen = [json.loads(subprocess.run(["bash"], input=script, capture_output=True).stdout) for script in shown]
    assert seen == [sees, ""]


@pytest.mark.parametrize(("gpus", "inherited"), [(0, True), (1, False)])
def test_the_report_keeps_a_constraint_unless_it_was_for_gpus(command, tiny, gpus, inherited):
    words = [f"launcher.gpus={gpus}", "launcher.options.constraint=big", "launcher.options.nodelist=n1"]
    array, report = map(directives, scripts(command(*tiny, "launcher=slurm", "dry_run=true", *words)))
    placement = {"--constraint=big", "--nodelist=n1"}
    assert placement <= array
    assert placement & report == (placement if inherited else set())
