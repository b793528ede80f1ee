import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds. Only a hang ever uses it up


class Command:
    """A command in a session of its own, as a terminal or SLURM would start it."""

    def __init__(self, pid, poll, log):
        self.pid, self.poll, self.log, self.status = pid, poll, log, None

    @property
    def errors(self):
        """What it wrote to stderr, but for progress."""
        lines = (self.log / "stderr").read_text().splitlines()
        return [line for line in lines if line.strip() and " 0:0" not in line and not line.startswith("Finished ")]

    def ended(self):
        self.status = self.poll() if self.status is None else self.status
        return self.status is not None

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert time.monotonic() < deadline, f"It hangs: {self.errors}"
            time.sleep(0.02)
        return found

    def reach(self, condition):
        self.until(lambda: condition() or self.ended())
        assert not self.ended(), f"It ended too soon, with {self.status}: {self.errors}"

    def halted(self, processes=1):
        """Wait for its moment. Gives each halted process's stack, by its id."""
        self.reach(lambda: len(list(self.log.glob("*.halted"))) == processes)
        return {int(path.stem): json.loads(path.read_text()) for path in self.log.glob("*.halted")}

    def family(self):
        """The living processes of its session, with or without a parent."""
        found = []
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(psutil.Process(pid))
        return found

    def wait(self):
        """Its exit status, once no process of its own is left."""
        self.until(self.ended)
        self.until(lambda: not self.family())
        return self.status

    def finish(self):
        assert (self.wait(), self.errors) == (0, [])

    def send(self, number, group=False):
        (os.killpg if group else os.kill)(self.pid, number)

    def expect_stop(self, number):
        if number == signal.SIGKILL:
            assert self.wait() == -number
        else:
            line = f"Stopped by {number.name}. Run the same command to continue."
            assert (self.wait(), self.errors) == (128 + number, [line])


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """`start("train", words)` forks the command, and with `fresh` runs `python -m`.

    `moment` is a function's name, a visit to it and a number of calls within it: see nursery.py.
    """
    if sys.platform != "linux":
        pytest.skip("needs Linux, to fork a process that has imported torch")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "200", "CUDA_VISIBLE_DEVICES": ""}
    logs, counter, commands = tmp_path_factory.mktemp("logs"), itertools.count(), []
    options = {"env": environment, "cwd": logs, "text": True, "start_new_session": True}
    script = [sys.executable, Path(__file__).with_name("nursery.py")]

    def ask(request):
        print(json.dumps(request), file=nursery.stdin, flush=True)
        return json.loads(nursery.stdout.readline())

    def start(command, words, moment=None, *, in_workers=False, file_limit=None, fresh=False):
        (log := logs / str(next(counter))).mkdir()
        with (log / "stdout").open("w") as stdout, (log / "stderr").open("w") as stderr:
            if fresh:
                line = [sys.executable, "-m", f"bench.{command}", *words]
                process = subprocess.Popen(line, stdout=stdout, stderr=stderr, **options)
                pid, poll = process.pid, process.poll
            else:
                request = {"command": command, "words": words, "log": str(log), "moment": moment}
                pid = ask(request | {"in_workers": in_workers, "file_limit": file_limit})
                poll = lambda: ask(pid)  # noqa: E731
        commands.append(Command(pid, poll, log))
        return commands[-1]

    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as nursery:
        yield start
        for command in commands:
            if command.status is None or command.family():  # after a failure
                with suppress(ProcessLookupError):
                    command.send(signal.SIGKILL, group=True)


@pytest.fixture(scope="session")
def results():
    """The bytes of every table, vector and checkpoint under a folder, and its summaries. Timings are left out."""

    def read(folder):
        kinds = (".csv", ".safetensors", ".pt", ".yaml", ".partial")
        found = {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in kinds}
        for path in (*folder.rglob("summary.json"), *folder.glob("verdict.json")):
            found[path] = json.loads(path.read_bytes()) | {"seconds_per_step": None}
        for path in folder.rglob("ranking.csv"):
            found[path] = pd.read_csv(path, dtype=str).drop(columns="seconds_per_step").to_csv()
        assert found
        return {path.relative_to(folder).as_posix(): content for path, content in found.items()}

    return read
