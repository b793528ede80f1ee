"""What kind of function F is, and what follows from that for the way to run it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from bench.machine import memory_budget
from bench.probes.examples import Block
from bench.probes.fast.kernels import CHANNELS_LAST, Replacements, Replacing
from bench.probes.fast.threads import Workers
from bench.problem import Batch

if TYPE_CHECKING:
    from bench.probes.objective import Objective

SAMPLE = 7  # examples to try a shortcut on: prime, so that no other axis is mistaken for a multiple of the batch
MOST_IN_A_PASS = 8192  # examples to try it on next, since it may fail only on rare ones
LARGE = 2**20  # parameters, with which each operation keeps all cores busy, and each copy of the weights costs much
LANE_BYTES = 2**22  # of activations: with fewer, a lane's time goes to Python, which runs one thread at a time
SHARED_CHUNKS = 3  # workspaces: cores that share an operation wait less if it is large
PLAIN_KERNELS = {"channels_last": False, "threaded": False, "products": False}

BY_MINIBATCH = "F is the mean minibatch loss, and σ is the spread of minibatch gradients"
BATCH_NORM = f"BatchNorm in training mode: {BY_MINIBATCH}"
COUPLED = f"The loss is not a mean over examples: {BY_MINIBATCH}"
UNCUT = f"The examples came in batches that cannot be cut: {BY_MINIBATCH}"
RANDOM = f"The model is random, and has no mode that is not: with one fixed set of draws, {BY_MINIBATCH}"
UNEVEN = "Examples count unequally: F is the mean over all counted labels, and σ is an estimate (see noise/error)"
DROPOUT = "Dropout or other randomness: F is the loss in evaluation mode, and σ leaves that randomness out"
MODES = "Training mode changes the model's state and its loss: F is the loss in evaluation mode"
STATEFUL = "Each call changes the model's state and its loss: F is the loss of its next call, and σ leaves that out"
HIDDEN = "The model holds a generator, which cannot be rewound: F is the loss in evaluation mode, which may advance it"
AUGMENTED = "Augmentation: F is the loss on fixed examples, and σ leaves the augmentation out"
RECTIFIER = "A rectifier or max-pooling: F is not smooth, and L describes only the present linear piece"


def workspace(device: torch.device) -> int:
    """Bytes of activations to work on at once: few enough for a CPU's cache, enough to fill a GPU's free memory."""
    if device.type != "cuda":
        return 2**24  # sizes affect the rounding, and a CPU's results must not depend on its load
    return min(torch.cuda.get_device_properties(device).total_memory // 64, memory_budget(device) // 8)


def most_in_a_trial(objective: Objective) -> int:
    """Examples in a first trial of the model: 256 up to a million parameters, and 3 from 67 million on."""
    return max(3, min(256, 256 * LARGE // objective.layout.dimension))


@dataclass(frozen=True)
class Traits:
    """`bench.probes.examination` finds these by running the model."""

    example_bytes: int = 0  # kept for the backward pass, for each example; 0 until the objective is examined
    caveats: tuple[str, ...] = ()

    # What F is.
    coupled: bool = False  # an example's loss depends on the rest of its batch
    rigid: bool = False  # it takes batches of the training size alone
    uneven: bool = False  # some examples count more than others
    training: bool = False  # the user's own layers stay in training mode
    random: bool = False  # it draws random numbers, even in the mode that it is probed in

    # How it must be run.
    direct: bool = False  # on the module's real parameters, since copies of them give another gradient
    recomputes: bool = False  # its backward pass runs layers again
    differentiates: bool = False  # its forward pass takes a gradient, so it cannot run under no_grad
    stateful: bool = False  # it changes its state, which is put back after every chunk
    writes: bool = True  # it writes to its weights, so that every chunk needs copies of its own
    widened: bool = False  # it casts to a lower precision, or lives on a device without float64
    precise: bool = True  # it bears its loss being taken in float64
    tabular: bool = True  # a batch has one example to a row, and is the same whenever it is read
    doubles: bool = False  # it fails on a batch of one

    # How it runs fastest on a CPU.
    channels_last: bool = False  # with images in the layout that a CPU prefers
    threaded: bool = False  # with several backward passes at once
    products: bool = False  # with the matrix products of `bench.probes.fast.matrices`

    @property
    def ordinary(self) -> bool:
        """Whether F is simply the mean of the loss over `chunks`, at copies of the weights, in evaluation mode."""
        needs = self.uneven, self.training, self.random, self.direct, self.stateful, self.widened, self.doubles
        return (
            self.precise and self.tabular and not (any(needs) or self.rigid or self.recomputes or self.differentiates)
        )

    @property
    def lasting(self) -> dict[str, bool]:
        """What only a trial on all examples may show."""
        return {"coupled": self.coupled, "uneven": self.uneven, "direct": self.direct}

    def kernels(self, products: Replacements | None = None) -> AbstractContextManager[Any]:
        """The context in which the model runs fastest. `products` are those that suit the caller's kind of pass."""
        chosen = {**(CHANNELS_LAST if self.channels_last else {}), **(products if products and self.products else {})}
        return Replacing(chosen) if chosen else nullcontext()

    def chunk_size(self, objective: Objective, copies: float = 1) -> int:
        """Examples to run at once, where each needs `copies` times the memory of a gradient."""
        if self.coupled:
            return objective.micro_batch
        # A chunk reads all weights, so it should bring at least as many bytes of its own.
        room = max(workspace(objective.device), 4 * objective.layout.dimension * objective.dtype.itemsize)
        return max(1, int(room / (self.example_bytes * copies)))

    def pieces(self, objective: Objective, size: int | None = None, copies: float = 1) -> Iterator[Block]:
        """The pieces whose mean loss is F. By default they suit one pass in which all cores share each operation."""
        if self.coupled:
            return objective.examples.epoch(objective.micro_batch, self.rigid)
        larger = SHARED_CHUNKS if objective.device.type == "cpu" else 1
        return objective.examples.pieces(size or self.chunk_size(objective, copies / larger))

    def chunks(self, objective: Objective, copies: float = 1) -> Iterator[Batch]:
        return (objective.read(piece).batch for piece in self.pieces(objective, copies=copies))

    def lanes(self, objective: Objective) -> Workers:
        """For the backward passes of chunks."""
        count = len(objective.examples)
        pieces = min(count * self.example_bytes // LANE_BYTES, count // (objective.micro_batch if self.coupled else 1))
        return Workers.of(pieces if self.threaded else 1, objective.device)
