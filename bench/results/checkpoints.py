"""Checkpoints: tensors and plain values only, so that opening one runs no code."""

import io
import pickle
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from bench.errors import FolderError
from bench.results.files import reading, write_bytes

PLAIN_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.Size, torch.Tensor, torch.nn.Parameter)


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    wanted = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)  # a user's code may have switched off the checksums that we read
    try:
        torch.save(state, buffer)
    finally:
        torch.serialization.set_crc32_options(wanted)
    write_bytes(path, buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Every tensor comes back on the CPU, since the device that it was saved from may not exist here."""
    with reading(path):
        content = io.BytesIO(path.read_bytes())
    if not _is_whole(content):
        raise FolderError(f"{path} is damaged. Delete it to repeat the unfinished runs from their start.")
    content.seek(0)
    try:
        return torch.load(content, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FolderError(
            f"{path} is whole, but holds more than tensors and plain values, so opening it could run code. "
            "Continue with the version that wrote it, or restart with overwrite=true."
        ) from error


def is_plain(value: Any) -> bool:
    """Whether `read_checkpoint` could give this value back. It refuses subclasses, such as defaultdict."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if type(value) in (list, tuple) else type(value) in PLAIN_TYPES


def _is_whole(content: io.BytesIO) -> bool:
    """A checkpoint is a zip archive, and torch.load does not look at its checksums."""
    try:
        with zipfile.ZipFile(content) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError):
        return False
