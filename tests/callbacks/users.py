"""A stranger's LightningModule, written with no thought of the probes."""

import lightning.pytorch
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.callbacks import Curvature, GradientDensity, GradientNoise

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


def classification(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


class Training:
    def __init__(self, net, loss=classification):
        super().__init__()
        self.net, self.criterion, self.calls = net, loss, 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.criterion(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Module(Training, pytorch_lightning.LightningModule):
    pass


class UnifiedModule(Training, lightning.pytorch.LightningModule):
    pass


class Rows(pytorch_lightning.loggers.Logger):
    """A logger that keeps each call."""

    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def points(count=32):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs.sum(1) > 0).long()


def loader(batch_size=8, **options):
    return DataLoader(TensorDataset(*points()), batch_size, **options)


def probes(loss=classification, every=2, **options):
    return [GradientNoise(loss, every, **options), GradientDensity(every=every), Curvature(every=every)]


def fit(module, data, callbacks, steps=4, package=pytorch_lightning, resume=None, **options):
    options = QUIET | {"accelerator": "cpu", "devices": 1} | options
    trainer = package.Trainer(max_steps=steps, callbacks=list(callbacks), **options)
    trainer.fit(module, data, ckpt_path=resume)
    return trainer
