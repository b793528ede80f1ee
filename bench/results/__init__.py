"""The format of run and study folders: the only code that reads or writes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.results.run import Run, Vectors, load_run
    from bench.results.study import Study, load_study

__all__ = ["Run", "Study", "Vectors", "load_run", "load_study"]


def __getattr__(name: str) -> Any:
    """The readers bring in pandas, which a command that only checks its arguments must not wait for."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{'study' if 'study' in name.lower() else 'run'}"), name)
