"""A user's own code, on which nothing was tuned: a gated residual network that regresses, and a fine-tuning."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from bench.probes import Snapshot
from bench.problem import Problem

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32


class Regressor(LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry, self.head = nn.Linear(24, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU()) for _ in range(2)
        )

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        features = self.entry(batch[0])
        for block in self.blocks:
            features = features + block(features)
        return F.smooth_l1_loss(self.head(features), batch[1])

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.01)


def examples(width: int) -> tuple[Tensor, Tensor]:
    """32 for each unit of width."""
    inputs = torch.randn(32 * width, 24, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, :4].prod(1, keepdim=True) + inputs[:, 4:5]).tanh()


def batches(width: int, steps: int | None = None) -> DataLoader[Any]:
    data = TensorDataset(*examples(width))
    return DataLoader(data, BATCH, sampler=torch.utils.data.RandomSampler(data, True, steps and steps * BATCH))


def problem(width: int) -> Problem:
    return Problem(Regressor(width), examples(width), Regressor.loss)


def from_lightning(width: int) -> Problem:
    return Problem.from_lightning(Regressor(width), DataLoader(TensorDataset(*examples(width)), BATCH))


def along(at: Snapshot) -> dict[str, float]:
    return {"along_gradient": float(at.grad @ at.hessian(at.grad))}


def fine_tune(sentences: int, probed: bool, out: Path) -> None:
    """Four steps of Hugging Face's Trainer on MiniLM, with sentences of 4 to 24 tokens. Two of them are measured."""
    import transformers

    from bench.callbacks.huggingface import Probes

    transformers.logging.set_verbosity_error()
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": draw(1000, 9000, (4 + n % 21,)).tolist(), "labels": n % 2} for n in range(sentences)]
    transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(MINILM),
        transformers.TrainingArguments(str(out), max_steps=4, save_strategy="no", report_to="none"),
        transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(MINILM)),
        data,
        callbacks=[Probes()] if probed else [],
    ).train()
