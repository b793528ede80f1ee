"""Find out what kind of function F is, by running it on a few examples."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.probes.examples import Batch, size_of, take
from bench.probes.isolation import generator_states
from bench.probes.kernels import CHANNELS_LAST, Replacing
from bench.probes.objective import Objective
from bench.probes.threads import Lanes

SAMPLE = 7  # prime, so that no other axis is mistaken for a multiple of the batch
COUPLING_SAMPLE = 32
LANE_BYTES = 2**22  # of activations: with fewer, a lane's time goes to Python, which runs one thread at a time
KINKS = (
    "relu",
    "rrelu",
    "prelu",
    "leaky_relu",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "max_pool",
    "adaptive_max_pool",
)

BATCH_NORM = "BatchNorm in training mode: F is the mean minibatch loss, and σ is the spread of minibatch gradients"
COUPLED = (
    "The loss is not a mean over examples: F is the mean minibatch loss, and σ is the spread of minibatch gradients"
)
UNEVEN = "Examples count unequally: F is the mean over all counted labels, and σ is the spread of minibatch gradients"
DROPOUT = "Dropout or other randomness: F is the loss in evaluation mode, and σ leaves that randomness out"
MODES = "The model computes another loss in training mode: F is the loss in evaluation mode"
AUGMENTED = "Augmentation: F is the loss on fixed examples, and σ leaves the augmentation out"
RECTIFIER = "A rectifier or max-pooling: F is not smooth, and L describes only the present linear piece"


def workspace(device: torch.device) -> int:
    """Bytes of activations to work on at once: few enough for a CPU's cache, enough to fill a GPU."""
    return torch.cuda.get_device_properties(device).total_memory // 64 if device.type == "cuda" else 2**24


@dataclass(frozen=True)
class Survey:
    """What the probes need to know before they choose a route."""

    example_bytes: int  # kept for the backward pass, for each example
    coupled: bool  # whether an example's loss depends on the rest of its batch
    random: bool  # whether training draws random numbers
    recomputes: bool  # whether a backward pass runs layers again, on the module's own weights and no others
    channels_last: bool  # whether it gives the same gradient with images in the layout that a CPU prefers
    caveats: tuple[str, ...]

    def kernels(self) -> AbstractContextManager[Any]:
        """The context in which the model runs fastest."""
        return Replacing(CHANNELS_LAST) if self.channels_last else nullcontext()

    def chunk_size(self, objective: Objective, copies: float = 1) -> int:
        """Examples to run at once, where each needs `copies` times the memory of a gradient."""
        if self.coupled:
            return objective.micro_batch
        # A chunk reads all weights, so it should bring at least as many bytes of its own.
        room = max(workspace(objective.device), 4 * objective.layout.dimension * objective.dtype.itemsize)
        return max(1, int(room / (self.example_bytes * copies)))

    def chunks(self, objective: Objective, copies: float = 1) -> Iterator[Batch]:
        """The chunks whose mean loss is F."""
        return self.chunks_of(objective, self.chunk_size(objective, copies))

    def chunks_of(self, objective: Objective, size: int) -> Iterator[Batch]:
        if self.coupled:
            return map(objective.place, objective.examples.epoch(objective.micro_batch))
        return objective.chunks(size)

    def lanes(self, objective: Objective) -> Lanes:
        """For the backward passes of chunks. A large model's operations keep all cores busy by themselves."""
        count, weights = len(objective.examples), objective.layout.dimension * objective.dtype.itemsize
        if self.recomputes or 4 * weights > workspace(objective.device):
            return Lanes.of(1, objective.device)
        pieces = min(count * self.example_bytes // LANE_BYTES, count // (objective.micro_batch if self.coupled else 1))
        return Lanes.of(pieces, objective.device)


class Calls(TorchFunctionMode):
    """Note the name of each torch function that runs, and whether any runs under activation checkpointing."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.checkpointed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        self.checkpointed = self.checkpointed or "torch.utils.checkpoint" in callers
        return func(*args, **(kwargs or {}))


def survey(objective: Objective, augmented: bool = False) -> Survey:
    """Call this outside `objective.isolated()`: it needs to see the model in the mode that it trains in."""
    batch = objective.sample(SAMPLE)
    training, calls = Calls(), Calls()
    random, differs = _in_training_mode(objective, batch, training)
    with objective.isolated():
        example_bytes = _example_bytes(objective, batch, calls)
        coupled = objective.batch_statistics or not _is_mean_over_examples(objective)
        recomputes = training.checkpointed or calls.checkpointed
        convolves = objective.device.type == "cpu" and "conv2d" in calls.names
        channels_last = convolves and not recomputes and _takes_channels_last(objective, batch)
    found = {
        BATCH_NORM if objective.batch_statistics else COUPLED: coupled,
        DROPOUT if random else MODES: random or differs,
        RECTIFIER: any(name.startswith(KINKS) for name in calls.names),
        AUGMENTED: augmented,
    }
    caveats = tuple(caveat for caveat in found if found[caveat])
    return Survey(example_bytes, coupled, random, recomputes, channels_last, caveats)


def _in_training_mode(objective: Objective, batch: Batch, calls: Calls) -> tuple[bool, bool]:
    """Whether the model then draws random numbers, and whether its loss is then another."""
    modes = {layer: layer.training for layer in objective.function.module.modules()}
    with objective.isolated():  # with gradients on, since some models checkpoint only then
        probed = objective.evaluate(objective.weights, batch).loss
        for layer, training in modes.items():
            layer.training = training
        before = generator_states(objective.device)
        spare = {name: tensor.clone() for name, tensor in objective.constants.items()}  # training may write to them
        trained = replace(objective, constants=spare).evaluate(objective.leaves(), batch, calls).loss
        return before != generator_states(objective.device), not torch.allclose(probed, trained, 1e-3, equal_nan=True)


def _example_bytes(objective: Objective, batch: Batch, calls: Calls) -> int:
    fixed = {t.untyped_storage().data_ptr() for t in (*objective.weights.values(), *objective.constants.values())}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.untyped_storage().data_ptr() not in fixed:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective.evaluate(objective.leaves(), batch, calls)
    return max(64, sum(saved.values()) // size_of(batch))


def _is_mean_over_examples(objective: Objective) -> bool:
    """Whether a batch's loss and gradient are the weighted means of those of two unequal parts of it.

    The loss alone would not tell: at the start, every example may have the same.
    """
    batch, leaves = objective.sample(min(max(SAMPLE, objective.micro_batch), COUPLING_SAMPLE)), objective.leaves()
    if size_of(batch) == 1:
        return True
    losses, gradients = [], []
    for rows in (slice(None), slice(1), slice(1, None)):
        result = objective.evaluate(leaves, take(batch, rows))
        gradient = objective.layout.join(objective.differentiate(result.loss, leaves))
        losses.append(result.loss.detach().double().nan_to_num() * result.masses.sum())
        gradients.append(gradient.nan_to_num() * float(result.masses.sum()))
    # Rounding can move an example across a rectifier's kink, which the gradient feels and the loss does not.
    return _adds_up(losses, 1e-4) and _adds_up(gradients, 3e-3)


def _takes_channels_last(objective: Objective, batch: Batch) -> bool:
    def gradient(kernels: Replacing | None) -> Tensor:
        leaves = objective.leaves()
        return objective.layout.join(objective.differentiate(objective.evaluate(leaves, batch, kernels).loss, leaves))

    usual = gradient(None)
    try:
        return bool((gradient(Replacing(CHANNELS_LAST)) - usual).norm() <= 1e-3 * usual.norm())
    except RuntimeError:  # as from x.view(len(x), -1)
        return False


def _adds_up(terms: Sequence[Tensor], tolerance: float) -> bool:
    whole, first, rest = terms
    return not (first + rest - whole).norm() > tolerance * (first.norm() + rest.norm()) + 1e-10
