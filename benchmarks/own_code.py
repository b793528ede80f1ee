"""A sweep with someone else's optimizer, other numbers or dropout, beside one of ours. Its trial is timed too."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.config.settings import Machine
from bench.engine.execution import execute
from bench.engine.plan import Job
from bench.results.run_folder import RunFolder
from benchmarks.setting import Row, Setting

MEMBERS, STEPS = 16, 1000
WORKLOAD = f"model=mlp data=digits steps={STEPS} probes=off probes.count=1"
OURS = "optim=adam"
OTHERS = {
    "torch.optim.NAdam": "optim=custom optim._target_=torch.optim.NAdam",
    "pytorch_optimizer.Lion": "optim=custom optim._target_=pytorch_optimizer.Lion",
    "schedulefree.AdamWScheduleFree": "optim=custom optim._target_=schedulefree.AdamWScheduleFree",
    "prodigyopt.Prodigy": "optim=custom optim._target_=prodigyopt.Prodigy",
    "optim=adamw, each with its own weight decay": "optim=adamw optim.weight_decay={lr}",
    "optim=adam with dropout": f"{OURS} model.dropout=0.1",
}


def rows(setting: Setting) -> Iterator[Row]:
    numbers, routes = itertools.count(), {}
    rates = [0.003 * 2 ** (-index / 4) for index in range(MEMBERS)]
    runs = {
        words: [setting.settings(f"{WORKLOAD} {words.format(lr=lr)} optim.lr={lr}") for lr in rates]
        for words in (OURS, *OTHERS.values())
    }

    def sweep(root: Path, words: str) -> None:
        jobs = [Job(run, RunFolder(root / str(next(numbers)))) for run in runs[words]]
        execute(jobs, Machine())
        routes[words] = jobs[0].folder.summary()["route"]

    with tempfile.TemporaryDirectory() as name:
        sweeps = [partial(sweep, Path(name), words) for words in (OURS, *OTHERS.values())]
        ours, *times = (seconds / (MEMBERS * STEPS) for seconds in setting.race(*sweeps, repeats=3))
    for (label, words), seconds in zip(OTHERS.items(), times, strict=True):
        note = f"{seconds / ours:.2f} times as long; {routes[words]['training']}, {routes[words]['update']}"
        yield Row(f"{MEMBERS} step sizes, MLP on digits, {label}", seconds, OURS, ours, "µs", note)
