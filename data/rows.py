"""Named columns out of CSV and JSONL files, as people save them."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .files import read_text

DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a title or comments may stand above the header
Rows = Iterator[tuple[int, list[str]]]  # line numbers and the wanted cells


@dataclass(frozen=True)
class Column:
    names: Sequence[str]  # the first that the table has is taken, in any letter case
    key: str = ""  # the option that names another, if there is one
    required: bool = False  # in every row that is not empty

    def position(self, header: Sequence[str]) -> int | None:
        folded = [name.strip().casefold() for name in header]
        wanted = (name.strip().casefold() for name in self.names)
        return next((folded.index(name) for name in wanted if name in folded), None)

    def find(self, header: Sequence[str], where: object) -> int:
        position = self.position(header)
        if position is None:
            present = ", ".join(repr(name[:30]) for name in header[:12]) or "none"
            raise ValueError(
                f"{where} has no column {' or '.join(map(repr, self.names))}; it has {present}"
                + (f": name the right one with data.{self.key}." if self.key else ".")
            )
        name = header[position].strip().casefold()
        if sum(other.strip().casefold() == name for other in header) > 1:
            raise ValueError(f"{where} has two columns named {name!r}: rename one.")
        return position


def read_rows(path: Path, columns: Sequence[Column]) -> list[list[str]]:
    """The cells of each column. A required column is either complete or, in unlabelled data, all empty."""
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = list(json_rows(path, text, columns))
    else:
        rows = delimited_rows(path, text, columns)
    if not rows:
        raise ValueError(f"{path} has a header but no rows.")
    cells = [[row[k] for _, row in rows] for k in range(len(columns))]
    for column, values in zip(columns, cells, strict=True):
        filled = [bool(value.strip()) for value in values] if column.required else []
        if any(filled) and not all(filled):
            line = rows[filled.index(False)][0]
            raise ValueError(f"{path}, line {line:,}, has no {column.names[0]}: fill it in or remove the row.")
    return cells


def json_rows(path: Path, text: str, columns: Sequence[Column]) -> Rows:
    keys: dict[tuple[str, ...], list[str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, line {number:,}, is not a JSON object: write one whole object to a line.")
        header = tuple(record)
        if header not in keys:
            keys[header] = [header[column.find(header, f"{path}, line {number:,},")] for column in columns]
        values = [record[key] for key in keys[header]]
        if any(isinstance(value, list | dict) for value in values):
            raise ValueError(f"{path}, line {number:,}, has a list or an object in place of a text or a label.")
        yield number, ["" if value is None else str(value) for value in values]


def find_header(path: Path, text: str, columns: Sequence[Column]) -> tuple[int, str, list[str]]:
    """The line and delimiter that show most of the wanted columns, and the cells of that line."""
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(islice(io.StringIO(text), HEADER_LINES), 1)
        for delimiter in DELIMITERS
        if line.strip()
    ]
    if not candidates:
        raise ValueError(f"{path} has no header in its first {HEADER_LINES} lines.")

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        number, _, cells = candidate
        return sum(column.position(cells) is not None for column in columns), -number, len(cells)

    return max(candidates, key=fit)


def delimited_rows(path: Path, text: str, columns: Sequence[Column]) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)  # the size of the file is what is limited
    start, delimiter, header = find_header(path, text, columns)
    positions = [column.find(header, path) for column in columns]

    def parse(lines: Iterable[str], quoted: bool) -> Rows:
        quote = '"' if quoted else None
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
        number = start + 1
        try:
            for cells in reader:
                if "".join(cells[len(header) :]).strip():
                    raise ValueError(
                        f"{path}, line {number:,}, has {len(cells)} cells under a header of {len(header)}: "
                        f"put text that holds {delimiter!r} in double quotes."
                    )
                if "".join(cells).strip() and cells != header:  # joined files repeat their header
                    yield number, [cells[k] if k < len(cells) else "" for k in positions]
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"{path}, line {number:,}, has an unmatched quote: close it or double it.") from error

    try:
        return list(parse(islice(io.StringIO(text), start, None), quoted=True))
    except csv.Error as error:
        if delimiter != "\t":
            raise ValueError(str(error)) from error
    # Spreadsheets quote the cells of a TSV file; in GLUE and its like a quote is an ordinary character.
    return list(parse(islice(io.StringIO(text), start, None), quoted=False))
