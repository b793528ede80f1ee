"""A fixed set of examples, in batches of any structure whose tensors have one example to a row."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench import signals
from bench.errors import InputError

Batch = Any
MAX_BYTES = 8 * 2**30


def map_tensors(function: Callable[[Tensor], Any], batch: Batch) -> Batch:
    """`batch` with `function` applied to each tensor that has rows. Anything else is passed on as it is."""
    if isinstance(batch, Tensor):
        return function(batch) if batch.dim() else batch
    if isinstance(batch, Mapping):
        return type(batch)({key: map_tensors(function, part) for key, part in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", type(batch))(map_tensors(function, part) for part in batch)
    if dataclasses.is_dataclass(batch):
        mapped = copy.copy(batch)
        vars(mapped).update(map_tensors(function, vars(batch)))
        return mapped
    return batch


def tensors_of(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def with_tensors(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """`batch` with its tensors replaced, in the order of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def size_of(batch: Batch) -> int:
    sizes = {len(tensor) for tensor in tensors_of(batch)}
    if len(sizes) != 1:
        raise InputError(f"A batch needs tensors with one example to a row, but their lengths are {sorted(sizes)}.")
    return sizes.pop()


def take(batch: Batch, rows: int | slice | Tensor) -> Batch:
    return map_tensors(lambda tensor: tensor[rows], batch)


@dataclass(frozen=True)
class Examples:
    """One block of examples, or several where padding gives them different shapes."""

    blocks: tuple[Batch, ...]
    population: float  # size of the training set that they stand for

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError("There are no examples to measure on.")

    @classmethod
    def of(cls, batch: Batch) -> "Examples":
        return cls((batch,), size_of(batch))

    @classmethod
    def collect(cls, batches: Iterable[Batch], population: float | None = None) -> "Examples":
        """Read batches into memory, up to MAX_BYTES."""
        blocks, held = [], 0
        for batch in batches:
            blocks.append(batch)
            held += sum(tensor.nbytes for tensor in tensors_of(batch))
            if held > MAX_BYTES:
                raise InputError(f"The probes hold at most {MAX_BYTES >> 30} GB of examples: pass a smaller examples=.")
        parts = [tensors_of(block) for block in blocks]
        if len({tuple(tensor.shape[1:] for tensor in part) for part in parts}) == 1:
            blocks = [with_tensors(blocks[0], map(torch.cat, zip(*parts, strict=True)))]
        return cls(tuple(blocks), population or sum(map(size_of, blocks)))

    def __len__(self) -> int:
        return sum(map(size_of, self.blocks))

    def chunks(self, size: int) -> Iterator[Batch]:
        for block in self.blocks:
            for start in range(0, size_of(block), size):
                signals.check()
                yield take(block, slice(start, start + size))

    def shuffled(self, count: int | None = None, seed: int = 0) -> "Examples":
        """A random choice without replacement. With one seed, a smaller choice is part of a larger one.

        Blocks are chosen whole, as far as the count allows: crumbs of many blocks would be no minibatches.
        """
        generator = torch.Generator().manual_seed(seed)
        blocks, wanted = [], count or len(self)
        for index in torch.randperm(len(self.blocks), generator=generator).tolist():
            if wanted:
                rows = torch.randperm(size_of(self.blocks[index]), generator=generator)[:wanted]
                blocks.append(take(self.blocks[index], rows))
                wanted -= len(rows)
        return Examples(tuple(blocks), self.population)

    def at_most(self, count: int | None) -> "Examples":
        return self if count is None or count >= len(self) else self.shuffled(count)

    def epoch(self, size: int) -> Iterator[Batch]:
        """Minibatches in a random order, since data sorted by class would skew their statistics.

        A leftover of half the size or less is left out: BatchNorm over two examples would swamp the curvature.
        """
        usual = min(size, max(map(size_of, self.blocks)))
        return (chunk for chunk in self.shuffled().chunks(size) if 2 * size_of(chunk) > usual)

    def minibatches(self, size: int, count: int) -> Iterator[Batch]:
        """`count` batches of the first block, drawn with replacement."""
        for rows in torch.randint(size_of(self.blocks[0]), (count, size), generator=torch.Generator().manual_seed(0)):
            signals.check()
            yield take(self.blocks[0], rows)
