import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from bench import study

ROOT = Path(__file__).parents[2]
PATIENCE = 1800  # seconds; only a hang ever waits this long


class Cluster:
    """The tests' own view of the queue, which shares no code with the launcher's."""

    def run(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def states(self):
        lines = self.run("squeue", "--noheader", "--array", "--format=%i %T").splitlines()
        return dict(line.split() for line in lines)

    def field(self, job, name):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:").removesuffix("\n")

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.run("squeue", "--states=all")
            time.sleep(0.1)

    def drain(self):
        self.until(lambda: not self.states())


@pytest.fixture(scope="session")
def slurm_conf():
    if not (shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin") and os.geteuid() == 0):
        pytest.skip("The test cluster needs root, and the packages slurm-wlm and munge.")
    script = ROOT / "slurm" / "test-cluster.sh"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # munge refuses pytest's private folders
        try:
            with tempfile.TemporaryFile("w+") as log:  # the daemons would keep a pipe open
                environment = os.environ | {"MAX_ARRAY_SIZE": "3"}
                if subprocess.run([script, "start", folder], env=environment, stdout=log, stderr=log).returncode:
                    log.seek(0)
                    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
                    give_up(f"The test cluster did not start: {log.read()}")
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([script, "stop", folder], check=True)


@pytest.fixture(autouse=True)
def _away_from_any_real_cluster(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "empty.conf").write_text("NoSuchKey=1\n")  # SLURM's commands stop at this, before they connect
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "empty.conf"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cluster(slurm_conf, monkeypatch, _away_from_any_real_cluster):
    """An empty cluster of four slots, whose arrays hold three tasks."""
    monkeypatch.setenv("SLURM_CONF", slurm_conf)
    cluster = Cluster()
    yield cluster
    cluster.run("scancel", "--me")
    cluster.drain()


@pytest.fixture
def command(capsys):
    """Runs bench.study in this process, and returns what it printed."""

    def run(*words):
        capsys.readouterr()
        study.main([str(word) for word in words])
        return capsys.readouterr().out

    return run


@pytest.fixture
def tiny(tmp_path):
    """The words of a study with four conditions that take a moment each."""
    (tmp_path / "tiny.yaml").write_text(
        "workloads:\n"
        "  line: model=linear data=digits data.subset=64 steps=4 probes=light probes.count=2 batch_size=2,4,8,16\n"
        "optimizers: {sgd: optim=sgd optim.lr=0.1, adagrad: optim=adagrad optim.lr=0.1}\n"
        "seeds: {tune: 1, compare: 2}\n"
    )
    return [f"study={tmp_path / 'tiny.yaml'}", "device=cpu"]
