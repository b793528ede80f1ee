"""Take a fixed sample from the user's data, without advancing their loader or their random numbers."""

import copy
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from bench.errors import InputError
from bench.probes.batch import bytes_in, joined, rows_in
from bench.probes.examples import Block, Collate, Examples, Items, Table, datasets_in, is_random
from bench.probes.isolation import CPU, kept, own_randomness
from bench.problem import Batch

MAX_BYTES = 2**31  # of examples to hold in memory
STREAM_EXAMPLES = 2**18  # to read from a stream that does not tell its length
SAMPLER_DRAWS = 2**16  # at least, before a sampler is taken for endless
ENDLESS_SAMPLE = 8192  # draws that stand for an endless sampler, unless the dataset is larger


def sample_of(data: Any, count: int | None, batch_size: int, collate: Collate | None = None) -> Examples:
    """At most `count` examples, at random, of tensors, a Dataset, a DataLoader or an iterator of batches."""
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size, collate_fn=collate)
    with own_randomness(CPU), kept(datasets=datasets_in(data.dataset) if isinstance(data, DataLoader) else None):
        if isinstance(data, DataLoader):
            return _from_loader(data, count, batch_size)
        if isinstance(data, Iterable) and not (hasattr(data, "__getitem__") or hasattr(data, "__dataclass_fields__")):
            return _from_batches(data, count, batch_size)
        return Examples.of(data, collate).at_most(count)


def held(examples: Examples, batch_size: int, prepare: Callable[[Batch], Batch] | None) -> tuple[Examples, bool]:
    """A sample to measure again and again, and whether it is augmented. Each batch passes through `prepare`.

    Its examples are read once, as far as they fit in memory. If making a batch is itself random, so are its batches.
    """
    block = examples.blocks[0]
    with own_randomness(CPU), kept(datasets=examples.datasets()):
        if prepare and isinstance(block, Table) and not examples.arrived:
            block = block.as_items()
        elif prepare and not isinstance(block, Items):
            return _prepared(examples, (examples.arrived and examples.uncut().blocks) or examples.blocks, prepare)
        if not isinstance(block, Items):
            return examples, False
        own = block.collate
        block = replace(block, collate=lambda items: prepare(own(items))) if prepare else block
        augmented, items = is_random(block[:16].read), block[:16].items()
        if bytes_in(items) / len(items) * len(block) > MAX_BYTES:
            return replace(examples, blocks=(block,)), augmented
        items = block.items()
        block = Items(items, range(len(items)), block.collate)
        examples = replace(examples, blocks=(block,))
        if is_random(block[:16].read):
            return _prepared(examples, list(examples.pieces(batch_size)), lambda batch: batch)[0], True
        if block.collate is default_collate and (whole := _stacked(block)) is not None:
            return replace(examples, blocks=(Table(whole, len(block)),)), augmented
        return examples, augmented


def batch_size_of(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def can_sample(loader: Any) -> bool:
    """Without advancing it."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _stacked(block: Items) -> Batch | None:
    """The rows of what PyTorch's own collate function gives are the examples."""
    try:
        return joined([block.read()])
    except (RuntimeError, TypeError):  # they differ in shape, as they may at a batch size of 1
        return None


def _prepared(examples: Examples, blocks: Iterable[Block], prepare: Callable[[Batch], Batch]) -> tuple[Examples, bool]:
    blocks = list(blocks)
    found = Examples.from_batches([prepare(block.read()) for block in blocks], len(blocks[0]), examples.population)
    return replace(found, caveats=examples.caveats), is_random(lambda: prepare(blocks[0].read()))


def _from_loader(loader: DataLoader[Any], count: int | None, batch_size: int) -> Examples:
    dataset, collate, singly = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
    if isinstance(dataset, IterableDataset):
        return (
            _from_stream(dataset, count, collate) if singly else _from_batches(map(collate, dataset), count, batch_size)
        )
    keys, population = _epoch(loader)
    if not singly:  # each item is a batch already, and they come in a random order
        return _from_batches((collate(dataset[key]) for key in keys), count, batch_size, shuffled=True)
    return Examples((Items(dataset, keys[:count], collate).simplified(),), population)


def _epoch(loader: DataLoader[Any]) -> tuple[list[Any], float]:
    """The keys of the training set, and its size. A sampler may hold only part of the dataset, or weight it.

    They are shuffled, so that any first few and any batch are a fair sample of a sorted dataset.
    """
    sampler = (
        loader.sampler
        if loader.batch_sampler is None
        else getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    )
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning's wrapper for DDP
    keys: list[Any]
    drawn = isinstance(sampler, WeightedRandomSampler)  # whether the keys are one draw of many
    if isinstance(sampler, DistributedSampler):
        keys = list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    elif isinstance(sampler, (SequentialSampler, RandomSampler)):
        keys = list(range(len(sampler.data_source)))
    else:
        keys, endless = _drawn_keys(loader, sampler)
        keys, drawn = _of_an_endless_sampler(keys, loader.dataset) if endless else (keys, drawn)
    random.Random(0).shuffle(keys)
    return keys, math.inf if drawn else len(keys)


def _drawn_keys(loader: DataLoader[Any], sampler: Any) -> tuple[list[Any], bool]:
    """What a copy of the sampler yields, and whether it would go on."""
    try:
        with kept(sampler=sampler):
            draws = iter(copy.deepcopy(sampler, {id(loader.dataset): loader.dataset}))
            draws = (key for batch in draws for key in batch) if sampler is loader.batch_sampler else draws
            most = max(SAMPLER_DRAWS, 4 * len(loader.dataset) if isinstance(loader.dataset, Sized) else 0)
            keys = list(islice(draws, most + 1))
    except TypeError as error:  # it holds a generator, or is one
        raise InputError(
            "The probes cannot copy this sampler, and must not advance it: pass them a Dataset."
        ) from error
    return keys, len(keys) > most


def _of_an_endless_sampler(keys: list[Any], dataset: Any) -> tuple[list[Any], bool]:
    """One that goes through its examples epoch after epoch stands for each of them once. Any other gives a draw."""
    times = Counter(tuple(key) if isinstance(key, list) else key for key in keys)
    if 2 <= min(times.values()) >= max(times.values()) - 1:
        return list(times), False
    return keys[: max(ENDLESS_SAMPLE, len(dataset) if isinstance(dataset, Sized) else 0)], True


def _from_stream(stream: Iterable[Any], count: int | None, collate: Collate) -> Examples:
    """Every example that is read has the same chance to be in the sample, since a stream may well be sorted."""
    chooser, items, seen = random.Random(0), [], 0
    most = len(stream) if isinstance(stream, Sized) else max(STREAM_EXAMPLES, count or 0)
    room, remaining = count or most, iter(stream)
    for seen, item in enumerate(islice(remaining, most), 1):
        if seen == 1 and not count:
            room = max(1, min(room, MAX_BYTES // max(1, bytes_in(item))))
        if seen <= room:
            items.append(item)
        elif (slot := chooser.randrange(seen)) < room:
            items[slot] = item
    ended = isinstance(stream, Sized) or next(remaining, remaining) is remaining
    chooser.shuffle(items)
    return Examples((Items(items, range(len(items)), collate),), seen if ended else math.inf, (), _part(seen, ended))


def _from_batches(batches: Iterable[Batch], count: int | None, batch_size: int, shuffled: bool = False) -> Examples:
    """The sample is taken from all the batches that can be held. Of `shuffled` ones, the first few will do."""
    most = count if shuffled and count else max(STREAM_EXAMPLES, count or 0)
    read: list[Batch] = []
    seen, size, ended = 0, 0, True
    for batch in batches:
        if seen >= most or size > MAX_BYTES:
            ended = False
            break
        read.append(batch)
        seen, size = seen + (rows_in(batch) or batch_size), size + bytes_in(batch)
    examples = Examples.from_batches(read, batch_size, None if ended else math.inf)
    return replace(examples, caveats=_part(seen, ended or shuffled)).at_most(count)


def _part(seen: int, ended: bool) -> tuple[str, ...]:
    return (
        f"A stream that goes on: the sample is from its first {seen:,} examples, and is fair only if they are shuffled",
    ) * (not ended)
