"""Submitting to a real cluster. Most tasks here are held, or end in their set-up lines, so no Python starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.config import identity
from bench.config.plugins import load_data
from bench.config.sources import _sources
from bench.errors import InputError
from bench.launchers.slurm import task
from bench.launchers.slurm.script import Script

HELD = "launcher=slurm", "out=out", "launcher.options.hold=true"
OPTIMIZER = "import torch\n\nclass Mine(torch.optim.SGD):\n    pass\n"


def ids(printed):
    return re.findall(r"Submitted job (\d+)", printed)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def test_the_cap_holds_across_arrays_and_the_report_follows_failures(cluster, command, tiny, tmp_path):
    # Each job stays until the test has seen that the scheduler, with three slots free, starts no other beside it.
    setup = 'echo $SLURM_JOB_NAME >>started; until rm go 2>/dev/null; do sleep 0.1; done; echo "no luck"; exit 1'
    words = [*tiny, "launcher=slurm", "out=out", "launcher.max_running=1", f"launcher.setup={setup}"]
    assert len(ids(command(*words))) == 3
    started = tmp_path / "started"
    for count in range(1, 6):
        cluster.until(lambda: started.exists() and len(started.read_text().split()) >= count)  # noqa: B023
        later = cluster.run("sbatch", "--parsable", "--output=/dev/null", "--wrap=true").strip()
        cluster.until(lambda: later not in cluster.states())  # noqa: B023
        assert list(cluster.states().values()).count("RUNNING") == 1
        if count == 2:
            assert "1 running, 2 pending, 1 failed." in command(*words, "status=true")
        (tmp_path / "go").touch()
    cluster.drain()
    assert ["report" in name for name in started.read_text().split()] == [False] * 4 + [True]
    status = command(*words, "status=true")
    assert "4 failed." in status
    assert status.count("ends: no luck") == 4
    assert re.search(r"Report: failed .*out/slurm/003/report\.log", status)


def test_submitting_again_doubles_nothing(cluster, command, tiny, monkeypatch):
    first, second, report = ids(command(*tiny, *HELD))
    before = cluster.states()
    assert len(before) == 5
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "other")
        assert "Already queued or running: 4 tasks" in command(*tiny, *HELD)
    assert cluster.states() == before

    cluster.run("scancel", f"{first}_1")
    assert "3 pending, 1 missing." in command(*tiny, *HELD, "status=true")
    assert re.findall(r"batch_size=(\d+)", command(*tiny, *HELD, "dry_run=true")) == ["4"]
    third, new_report = ids(command(*tiny, *HELD))
    assert set(cluster.states()) == {f"{first}_0", f"{first}_2", f"{second}_0", f"{third}_0", new_report}
    assert {first, second, third} <= set(re.findall(r"afterany:(\d+)", cluster.field(new_report, "Dependency")))
    assert cluster.field(third, "Dependency") == "(null)"
    assert cluster.field(report, "State") == "CANCELLED"


def test_tasks_that_would_share_runs_take_turns(cluster, command, tiny):
    first, _ = ids(command(*tiny, *HELD, "batch_size=2"))
    other, _ = ids(command(*tiny, *HELD, "batch_size=4"))
    more_seeds, _ = ids(command(*tiny, *HELD, "batch_size=2", "seeds.compare=3"))
    assert cluster.field(other, "Dependency") == "(null)"
    assert re.findall(r"afterany:(\d+)", cluster.field(more_seeds, "Dependency")) == [first]


def test_nothing_else_writes_a_study_with_queued_tasks(cluster, command, tiny):
    command(*tiny, *HELD)
    before = files("out")
    for words in ([*HELD, "overwrite=true"], ["out=out", "overwrite=true"], ["out=out"]):
        with pytest.raises(InputError, match="queued or running") as refusal:
            command(*tiny, *words)
    assert files("out") == before
    cluster.run(*str(refusal.value).rpartition(": ")[2].split())
    assert not cluster.states()


def test_overwrite_discards_once_and_only_for_jobs_that_slurm_takes(cluster, command, tiny):
    words = [*tiny, "batch_size=2"]
    command(*words, "out=out", "launcher.workers=1")
    assert not ids(command(*words, *HELD))
    before = files("out")
    with pytest.raises(InputError, match=r"sbatch failed: .*partition"):
        command(*words, *HELD, "overwrite=true", "launcher.partition=nowhere")
    assert files("out") == before

    command(*words, *HELD, "overwrite=true")
    assert not files("out/arms")
    task.main(["out/slurm/001", "0"])
    written = {path: path.stat().st_mtime_ns for path in files("out/runs")}
    task.main(["out/slurm/001", "0"])
    assert len(files("out/arms")) == 2
    assert {path: path.stat().st_mtime_ns for path in files("out/runs")} == written


@pytest.mark.parametrize(
    "word", ["partition=nowhere", "options.no-such-option=1", "options.constraint=no-such-feature"]
)
def test_a_refusal_is_one_line_and_claims_nothing(cluster, command, tiny, word):
    with pytest.raises(InputError, match=r"^sbatch failed: .*\. Check the launcher's keys\.$"):
        command(*tiny, *HELD, f"launcher.{word}")
    assert "4 missing." in command(*tiny, *HELD, "status=true")
    assert len(ids(command(*tiny, *HELD))) == 3


def test_a_refused_report_can_be_submitted_alone(cluster, command, tiny):
    with pytest.raises(InputError, match="sbatch failed"):
        command(*tiny, *HELD, "launcher.report_options.partition=nowhere")
    (report,) = ids(command(*tiny, *HELD, "launcher.report_options.partition=other"))
    assert cluster.field(report, "Partition") == "other"
    assert len(cluster.states()) == 5


def test_keys_outrank_the_environment_and_keep_their_text(cluster, command, tiny, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "main")
    comment = "a 'b' \"c\" $(d) #e %j \\ \n#SBATCH --nice"
    *_, report = ids(command(*tiny, *HELD, "launcher.partition=other", f"launcher.options.comment={comment}"))
    assert cluster.field(report, "Partition") == "other"
    assert cluster.field(report, "Comment") == comment


@pytest.mark.parametrize("text", ["a b", "it's", '"q" --nice', "$HOME `x`", "#a", "a\\b\\", "a\tb é"])
def test_sbatch_reads_a_script_line_back_as_the_same_text(cluster, text):
    script = Script({"hold": True, "comment": text}, {}, [], ["this"]).text()
    job = subprocess.run(["sbatch", "--parsable"], input=script, text=True, capture_output=True, check=True).stdout
    assert cluster.field(job.strip(), "Comment") == text


def test_a_task_does_the_study_as_it_was_submitted(cluster, command, tiny):
    command(*tiny, *HELD)
    command(*tiny, "out=here", "launcher.workers=1")
    Path("tiny.yaml").write_text("workloads: {other: model=mlp}")
    task.main(["out/slurm/002", "0"])
    done = {path.name for path in files("out/arms")}
    assert len(done) == 2
    assert done < {path.name for path in files("here/arms")}


@pytest.mark.parametrize("edited", ["edited_optimizer.py", "corpus.txt"])
def test_a_task_refuses_data_or_code_that_changed(cluster, command, monkeypatch, tmp_path, edited):
    def forget():  # as a new process would
        for function in (_sources, load_data):
            function.cache_clear()
        identity.look_again()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_optimizer", raising=False)
    Path("edited_optimizer.py").write_text(OPTIMIZER)
    Path("corpus.txt").write_text("the quick brown fox\n" * 200)
    Path("mine.yaml").write_text(
        "workloads: {text: model=gpt model.layers=1 model.width=8 data=text data.path=corpus.txt data.context=8}\n"
        "optimizers: {sgd: optim=sgd, mine: optim=custom optim._target_=edited_optimizer.Mine}\n"
    )
    forget()
    command("study=mine.yaml", *HELD)
    Path(edited).write_text(Path(edited).read_text() + "edit = 1\n" * 9)
    forget()
    with pytest.raises(InputError, match="has changed since the study was submitted"):
        task.main(["out/slurm/001", "0"])
    assert not Path("out/runs").exists()


def test_status_shows_an_upload_that_failed_after_the_page_was_written(cluster, command, tiny):
    setup = 'touch out/report.html; echo "Error: W&B is away."; exit 2'
    command(*tiny, "launcher=slurm", "out=out", "batch_size=2", f"launcher.setup={setup}")
    cluster.drain()
    assert re.search(r"Report: failed .*report\.log", command("out=out", "status=true"))
    later = Path("out/slurm/002/report.log").stat().st_mtime + 1
    os.utime("out/report.html", (later, later))
    assert "Report: out/report.html" in command("out=out", "status=true")


# What an accounting database adds to SLURM's commands, with their own messages. The real ones do the rest.
ACCOUNTING = """#!/bin/bash
program=$(basename "$0") cluster=$SLURM_CLUSTERS jobs=1 words=()
export PATH=${PATH#*:}
unset SLURM_CLUSTERS
for word; do
    case $word in
        --clusters=*) cluster=${word#*=}; continue ;;
        --array=0-*) jobs=$((${word#*0-} + 1)) ;;
    esac
    words+=("$word")
done
[[ $* == *--test-only* ]] || echo "$program $cluster" >>asked
if [[ $program == scontrol && $cluster == *,* ]]; then
    echo "scontrol: fatal: Only one cluster can be used at a time with scontrol" >&2; exit 1
elif [[ $cluster == closed ]]; then
    echo "sbatch: error: invalid partition specified" >&2; exit 1
elif [[ $program == sbatch ]] && (($(squeue --noheader --array | wc -l) + jobs > ${MAX_SUBMIT:-99})); then
    echo "sbatch: error: AssocMaxSubmitJobLimit" >&2; exit 1
fi
exec "$program" "${words[@]}"
"""


@pytest.fixture
def accounting(cluster, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for program in ("sbatch", "squeue", "scontrol", "scancel"):
        (tmp_path / "bin" / program).write_text(ACCOUNTING)
        (tmp_path / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


def test_a_limit_on_queued_jobs_gives_each_task_more_conditions(cluster, accounting, command, tiny, monkeypatch):
    monkeypatch.setenv("MAX_SUBMIT", "1")
    with pytest.raises(InputError, match=r"queue 1 more job \(MaxSubmitJobs\)"):
        command(*tiny, *HELD)
    assert not cluster.states()
    monkeypatch.setenv("MAX_SUBMIT", "2")
    array, report = ids(command(*tiny, *HELD))
    assert set(cluster.states()) == {f"{array}_0", report}
    assert "4 pending." in command(*tiny, *HELD, "status=true")


def test_a_study_stays_on_the_first_of_several_clusters_that_takes_it(cluster, accounting, command, tiny, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "closed,east,west")
    command(*tiny, *HELD, "batch_size=2")
    monkeypatch.setenv("SLURM_CLUSTERS", "west,east")
    assert "to east" in command(*tiny, *HELD)
    monkeypatch.delenv("SLURM_CLUSTERS")
    assert "4 pending." in command("out=out", "status=true")
    asked = set(Path("asked").read_text().splitlines())
    assert asked == {f"{program} east" for program in ("sbatch", "squeue", "scontrol", "scancel")}


def test_variables_that_send_the_tasks_to_gpus_do_not_reach_the_report(cluster, command, tiny, monkeypatch):
    monkeypatch.setenv("SBATCH_CONSTRAINT", "a100")
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    Path("bin").mkdir()  # this cluster has no GPU, so the arrays alone lose those requests
    Path("bin/sbatch").write_text(
        '#!/bin/bash\n[[ $* == *--array* ]] && unset SBATCH_CONSTRAINT SBATCH_GRES\nPATH=${PATH#*:} exec sbatch "$@"'
    )
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    *_, report = ids(command(*tiny, *HELD))
    assert cluster.field(report, "Feature") == "(null)"


def test_a_task_trains_a_users_problem_as_a_local_study_does(cluster, command, plugin):
    plugin(
        "own_problem",
        """
        import torch
        from bench.problem import Problem

        def build(width):
            net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, 3))
            data = (torch.randn(16, 3),)
            return Problem(model=net, train=data, loss=lambda net, batch: (net(batch[0]) - batch[0]).square().mean())

        def probe(at):
            return {"largest": float(at.grad.abs().max())}
        """,
    )
    Path("mine.yaml").write_text(
        "workloads: {own: problem=custom problem._target_=own_problem.build +problem.width=2 batch_size=full}\n"
        "shared: steps=4 probes=light probes.count=2 +probes.extra.mine._target_=own_problem.probe\n"
        "optimizers: {sgd: optim=sgd optim.lr=0.1, adagrad: optim=adagrad optim.lr=0.1}\n"
        "seeds: {tune: 1, compare: 2}\n"
    )
    command("study=mine.yaml", *HELD)
    task.main(["out/slurm/001", "0"])
    command("study=mine.yaml", "out=here", "launcher.workers=1", "device=cpu")
    there, here = ({p.relative_to(o): p.read_bytes() for p in Path(o).rglob("metrics.csv")} for o in ("out", "here"))
    assert there == here
    assert any(b"mine/largest" in table for table in there.values())
    assert "1 done." in command("out=out", "status=true")
