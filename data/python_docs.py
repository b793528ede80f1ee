"""The text behind Python's own help(), which needs no download. It differs between Python versions."""

from __future__ import annotations

from typing_extensions import Unpack

from .cache import digest
from .dataset import Dataset
from .source import Source
from .windows import TextOptions, decode_text, text_dataset


def load(**options: Unpack[TextOptions]) -> Dataset:
    from pydoc_data.topics import topics

    text, rule = "\n".join(topics[name] for name in sorted(topics)), options["tokens"]
    source = Source("pydoc", ["pydoc", digest(text), rule], lambda: decode_text(text, None, rule))
    return text_dataset(source, options)
