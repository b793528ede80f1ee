"""From text to token ids.

A source is first cut into *codes*, which number all its distinct tokens in alphabetical order and so are
independent of the choice of examples. A vocabulary then maps codes to the ids that a model sees.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

BYTES_PER_BYTE = 50  # memory at the peak of preparing a text, for each of its bytes
Tokens = Literal["char", "word"]
Rule = Literal["char", "word", "spaced"]  # spaced: words of a text that has been tokenised already


def encode(texts: pa.Array, rule: Rule, line_ends: bool) -> tuple[np.ndarray, np.ndarray]:
    """The codes of all texts end to end, and the number of tokens in each text.

    A word is a run of letters and digits, in lower case. Each other mark is a token, and so is each
    line end, unless `line_ends` is false and it counts as a space.
    """
    import pyarrow.compute as pc

    texts = pc.replace_substring_regex(texts, r"\r\n?", "\n")
    if not line_ends:
        texts = pc.replace_substring(texts, "\n", " ")
    if rule == "char":
        points = np.frombuffer("".join(texts.to_pylist()).encode("utf-32-le"), np.int32)
        return points, pc.utf8_length(texts).to_numpy()

    if rule == "word":
        texts = pc.replace_substring_regex(pc.utf8_lower(texts), r"[^\pL\pM\pN\s\pZ]", r" \0 ")
    pieces = pc.utf8_split_whitespace(pc.replace_substring(texts, "\n", " <eos> "))
    words = pc.dictionary_encode(pc.list_flatten(pieces))
    alphabetical = pc.rank(words.dictionary).to_numpy().astype(np.int32)
    real = pc.not_equal(words.dictionary, "").to_numpy(zero_copy_only=False)[words.indices.to_numpy()]
    lengths = np.bincount(pc.list_parent_indices(pieces).to_numpy()[real], minlength=len(texts))
    return alphabetical[words.indices.to_numpy()[real]], lengths


def frequency_ranks(training_codes: np.ndarray, largest_code: int) -> tuple[np.ndarray, int]:
    """Each code's rank by frequency in training, ties in alphabetical order, and how many codes occur."""
    counts = np.bincount(training_codes, minlength=largest_code + 1)
    ranks = np.empty(len(counts), np.int64)
    ranks[np.argsort(-counts, kind="stable")] = np.arange(len(counts))
    return ranks, int(np.count_nonzero(counts))


def unknown_note(train: np.ndarray, test: np.ndarray, size: int) -> list[str]:
    """`train` and `test` say of each token whether it is outside the vocabulary."""
    if not train.any() and not test.any():
        return []
    shares = [float(f"{100 * unknown.sum() / max(1, unknown.size):.2g}") for unknown in (train, test)]
    return [
        f"{shares[0]:g}% of the training tokens and {shares[1]:g}% of the test tokens are outside "
        f"the vocabulary of {size:,} and share one id."
    ]
