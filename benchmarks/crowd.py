"""A sweep at its best in stock Lightning on a CPU: one process on each core, each with a run of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch

from bench.engine.process import keep_freed_memory
from benchmarks.setting import Setting
from benchmarks.stock import Setup, workload_step


class Crowd(ExitStack):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting, self.size = setting, torch.get_num_threads()
        context = multiprocessing.get_context("spawn")
        self.together = self.enter_context(context.Manager()).Barrier(self.size)
        self.pool = self.enter_context(ProcessPoolExecutor(self.size, context, _start))

    def step(self, name: str, setup: Setup, steps: int) -> float:
        """Seconds for each step of any run."""
        arguments = self.setting, name, setup, steps, True, self.together.wait
        runs = [self.pool.submit(workload_step, *arguments) for _ in range(self.size)]
        return 1 / sum(1 / run.result() for run in runs)


def _start() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
