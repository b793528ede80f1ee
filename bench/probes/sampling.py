"""Take a fixed sample from the user's data, without advancing their loader or their random numbers."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from bench.errors import InputError
from bench.probes.examples import Batch, Examples, size_of, tensors_of
from bench.probes.isolation import own_randomness

CPU = torch.device("cpu")


def sample_of(data: Any, count: int | None) -> Examples:
    """At most `count` examples of a batch, a Dataset, a DataLoader or an iterator of batches."""
    with own_randomness(CPU):
        if isinstance(data, Dataset):
            data = DataLoader(data, batch_size=64)
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            return _from_loader(data, count)
        if isinstance(data, (DataLoader, Iterator)):
            return _from_stream(data, count)
        return Examples.of(data).at_most(count)


def is_augmented(data: Any) -> bool:
    """Whether reading the same examples twice gives different tensors."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if not isinstance(data, (DataLoader, Dataset)) or isinstance(dataset, IterableDataset):
        return False
    loader = data if isinstance(data, DataLoader) else DataLoader(data)
    reads = []
    for seed in (0, 1):
        with own_randomness(CPU, seed):
            reads.append(tensors_of(list(_read(loader, range(min(16, len(dataset)))))))  # type: ignore[arg-type]
    return not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, True) for a, b in zip(*reads, strict=False))


def _from_loader(loader: DataLoader[Any], count: int | None) -> Examples:
    if loader.batch_sampler is None:  # each item is a batch already
        return _from_stream((loader.collate_fn(loader.dataset[i]) for i in _epoch(loader).tolist()), count)
    indices = _epoch(loader)
    chosen = indices[torch.randperm(len(indices))[:count]] if count and count < len(indices) else indices
    return Examples.collect(_read(loader, chosen.tolist()), len(indices))


def _epoch(loader: DataLoader[Any]) -> Tensor:
    """The indices of the training set: a sampler may hold only part of the dataset, or weight it."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning's wrapper for DDP
    if isinstance(sampler, (SequentialSampler, RandomSampler, DistributedSampler)):
        return torch.arange(len(loader.dataset))  # type: ignore[arg-type]
    dataset = loader.dataset
    drawn = copy.deepcopy(sampler, {id(dataset): dataset})
    return torch.cat([torch.as_tensor(item).flatten() for item in drawn or ()]).sort().values


def _read(loader: DataLoader[Any], indices: Sequence[int]) -> Iterable[Batch]:
    if loader.batch_sampler is None:
        return [loader.dataset[index] for index in indices[:1]]
    return DataLoader(loader.dataset, batch_size=loader.batch_size or 64, sampler=indices, collate_fn=loader.collate_fn)


def _from_stream(batches: Iterable[Batch], count: int | None) -> Examples:
    """The first examples of a stream. If it goes on, its size is unknown and is taken as infinite."""
    ended = False

    def leading() -> Iterator[Batch]:
        nonlocal ended
        seen = 0
        for batch in batches:
            if count and seen >= count:
                return
            yield batch
            seen += size_of(batch)
        ended = True

    examples = Examples.collect(leading())
    return Examples(examples.blocks, examples.population if ended else math.inf).at_most(count)


def refuse_streams(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise InputError("The probes cannot sample this training data without advancing it: pass them data=.")
