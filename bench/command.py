"""The frame of every command: help, signals, one-line errors and exit statuses."""

import argparse
import codecs
import io
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from typing import NoReturn

from bench import signals
from bench.errors import InputError, UnfinishedError

SPELLINGS = {"‖": "||", "∇": "grad ", "√": "sqrt ", "−": "-", "–": "-", "×": "x", "≪": "<<", "≤": "<=", "≥": ">="}
SPELLINGS |= {"≈": "~", "→": "->", "∞": "inf", "·": "*", "±": "+-", "\N{COMBINING TILDE}": "~", "λ": "lambda"}
SPELLINGS |= {"⌊": "floor(", "⌋": ")"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. --help lists the options.")


def arguments(name: str, about: str | None, argv: Sequence[str], multirun: bool = False) -> argparse.Namespace:
    """`overrides`, and `multirun` if the command has it. `--help` and `--cfg` print and exit."""
    from bench.config.help import config_text, help_text

    parser = Parser(
        f"python -m bench.{name}", description=about, add_help=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this, with the keys of the groups that you chose"
    )
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job"], help="show the config and stop")
    if multirun:
        parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of key=a,b")
    given = parser.parse_intermixed_args(argv)
    if given.help or given.cfg:
        print(
            f"{parser.format_help()}\n{help_text(name, given.overrides)}"
            if given.help
            else config_text(name, given.overrides)
        )
        raise SystemExit(0)
    return given


def run(main: Callable[[Sequence[str]], object]) -> NoReturn:
    """Exit with 0, with 1 after a failure, with 2 after bad input, or with 128 plus the number of a signal."""
    signals.install()
    codecs.register_error("spelled", _spell)
    for stream in (sys.stdout, sys.stderr):  # on Windows, output to a file or a pipe is in a code page such as cp1252
        if isinstance(stream, io.TextIOWrapper) and codecs.lookup(stream.encoding).name != "utf-8":
            stream.reconfigure(errors="spelled")
    try:
        main(sys.argv[1:])
    except (InputError, UnfinishedError) as error:
        print(f"Error: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        print("Error: Out of memory. Try a smaller model, batch_size or data.subset.", file=sys.stderr)
        sys.exit(1)
    except signals.Interrupted as stop:
        print(f"Stopped by {stop.signal.name}. Run the same command to continue.", file=sys.stderr)
        sys.exit(128 + stop.signal)
    sys.exit(0)


def _spell(error: UnicodeError) -> tuple[str, int]:
    """ASCII for a character that the output's encoding lacks: φ becomes phi, and ₁ becomes 1."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    greek = re.fullmatch(r"GREEK \w+ LETTER (\w+)", unicodedata.name(character, ""))
    text = SPELLINGS.get(character) or (greek[1].lower() if greek else unicodedata.normalize("NFKC", character))
    return text.encode("ascii", "backslashreplace").decode(), error.start + 1
