"""The error that a command shows as one line."""


class InputError(ValueError):
    """Something that the user can mend. The message names the cause and the way out."""
