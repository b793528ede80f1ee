"""Tensors on disk, named by everything that they were made from."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .dataset import Split


@dataclass(frozen=True)
class Entry:
    """What the cache stores."""

    tensors: dict[str, Tensor]
    notes: list[str] = field(default_factory=list)  # for the user
    sizes: dict[str, int] = field(default_factory=dict)  # such as the number of classes
    fingerprint: str = ""  # of tensors and sizes; the cache fills it in

    def split(self, name: str) -> Split:
        return self.tensors[f"{name}.inputs"], self.tensors[f"{name}.targets"]


def cache_root() -> Path:
    base = os.environ.get("BENCH_CACHE") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base).expanduser() / "adagrad-bench"


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_files(files: Mapping[str, Path]) -> str:
    """A hash of names and contents. Sizes and times would miss an edit that keeps them."""
    hashes = {}
    for name, path in files.items():
        running = xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            while block := file.read(1 << 18):
                running.update(block)
        hashes[name] = running.hexdigest()
    return digest(hashes)


def digest_tensors(tensors: Mapping[str, Tensor]) -> str:
    return digest(
        {
            name: [str(tensor.dtype), tensor.shape, xxhash.xxh3_128_hexdigest(tensor.numpy().data)]
            for name, tensor in tensors.items()
        }
    )


@functools.cache
def code_digest() -> str:
    """Entries made by another version of this package are never served."""
    return digest_files({path.name: path for path in Path(__file__).parent.glob("*.py")})


def lock(name: str) -> FileLock:
    """A lock between all processes that share the cache, which ends with its holder."""
    folder = cache_root() / "locks"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError as error:
        raise unwritable(error) from error
    return FileLock(folder / name)


def unwritable(error: Exception) -> OSError:
    reason = getattr(error, "strerror", None) or error
    return OSError(f"Cannot write to the data cache {cache_root()} ({reason}): set BENCH_CACHE to another folder.")


def cached(recipe: Iterable[object], build: Callable[[], Entry]) -> Entry:
    """The entry for a recipe of plain values. Of many processes that ask at once, one builds it."""
    name = digest([code_digest(), *recipe])
    path = cache_root() / "tensors" / f"{name}.safetensors"
    try:
        return read(path)
    except (OSError, SafetensorError):  # absent or damaged
        pass
    with lock(name):
        try:
            return read(path)
        except (OSError, SafetensorError):
            pass
        write(path, build())
    return read(path)


def read(path: Path) -> Entry:
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        return Entry({name: file.get_tensor(name) for name in names}, **json.loads(file.metadata()["entry"]))


def write(path: Path, entry: Entry) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in entry.tensors.items()}
    fingerprint = digest([digest_tensors(tensors), entry.sizes])
    facts = {"notes": entry.notes, "sizes": entry.sizes, "fingerprint": fingerprint}
    partial = path.with_suffix(".partial")  # one name is enough: the writer holds the lock
    try:
        path.parent.mkdir(exist_ok=True)
        save_file(tensors, partial, {"entry": json.dumps(facts)})
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise unwritable(error) from error
