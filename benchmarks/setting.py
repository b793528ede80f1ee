"""The machine, the workloads, and how a result is timed and shown."""

import multiprocessing
import re
import resource
import shlex
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from bench.config.overrides import configure, single
from bench.config.settings import Settings

Result = TypeVar("Result")

WORKLOADS = {
    "MLP": "model=mlp data=fashion_mnist batch_size=128",
    "CNN": "model=cnn model.channels=[16,32] model.hidden=[64] data=fashion_mnist batch_size=128",
    "GPT": "model=gpt data=shakespeare",
    "digits MLP": "model=mlp model.hidden=[32,32] data=digits",
    "digits CNN": "model=cnn data=digits",
    "ResNet-18": "model=custom model._target_=benchmarks.setting.resnet18 data=cifar10",
    "GPT-10M": "model=gpt model.layers=6 model.width=384 model.heads=6 data=shakespeare data.context=64",
}


def resnet18(spec: object) -> torch.nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


def apart(work: Callable[..., Result], *arguments: Any) -> Result:
    """In a process of its own, forked after the imports, so that its peak memory is its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "bench.launchers.local", "bench.reporting.study_report"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    rival: str = ""
    theirs: float | None = None
    unit: str = "s"
    note: str = ""

    def markdown(self) -> str:
        against = [self._shown(self.theirs), f"{self.theirs / self.ours:.3g}×"] if self.theirs else ["", ""]
        return f"| {' | '.join([self.work, self._shown(self.ours), self.rival, *against, self.note])} |"

    def _shown(self, value: float) -> str:
        scaled = value * {"µs": 1e6, "ms": 1e3}.get(self.unit, 1)
        return f"{scaled:,.0f} {self.unit}" if scaled >= 100 else f"{scaled:.3g} {self.unit}"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    root: str | None
    paths: Mapping[str, str]
    study: Path | None = None
    study_seconds: float | None = None
    only: str = ""  # a regular expression

    def wants(self, work: str) -> bool:
        return re.search(self.only, work) is not None

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def describe(self) -> str:
        name = torch.cuda.get_device_name() if self.gpu else f"CPU, {torch.get_num_threads()} threads"
        return f"{name}, PyTorch {torch.__version__}"

    def words(self, line: str) -> list[str]:
        """A command line, with the device and the local copy of its data."""
        words = shlex.split(line)
        data = next((word.removeprefix("data=") for word in words if word.startswith("data=")), "")
        if data in self.paths:
            words.append(f"data.path={self.paths[data]}")
        elif data == "fashion_mnist" and self.root:
            words.append(f"data.root={self.root}")
        return [*words, f"device={self.device.type}"]

    def settings(self, line: str) -> Settings:
        return Settings.of(configure("train", single(self.words(line))))

    def now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak(self) -> float:
        """The most GB that this process has held, on the GPU if there is one."""
        own = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return (torch.cuda.max_memory_allocated() if self.gpu else own) / 2**30

    def seconds(self, work: Callable[[], object]) -> float:
        began = self.now()
        work()
        return self.now() - began

    def race(self, *works: Callable[[], object], repeats: int = 5) -> list[float]:
        """The median seconds of each, taking turns, after one warm-up."""
        rounds = [[self.seconds(work) for work in works] for _ in range(1 + repeats)][1:]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]
