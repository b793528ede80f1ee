"""What is trained and measured: a model, its examples, its loss and its scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from bench.errors import InputError

Batch = Any
Loss = Callable[[Any, Batch], Tensor]  # (model, batch) to the batch's mean loss
Scores = Callable[[Any, Batch], Mapping[str, Tensor | float]]  # (model, batch) to the batch's mean of each score
SPLITS = ("train", "test", "validation")


def one_number(loss: Any) -> Tensor:
    """What a loss function returned, if it is a mean."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError("The loss function must return one number, as a tensor: the mean over the batch.")
    return loss


class Hooks:
    """What else a training loop does at each step, as a LightningModule's hooks may ask. By default nothing."""

    reason: str | None = None  # why they must be called, if they must: such a problem trains on the plain route

    def start(self, steps: int, steps_per_epoch: int) -> None: ...

    def before_step(self, step: int, batch: Batch, optimizers: Sequence[Optimizer]) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def after_step(self, step: int, batch: Batch) -> None: ...


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise the mean of `loss` over `train`, in the trainable parameters of `model`.

    Args:
        train: tensors with one example to a row, alone or in a tuple or a dict; or any map-style Dataset, whose
            examples are read when they are needed.
        loss: `loss(model, batch)` returns the batch's mean loss.
        test: held-out examples in the same form. They are scored in evaluation mode.
        validation: the same, for tuning.
        collate: makes a batch from a list of a Dataset's examples. By default PyTorch's `default_collate`.
        scores: `scores(model, batch)` returns named figures of the batch. `mae` is logged as `test/mae`.
    """

    model: nn.Module
    train: Any
    loss: Loss
    test: Any = None
    validation: Any = None
    collate: Callable[[list[Any]], Batch] | None = None
    scores: Scores | None = None
    hooks: Hooks = field(default_factory=Hooks, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"A Problem's model must be a torch.nn.Module, and this is a {type(self.model).__name__}.")
        for name, takes in (
            ("loss", "(model, batch)"),
            ("scores", "(model, batch)"),
            ("collate", "a list of examples"),
        ):
            if not callable(value := getattr(self, name)) and (value is not None or name == "loss"):
                raise InputError(f"A Problem's {name} must be a function of {takes}.")
        for name in SPLITS:
            if isinstance(getattr(self, name), DataLoader):
                raise InputError(
                    f"A Problem's {name} is a DataLoader. Give its dataset, and its collate_fn as collate."
                )

    @classmethod
    def from_lightning(cls, module: Any, data: Any = None, scores: Scores | None = None) -> "Problem":
        """A LightningModule with its DataModule or DataLoader. The loss is that of its `training_step`."""
        from bench.engine.lightning import problem_of

        return problem_of(module, data, scores)
