"""Downloads that either arrive whole or leave nothing behind."""

from __future__ import annotations

import shutil
import socket
from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from .cache import cache_root, digest, lock
from .checks import first_line

TIMEOUT = 10  # seconds of silence from a server


def download_root() -> Path:
    return cache_root() / "downloads"


def fetch(
    name: str, root: Path, files: Sequence[str], download: Callable[[Path], object], archives: str = ""
) -> dict[str, Path]:
    """The files under `root`. Missing ones are moved there from a scratch folder that `download` fills.

    `archives` is a glob under `root` for what the user may have fetched but not unpacked.
    """
    paths = {file: root / file for file in files}
    if all(path.is_file() for path in paths.values()):
        return paths
    with lock(digest([name, str(root.resolve())])):
        missing = [file for file in files if not paths[file].is_file()]
        if missing:
            with scratch_folder(name, root) as folder:
                scratch = Path(folder)
                for archive in root.glob(archives) if archives else ():
                    shutil.copyfile(archive, with_parent(scratch / archive.relative_to(root)))
                run(name, download, scratch)
                for file in missing:
                    (scratch / file).replace(with_parent(paths[file]))
    return paths


def with_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def scratch_folder(name: str, root: Path) -> TemporaryDirectory[str]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(prefix=".download-", dir=root)
    except OSError as error:
        raise OSError(f"{root} does not hold {name}, and cannot take a download ({error.strerror}).") from error


def run(name: str, download: Callable[[Path], object], folder: Path) -> None:
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)  # torchvision sets none, and would wait for ever
    try:
        download(folder)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = first_line(str(error).strip().rpartition("\n")[2] or error)  # torchvision gives the cause last
        raise OSError(
            f"Could not download {name} ({cause}): check the network, or point data.path at a local copy."
        ) from error
    finally:
        socket.setdefaulttimeout(previous)
