"""Writing and reading single files, so that a reader sees the whole of one or none of it."""

import csv
import io
import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from bench.errors import InputError

FORMAT_VERSION = 1
PARTIALS = ".*.partial"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. If anything fails, what was there stays."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Earlier results are unharmed.") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other processes out. The lock dies with its process."""
    from filelock import FileLock, Timeout  # it brings in asyncio, which a mistyped command should not wait for

    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is writing {folder}. Wait for it, or choose another out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from error
    with held:
        yield


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """`errors` are those by which this file's own parser refuses it."""
    refusals: tuple[type[Exception], ...] = (ValueError, KeyError, TypeError, *errors)
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except refusals as error:
        raise InputError(f"{path} is damaged, or was not written by this program.") from error


def require_writable(folder: Path) -> None:
    """Find out at once, and leave nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from error


def slug(name: str) -> str:
    """A name as part of a file name, safe on any system and in any shell."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:100]


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Strict JSON with the format's version. A number that is not finite becomes null."""
    text = json.dumps(_finite({"format_version": FORMAT_VERSION, **record}), indent=1, ensure_ascii=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT_VERSION}: upgrade.")
    return record


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """`columns` come first. None and NaN are empty. Text that a spreadsheet would run gets a leading '."""
    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(
        text, [*dict.fromkeys([*columns, *(key for row in rows for key in row)])], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    write_bytes(path, text.getvalue().encode())


def read_numbers(path: Path) -> list[dict[str, float]]:
    """The filled cells of each row of a table of numbers."""
    with reading(path, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        return [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(FORMULA_STARTS) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
