"""The errors that a command shows as one line."""

from collections.abc import Sequence


class InputError(ValueError):
    """Something that the user can mend. The message names the cause and the way out."""


class FolderError(InputError):
    """The folder of results cannot be read, written or continued, whatever was being trained."""


class UnfinishedError(Exception):
    """Some of a study's optimizers failed, and all else is done."""

    def __init__(self, failures: Sequence[str]) -> None:
        more = f" So did {len(failures) - 1} more, which the report lists." * (len(failures) > 1)
        super().__init__(f"{failures[0].rstrip('.')}.{more} The same command tries again only what failed.")


def one_line(error: BaseException) -> str:
    """Any other error than ours starts with its type."""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return " ".join(f"{kind}{error}".split()).removesuffix(":")
