"""A fixed set of examples, from which a batch of any of them can be made."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from bench import signals
from bench.errors import InputError
from bench.probes.batch import joined, map_parts, rows_in, size_of, take, tensors_of
from bench.probes.isolation import CPU, own_randomness, seed_generators
from bench.problem import Batch

Collate = Callable[[list[Any]], Batch]


@dataclass(frozen=True)
class Table:
    """Examples that are the rows of tensors."""

    columns: Batch
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice | Tensor) -> Table:
        return Table(take(self.columns, rows), len(range(self.size)[rows] if isinstance(rows, slice) else rows))

    def read(self) -> Batch:
        return self.columns

    def as_items(self, collate: Collate | None = None) -> Items:
        """By default, a batch is cut from the tensors as before."""
        if collate:
            return Items(_RowsOf(self.columns), range(self.size), collate)
        return Items(range(self.size), range(self.size), lambda rows: take(self.columns, torch.tensor(rows)))


@dataclass(frozen=True)
class Items:
    """Examples of a map-style dataset. They are read, and collated, each time that a batch is needed."""

    dataset: Any
    keys: Sequence[Any]
    collate: Collate

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Tensor) -> Items:
        return replace(self, keys=self.keys[rows] if isinstance(rows, slice) else [self.keys[r] for r in rows.tolist()])

    def items(self) -> list[Any]:
        if together := getattr(self.dataset, "__getitems__", None):
            return together(list(self.keys))
        return [self.dataset[key] for key in self.keys]

    def read(self) -> Batch:
        return self.collate(self.items())

    def simplified(self) -> Table | Items:
        """PyTorch's own collate function turns the examples of a TensorDataset into rows of its tensors."""
        if type(self.dataset) is not TensorDataset or self.collate is not default_collate:
            return self
        whole = Table(list(self.dataset.tensors), len(self.dataset))
        return whole if self.keys == range(len(whole)) else whole[torch.tensor(self.keys, dtype=torch.int64)]


@dataclass(frozen=True)
class Finished:
    """Examples that came as one batch, which cannot be cut: any choice of its rows is all of it."""

    batch: Batch
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice | Tensor) -> Finished:
        return self

    def read(self) -> Batch:
        return self.batch


Block = Table | Items | Finished


@dataclass(frozen=True)
class Examples:
    """One block of examples, or several where they came as batches of different shapes."""

    blocks: tuple[Block, ...]
    population: float  # size of the training set that they stand for
    arrived: tuple[Finished, ...] = ()  # the batches that `blocks` were cut from, should cutting prove wrong
    caveats: tuple[str, ...] = ()  # why they may be no fair sample

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError("There are no examples to measure on.")

    @classmethod
    def of(cls, data: Any, collate: Collate | None = None) -> Examples:
        """From tensors with one example to a row, alone or in a tuple or a dict, or from a map-style dataset."""
        block = _block_of(data, collate)
        return cls((block,), len(block))

    @classmethod
    def from_batches(cls, batches: Sequence[Batch], batch_size: int, population: float | None = None) -> Examples:
        """From batches that someone else has collated. One that has no rows to count holds `batch_size` examples."""
        sizes = [rows_in(batch) for batch in batches]
        arrived = tuple(Finished(batch, size or batch_size) for batch, size in zip(batches, sizes, strict=True))
        count = sum(map(len, arrived))
        if not batches or None in sizes:
            return cls(arrived, population or count)
        whole = joined(list(batches))
        tables = [Table(each.batch, each.size) for each in arrived] if whole is None else [Table(whole, count)]
        return cls(tuple(tables), population or count, arrived)

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def tensors(self) -> Batch | None:
        """All examples as one batch, if that is how they are held. None for a dataset that is read as needed."""
        return self.blocks[0].columns if len(self.blocks) == 1 and isinstance(self.blocks[0], Table) else None

    def batch(self, indices: Tensor | Sequence[int]) -> Batch:
        """The batch of these examples, which may repeat."""
        return self.blocks[0][torch.as_tensor(indices, dtype=torch.int64)].read()

    @property
    def divisible(self) -> bool:
        return not isinstance(self.blocks[0], Finished)

    def uncut(self) -> Examples:
        """As many examples, in the batches that they came in."""
        return replace(self, blocks=self.arrived, arrived=()).at_most(len(self))

    def pieces(self, size: int) -> Iterator[Block]:
        """All examples in order, at most `size` at a time."""
        for block in self.blocks:
            for start in range(0, len(block), size if self.divisible else len(block)):
                signals.check()
                yield block[start : start + size]

    def shuffled(self, count: int | None = None, seed: int = 0) -> Examples:
        """A random choice without replacement. With one seed, a smaller choice is part of a larger one.

        Blocks are chosen whole, as far as the count allows: crumbs of many blocks would be no minibatches.
        """
        generator = torch.Generator().manual_seed(seed)
        blocks, wanted = [], count or len(self)
        for index in torch.randperm(len(self.blocks), generator=generator).tolist():
            if wanted > 0:
                blocks.append(self.blocks[index][torch.randperm(len(self.blocks[index]), generator=generator)[:wanted]])
                wanted -= len(blocks[-1])
        return replace(self, blocks=tuple(blocks))

    def at_most(self, count: int | None) -> Examples:
        return self if count is None or count >= len(self) else self.shuffled(count)

    def sample(self, count: int) -> Block:
        """Up to `count` examples that make one batch, at random since data is often sorted."""
        return replace(self, blocks=(max(self.blocks, key=len),)).shuffled(count).blocks[0]

    def epoch(self, size: int, whole: bool = False) -> Iterator[Block]:
        """Minibatches in a random order, since data sorted by class would skew their statistics.

        A leftover of half the size or less is left out: BatchNorm over two examples would swamp the curvature.
        With `whole`, any leftover is.
        """
        usual = min(size, max(map(len, self.blocks)))
        return (piece for piece in self.shuffled().pieces(size) if len(piece) >= (usual if whole else usual // 2 + 1))

    def minibatches(self, size: int, count: int) -> Iterator[Block]:
        """`count` batches of the first block, drawn with replacement."""
        for rows in torch.randint(len(self.blocks[0]), (count, size), generator=torch.Generator().manual_seed(0)):
            signals.check()
            yield self.blocks[0][rows]

    def fixed(self) -> Examples:
        """The same examples, each of which now gets the same augmentation whenever it is read."""
        blocks = (replace(b, dataset=_Seeded(b.dataset)) if isinstance(b, Items) else b for b in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def datasets(self) -> list[Any]:
        """The user's objects that reading an example may change, as by drawing from a generator of their own."""
        return [inner for block in self.blocks if isinstance(block, Items) for inner in datasets_in(block.dataset)]


def is_random(read: Callable[[], Batch]) -> bool:
    """Whether reading twice gives different tensors."""
    reads = []
    for seed in (0, 1):
        with own_randomness(CPU, seed):
            reads.append([tensor.to_dense() for tensor in tensors_of(read())])
    return not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, True) for a, b in zip(*reads, strict=False))


def datasets_in(dataset: Any) -> list[Any]:
    """The code and the small attributes of a Dataset, and of every one that it wraps. The large ones are its data."""
    values = [
        value
        for part in getattr(dataset, "__dict__", {}).values()
        for value in (part if type(part) is list and len(part) <= 64 else [part])
    ]
    found: list[Any] = [type(dataset)]
    for value in values:
        if isinstance(value, Dataset):
            found += datasets_in(value)
        elif not isinstance(value, (Tensor, np.ndarray)) and not (isinstance(value, Sized) and len(value) > 64):
            found.append(value)
    return found


def _block_of(data: Any, collate: Collate | None) -> Block:
    if is_batch(data) and not (collate and isinstance(data, list)):
        data = map_parts(
            torch.from_numpy, data, lambda part: isinstance(part, np.ndarray) and part.dtype.kind in "biuf"
        )
        table = Table(data, size_of(data))
        return table.as_items(collate) if collate else table
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise InputError(
            f"The examples must be tensors, or a Dataset with a length and indices, not a {type(data).__name__}."
        )
    if collate is None and hasattr(data, "with_format") and data.format["type"] is None:
        data = data.with_format("torch")  # Hugging Face's gives Python lists, which default_collate would transpose
    return Items(data, range(len(data)), collate or default_collate).simplified()


def is_batch(data: Any) -> bool:
    """Whether `data` holds columns, as (inputs, targets) does, and is no collection of single examples."""
    if isinstance(data, list):  # a long list of like things is a dataset
        kinds = {(type(part), getattr(part, "dtype", None), getattr(part, "shape", ())[1:]) for part in data[:16]}
        return rows_in(data[:16]) is not None and (len(data) <= 4 or len(kinds) > 1)
    is_record = dataclasses.is_dataclass(data) and not hasattr(data, "__getitem__")
    return not isinstance(data, Dataset) and (is_record or isinstance(data, (Tensor, np.ndarray, tuple, Mapping)))


@dataclass(frozen=True)
class _RowsOf:
    columns: Batch

    def __getitem__(self, row: int) -> Batch:
        return take(self.columns, row)


@dataclass(frozen=True)
class _Seeded:
    dataset: Any

    def __getitem__(self, key: Any) -> Any:
        seed_generators(CPU, zlib.crc32(repr(key).encode()))
        return self.dataset[key]
