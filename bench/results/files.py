"""Writing and reading single files, so that a reader sees the whole of one or none of it."""

import csv
import io
import json
import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from bench import machine
from bench.errors import FolderError

FORMAT_VERSION = 1
PARTIALS = ".*.partial"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
RENAME_PAUSES = [0.01 * 2**attempt for attempt in range(10)]  # ten seconds in all
MARKER_SECONDS = 600  # the longest wait for a marker, whose holder may be dead


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. If anything fails, what was there stays."""
    partial = _partial_in(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        hint = " If another program has it open, close it." if isinstance(error, PermissionError) else ""
        raise FolderError(f"Cannot write {path}: {error.strerror}.{hint} Earlier results are unharmed.") from error


@contextmanager
def locked(folder: Path, name: str = ".lock", wait: bool = False) -> Iterator[None]:
    """Create the folder, and keep other processes out of it. If one is there already, `wait` for it or raise.

    The system's lock ends with its process. Where the file system has no such lock, as on some Lustre, NFS and SMB
    mounts, a marker file names the holder. The marker of a dead process is cleared only from the same host.
    """
    from filelock import FileLock, SoftFileLock, Timeout  # slow to import, and a mistyped command needs no lock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = None if _has_system_locks(folder) else folder / f"{name}.holder"
        held = (SoftFileLock(marker) if marker else FileLock(folder / name)).acquire(
            timeout=0 if not wait else MARKER_SECONDS if marker else -1
        )
    except Timeout:
        way_out = f" If it has died on another machine, delete {marker} and any like it." if marker else ""
        raise FolderError(
            f"Another process is writing {folder}. Wait for it, or choose another out.{way_out}"
        ) from None
    except OSError as error:
        raise FolderError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from error
    with held:
        yield


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """`errors` are those by which this file's own parser refuses it."""
    refusals: tuple[type[Exception], ...] = (ValueError, KeyError, TypeError, *errors)
    try:
        yield
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror or error}.") from error
    except refusals as error:
        raise FolderError(f"{path} is damaged, or was not written by this program.") from error


def require_writable(folder: Path) -> None:
    """Find out at once, and leave nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        trial = _partial_in(nearest)  # on Windows, tempfile tries other names almost for ever when it is refused
        trial.touch()
        trial.unlink(missing_ok=True)
    except OSError as error:
        raise FolderError(f"Cannot write to {folder}: {error.strerror}. Choose another out.") from error


def slug(name: str) -> str:
    """A name as part of a file name, safe on any system and in any shell."""
    safe = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:100].rstrip(".")
    return f"_{safe}" if machine.SYSTEM == "win32" and WINDOWS_DEVICE.match(safe) else safe


def relative(path: Path, start: Path) -> str:
    """The way from the folder `start` to `path`, as text that every system can follow."""
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # on Windows, there is none from one drive to another
        return path.resolve().as_posix()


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
        raise FolderError(f"{path} has format {version}, and this version reads up to {FORMAT_VERSION}: upgrade.")
    return record


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """`columns` come first. None and NaN are empty. Text that a spreadsheet would run gets a leading '."""
    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(
        text, [*dict.fromkeys([*columns, *(key for row in rows for key in row)])], lineterminator="\n"
    )
    writer.writerow({key: _cell(key) for key in writer.fieldnames})
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    write_bytes(path, text.getvalue().encode())


def _partial_in(folder: Path) -> Path:
    """The name is short, since Windows limits a whole path to 260 characters by default."""
    return folder / f".{uuid.uuid4().hex[:12]}.partial"


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, which is usually brief."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _has_system_locks(folder: Path) -> bool:
    if machine.SYSTEM == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # nobody else knows this file, so the refusal is the file system's
            return False
    return True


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
