"""Columns of a table, split by split, from local files or from the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .checks import first_line
from .files import Location, group_by_split, split_in_name
from .hub import hub_tables
from .rows import Column, read_rows

Columns = list[pa.ChunkedArray]
Spend = Callable[[int], None]  # told the bytes read so far; raises when they are too many


def read_tables(location: Location, columns: Sequence[Column], spend: Spend) -> tuple[dict[str, Columns], list[str]]:
    """The columns under "train" and, where the source has them, "test" and "validation"; and notes."""
    if location.hub_id:
        splits = {
            split: [table.column(column.find(table.column_names, location.name)) for column in columns]
            for split, table in hub_tables(location.hub_id).items()
        }
        spend(sum(values.nbytes for split in splits.values() for values in split))
        return splits, []

    groups, notes = group_by_split({name: split_in_name(name) for name in location.files})
    if len(groups) > 1 and len(folders := sorted({Path(name).parent for name in groups["train"]})) > 1:
        raise ValueError(
            f"{location.name} has training files in both {folders[0]} and {folders[1]}: point data.path at one."
        )
    splits, total = {}, 0
    for split, names in groups.items():
        pieces = []
        for name in names:
            for piece in read_file(location.files[name], columns, spend):
                spend(total := total + sum(values.nbytes for values in piece))
                pieces.append(piece)
        splits[split] = [joined(chunks, location) for chunks in zip(*pieces, strict=True)]
    return splits, notes


def joined(chunks: Sequence[pa.Array], location: Location) -> pa.ChunkedArray:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [as_strings(chunk, location.name) for chunk in chunks]
    return pa.chunked_array(chunks)


def as_strings(values: pa.Array | pa.ChunkedArray, name: str) -> pa.Array | pa.ChunkedArray:
    try:
        return values.cast(pa.large_string()).fill_null("")
    except pa.ArrowException as error:
        raise ValueError(f"{name} has a column of type {values.type} in place of texts or labels.") from error


def read_file(path: Path, columns: Sequence[Column], spend: Spend) -> Iterator[list[pa.Array]]:
    """Piece by piece, since a small compressed file can hold more than fits in memory."""
    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".arrow"):
        try:
            yield [pa.array(cells, pa.large_string()) for cells in read_rows(path, columns)]
        except UnicodeEncodeError as error:
            raise ValueError(f"{path} holds half of a Unicode surrogate pair: remove that escape.") from error
        return
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    rows = 0
    try:
        for batch in parquet_batches(path, columns, spend) if suffix == ".parquet" else pa.ipc.open_stream(path):
            rows += len(batch)
            yield [batch.column(column.find(batch.schema.names, path)) for column in columns]
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable {suffix[1:].title()} file ({first_line(error)}).") from error
    if not rows:
        raise ValueError(f"{path} has no rows.")


def parquet_batches(path: Path, columns: Sequence[Column], spend: Spend) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path) as file:
        header = file.schema_arrow.names
        wanted = [header[column.find(header, path)] for column in columns]
        spend(sum(file.metadata.row_group(k).total_byte_size for k in range(file.num_row_groups)))
        yield from file.iter_batches(256, columns=wanted)
