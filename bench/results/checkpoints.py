"""Checkpoints: tensors and plain values only, so that opening one runs no code."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from bench.errors import InputError
from bench.results.files import write_bytes


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an internal error
    torch.save(state, buffer)
    write_bytes(path, buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile
        return torch.load(path, weights_only=True)
    except (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise InputError(f"{path} is damaged. Delete it to repeat the unfinished runs from their start.") from error


def is_plain(value: Any) -> bool:
    """Whether `read_checkpoint` could give this value back."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return (
        value is None
        or isinstance(value, torch.Tensor)
        or type(value) in (bool, int, float, str, torch.dtype, torch.Size)
    )
