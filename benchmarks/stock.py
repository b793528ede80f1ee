"""The rival: a model in stock Lightning, with everything that can be switched off switched off."""

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from bench.engine.assembly import build_task
from bench.engine.supervised import mean_loss
from bench.engine.task import Task
from benchmarks.setting import WORKLOADS, Setting

WARM_UP = 5


@dataclass(frozen=True)
class Optimizer:
    """One that we and the rival both run."""

    words: str  # that choose it in our commands
    target: str
    lr: float
    options: Mapping[str, Any] = field(default_factory=dict)


OPTIMIZERS = {
    "AdaGrad": Optimizer("optim=adagrad", "torch.optim.Adagrad", 0.01, {"eps": 1e-8}),
    "Lion": Optimizer("optim=custom optim._target_=pytorch_optimizer.Lion", "pytorch_optimizer.Lion", 3e-4),
    "NAdam": Optimizer("optim=custom optim._target_=torch.optim.NAdam", "torch.optim.NAdam", 1e-3),
}


@dataclass(frozen=True)
class Setup:
    """What a user of stock Lightning can choose for speed. AdaGrad is fused on a CPU, whatever `foreach` is."""

    optimizer: str = "AdaGrad"
    foreach: bool = True
    channels_last: bool = False


def setups(setting: Setting, model: str, optimizer: str) -> list[Setup]:
    loops = (True,) if optimizer == "AdaGrad" or setting.gpu else (True, False)
    layouts = (False, True) if "CNN" in model else (False,)
    return [Setup(optimizer, foreach, layout) for foreach in loops for layout in layouts]


class Stock(LightningModule):
    def __init__(self, model: nn.Module, setup: Setup | None = None) -> None:
        super().__init__()
        self.chosen = setup or Setup()
        self.model = model.to(memory_format=torch.channels_last) if self.chosen.channels_last else model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return mean_loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer, fused = (
            OPTIMIZERS[self.chosen.optimizer],
            self.chosen.optimizer == "AdaGrad" and self.device.type == "cpu",
        )
        speed = {"fused": True} if fused else {"foreach": self.chosen.foreach}
        return resolve_name(optimizer.target)(self.parameters(), lr=optimizer.lr, **optimizer.options, **speed)


class Pace(Callback):
    """Seconds for each optimizer step after the first `skip` Lightning steps."""

    def __init__(self, setting: Setting, skip: int, steps: Callable[[Trainer], int]) -> None:
        self.setting, self.skip, self.steps = setting, skip, steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.warm, self.warm_steps = self.setting.now(), self.steps(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, _: Any, __: Any, index: int) -> None:
        if index == self.skip - 1:
            self.warm, self.warm_steps = self.setting.now(), self.steps(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = (self.setting.now() - self.warm) / (self.steps(trainer) - self.warm_steps)


def fit(
    setting: Setting, module: LightningModule, callbacks: Sequence[Callback], batches: Iterable[Any] | None
) -> None:
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = Trainer(
            accelerator=setting.device.type, devices=1, max_epochs=1, barebones=True, callbacks=[*callbacks]
        )
        trainer.fit(module, batches)


def loader(setting: Setting, task: Task, steps: int) -> DataLoader[Any]:
    examples = TensorDataset(*(tensor.cpu() for tensor in task.problem.train))
    sampler = RandomSampler(examples, replacement=True, num_samples=steps * task.batches.size)
    return DataLoader(examples, task.batches.size, sampler=sampler, pin_memory=setting.gpu)


def stock_step(setting: Setting, task: Task, steps: int, resident: bool, setup: Setup | None = None) -> float:
    """Seconds for each step. `resident` replaces the DataLoader by batches gathered on the device, as ours are."""
    pace, total = Pace(setting, WARM_UP, lambda trainer: trainer.global_step), WARM_UP + steps
    batches = task.batches.between(0, total) if resident else loader(setting, task, total)
    fit(setting, Stock(task.model, setup), [pace], batches)
    return pace.step


def workload_step(
    setting: Setting, name: str, setup: Setup, steps: int, resident: bool, ready: Callable[[], object] = object
) -> float:
    """`stock_step` for a new model. It calls `ready` just before it trains."""
    task = build_task(setting.settings(WORKLOADS[name]), setting.device)
    ready()
    return stock_step(setting, task, steps, resident, setup)
