"""What a summary says about the software behind its numbers."""

import platform
from functools import cache
from importlib.metadata import version

from bench import __version__


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pytorch-lightning", "numpy")}
    return {"bench": __version__, "python": platform.python_version(), **libraries}
