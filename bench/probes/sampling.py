"""Take a fixed sample from the user's data, without advancing their loader or their random numbers."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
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
    loader = DataLoader(data) if isinstance(data, Dataset) else data
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    with own_randomness(CPU):
        keys = _epoch(loader)[0][:16]
    return is_random(lambda: list(_read(loader, keys)), CPU)


def is_random(read: Callable[[], Batch], device: torch.device) -> bool:
    reads = []
    for seed in (0, 1):
        with own_randomness(device, seed):
            reads.append(tensors_of(read()))
    return not all(a.shape == b.shape and torch.allclose(a, b, 0, 0, True) for a, b in zip(*reads, strict=False))


def batch_size_of(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def _from_loader(loader: DataLoader[Any], count: int | None) -> Examples:
    keys, population = _epoch(loader)
    if loader.batch_sampler is None:  # each item is a batch already
        return _from_stream(_read(loader, keys), count)
    examples = Examples.collect(_read(loader, keys[:count]), population)
    if len(examples) != len(keys[:count]):
        raise InputError(
            f"The loader turns {len(keys[:count])} examples into {len(examples)} rows, and the probes need one example "
            "to a row: give them batch-first tensors as data, and transpose in the loss."
        )
    return examples


def _epoch(loader: DataLoader[Any]) -> tuple[list[Any], float]:
    """The keys of the training set, and its size. A sampler may hold only part of the dataset, or weight it.

    They are shuffled, so that any first few and any batch are a fair sample of a sorted dataset.
    """
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning's wrapper for DDP
    keys: list[Any]
    if isinstance(sampler, DistributedSampler):
        keys = list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    elif isinstance(sampler, (SequentialSampler, RandomSampler)):
        keys = list(range(len(sampler.data_source)))
    else:
        keys = list(copy.deepcopy(sampler, {id(loader.dataset): loader.dataset}) or ())
        if sampler is loader.batch_sampler:
            keys = [key for batch in keys for key in batch]
    random.Random(0).shuffle(keys)
    return keys, math.inf if isinstance(sampler, WeightedRandomSampler) else len(keys)  # one draw of many


def _read(loader: DataLoader[Any], keys: Sequence[Any]) -> Iterable[Batch]:
    size = None if loader.batch_sampler is None else batch_size_of(loader) or 64
    return DataLoader(loader.dataset, batch_size=size, sampler=keys, collate_fn=loader.collate_fn)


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
