"""Refusals that every source words alike."""

from __future__ import annotations


def require_at_least(least: int, **values: float | None) -> None:
    for key, value in values.items():
        if value is not None and not least <= value < float("inf"):
            raise ValueError(f"data.{key}={value}, but it must be a finite number of at least {least}.")


def require_room(name: str, needed_bytes: float, max_gb: float, way_out: str = "use a part of it") -> None:
    if not needed_bytes <= max_gb * 1e9:
        raise ValueError(
            f"{name} needs about {needed_bytes / 1e9:.3g} GB of memory, over the limit "
            f"data.max_gb={max_gb:g}: raise the limit, or {way_out}."
        )


def first_line(error: BaseException | str) -> str:
    """A library's complaint, cut to fit inside a sentence of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
