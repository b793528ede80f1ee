"""One single-threaded process on each core: how a study runs on a CPU, and stock Lightning's fastest way to sweep."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from bench.engine.process import keep_freed_memory
from benchmarks.setting import Setting


class Crowd(ExitStack):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting, self.size = setting, torch.get_num_threads()
        context = multiprocessing.get_context("spawn")
        self.together = self.enter_context(context.Manager()).Barrier(self.size)
        self.pool = self.enter_context(ProcessPoolExecutor(self.size, context, _start))

    def step(self, timer: Callable[..., float], *arguments: Any) -> float:
        """Seconds for each step of any run. Each process calls `timer`, which waits for the others with `ready`."""
        runs = [self.pool.submit(timer, self.setting, *arguments, ready=self.together.wait) for _ in range(self.size)]
        return 1 / sum(1 / run.result() for run in runs)


def _start() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
