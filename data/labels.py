"""From a source's own labels and splits to numbered classes, a training set and a test set."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .selection import HELD_OUT, hold_out


@dataclass(frozen=True)
class Classes:
    """The examples are those of `splits`, end to end; `train` and `test` are indices into them."""

    splits: list[str]
    labels: np.ndarray
    train: np.ndarray
    test: np.ndarray
    count: int
    notes: list[str]


def number_classes(name: str, labels: Mapping[str, Sequence[str]]) -> Classes:
    """Test on the source's test split, or else on its validation split, or else on a tenth held out."""
    # The hub marks a test split whose labels are secret with -1.
    labelled = (split for split in ("test", "validation") if set(labels.get(split, ())) - {"", "-1"})
    test_split = next(labelled, None)
    splits = ["train", test_split] if test_split else ["train"]
    for split in splits:
        if "" in labels[split]:
            row = labels[split].index("") + 1
            raise ValueError(f"Row {row:,} of the {split} split of {name} has no label: fill it in or remove it.")

    values = comparable({label for split in splits for label in labels[split]})
    number = {value: k for k, value in enumerate(sorted({values[label] for label in set(labels["train"])}))}
    if len(number) < 2:
        raise ValueError(f"{name} needs at least 2 classes to train on, but has {len(number)}.")
    if strangers := sorted(label for label, value in values.items() if value not in number):
        raise ValueError(f"The {test_split} split of {name} has the class {strangers[0]!r}, which training lacks.")
    numbers = np.array([number[values[label]] for split in splits for label in labels[split]], np.int64)

    if test_split:
        train, test = np.split(np.arange(len(numbers)), [len(labels["train"])])
        notes = [] if test_split == "test" else ["The validation split is the test set: no test labels are given."]
    else:
        count = max(1, round(HELD_OUT * len(numbers)))
        if len(number) > len(numbers) - count:
            raise ValueError(
                f"{name} has {len(number):,} classes in {len(numbers):,} examples, too few to hold out "
                "a test set: check which column or folder gives the label."
            )
        train, test = hold_out(numbers, count, seed=0)
        notes = [f"The data has no test split, so {count:,} of its {len(numbers):,} examples are held out as one."]
    return Classes(splits, numbers, train, test, len(number), notes)


def as_number(label: str) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if abs(number) < 2**53 else None  # not NaN, infinite, or too long to be exact


def comparable(labels: set[str]) -> Mapping[str, Any]:
    """Labels that are all numbers are compared as numbers: 2 comes before 10, and 1.0 is 1."""
    numbers = {label: as_number(label) for label in labels}
    return {label: label for label in labels} if None in numbers.values() else numbers


def typed_labels(name: str, written: Mapping[str, list[str]]) -> tuple[dict[str, list[str]], list[str]]:
    """Labels from the cells of a table, and notes. A slip there must not quietly become a class."""
    counts = Counter(label for labels in written.values() for label in labels if label)
    words = [label for label in counts if as_number(label) is None]
    if words and 2 * sum(counts[word] for word in words) < counts.total():
        raise ValueError(
            f"The labels of {name} are numbers, but one is {words[0][:40]!r}: "
            "mend or remove its row, or give every class a name."
        )
    folded = {label: unicodedata.normalize("NFKC", label).casefold() for label in counts}
    labels = {split: [folded.get(label, "") for label in cells] for split, cells in written.items()}
    notes = []
    if len(set(folded.values())) < len(folded):
        notes.append("Labels that differ only in letter case or width are one class.")
    if lone := [label for label, count in Counter(labels["train"]).items() if count == 1]:
        notes.append(f"Classes with a single example may be slips: {len(lone):,}, such as {lone[0][:40]!r}.")
    return labels, notes
