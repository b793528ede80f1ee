"""Batches of any structure: reach their tensors, count their rows, and cut rows out of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from bench.errors import InputError
from bench.problem import Batch

Rows = int | slice | Tensor


def map_parts(function: Callable[[Any], Any], batch: Batch, is_part: Callable[[Any], bool]) -> Batch:
    """A copy of `batch` with `function` applied to each value that `is_part`. Other values are passed on."""
    if is_part(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        parts = {key: map_parts(function, part, is_part) for key, part in batch.items()}
        if not isinstance(batch, MutableMapping):
            return parts
        mapped = copy.copy(batch)
        for key, part in parts.items():
            mapped[key] = part
        return mapped
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", type(batch))(map_parts(function, part, is_part) for part in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        rebuilt = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(rebuilt, field.name, map_parts(function, getattr(batch, field.name), is_part))
        return rebuilt
    return batch


def map_tensors(function: Callable[[Tensor], Any], batch: Batch) -> Batch:
    """`batch` with `function` applied to each tensor that has rows."""
    return map_parts(function, batch, _has_rows)


def tensors_of(batch: Batch) -> list[Tensor]:
    return _parts_of(batch, _has_rows)


def with_tensors(batch: Batch, tensors: Iterable[Tensor]) -> Batch:
    """`batch` with its tensors replaced, in the order of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def placed(batch: Batch, device: torch.device, dtype: torch.dtype | None = None) -> Batch:
    """`batch` on `device`, with its floating-point tensors in `dtype`. Other objects move by their own `to`."""

    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device, dtype if part.is_floating_point() else None)
        if isinstance(part, PackedSequence):  # its batch sizes must stay on the CPU
            return part.to(move(part.data))
        return copy.copy(part).to(device)

    def moves(part: Any) -> bool:
        is_opaque = not isinstance(part, Mapping) and not dataclasses.is_dataclass(part)
        return is_opaque and callable(getattr(part, "to", None))

    return map_parts(move, batch, moves)


def size_of(batch: Batch) -> int:
    """The number of examples in a batch that has one to a row."""
    if (size := rows_in(batch)) is None:
        lengths = sorted({len(tensor) for tensor in tensors_of(batch)})
        raise InputError(
            f"A batch needs tensors with one example to a row, but their lengths are {lengths}. "
            "Pass a Dataset, with the function that collates its examples."
        )
    return size


def rows_in(batch: Batch) -> int | None:
    """None if the batch has no one number of rows. A list that has one tensor for each example counts as rows too."""
    if _parts_of(batch, lambda part: isinstance(part, PackedSequence)):
        return None
    if len(sizes := {len(tensor) for tensor in tensors_of(batch)}) == 1:
        return sizes.pop()
    lists = _parts_of(batch, lambda part: isinstance(part, list) and part is not batch)
    for size in sorted({len(part) for part in lists}, reverse=True):
        if all(len(part) == size for part in _parts_of(batch, _is_column(batch, size, ragged=True))):
            return size
    return None


def take(batch: Batch, rows: Rows) -> Batch:
    """Those rows of each tensor, and of each list that has one value for each example."""
    sizes = {len(tensor) for tensor in tensors_of(batch)}
    ragged = len(sizes) != 1
    size = size_of(batch) if ragged else sizes.pop()

    def cut(column: Any) -> Any:
        if isinstance(column, Tensor) and column.layout == torch.strided:
            if isinstance(rows, Tensor) and rows.dim() == 1 and rows.dtype == torch.int64 and column.is_contiguous():
                return column.index_select(0, rows.to(column.device))  # the same, and several times faster
            return column[rows]
        if isinstance(column, Tensor):
            chosen = torch.arange(size)[rows].reshape(-1).to(column.device)
            return column.to_sparse_coo().index_select(0, chosen).to_sparse(layout=column.layout)
        if not isinstance(rows, Tensor):
            return column[rows]
        return column[rows.tolist()] if isinstance(column, np.ndarray) else [column[row] for row in rows.tolist()]

    return map_parts(cut, batch, _is_column(batch, size, ragged))


def joined(batches: list[Batch]) -> Batch | None:
    """One batch with the rows of all. None if they differ in shape, or hold anything but tensors."""
    parts = [_parts_of(batch, _is_leaf) for batch in batches]
    if not all(_has_rows(part) for each in parts for part in each):
        return None
    if len({tuple(tensor.shape[1:] for tensor in each) for each in parts}) > 1:
        return None
    return with_tensors(batches[0], map(torch.cat, zip(*parts, strict=True)))


def bytes_in(batch: Batch) -> int:
    arrays = _parts_of(batch, lambda part: isinstance(part, (Tensor, np.ndarray)))
    return sum(part.nbytes for part in arrays if getattr(part, "layout", torch.strided) == torch.strided)


def _has_rows(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dim() > 0


def _is_leaf(part: Any) -> bool:
    return part is not None and not isinstance(part, (Mapping, tuple, list)) and not dataclasses.is_dataclass(part)


def _is_column(batch: Batch, size: int, ragged: bool) -> Callable[[Any], bool]:
    """Tells the parts of `batch` that have one entry for each of its `size` examples."""

    def is_column(part: Any) -> bool:
        if isinstance(part, (list, tuple)) and part is not batch and len(part) == size:
            return (ragged and isinstance(part, list)) or not tensors_of(part)
        return _has_rows(part) or (isinstance(part, np.ndarray) and part.shape[:1] == (size,))

    return is_column


def _parts_of(batch: Batch, is_part: Callable[[Any], bool]) -> list[Any]:
    found: list[Any] = []
    map_parts(found.append, batch, is_part)
    return found
