"""From a source's own labels and splits to numbered classes, a training set and a test set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
            raise ValueError(
                f"Row {row:,} of the {split} split of {name} has no label: fill it in or remove it."
            )

    values = comparable({label for split in splits for label in labels[split]})
    number = {value: k for k, value in enumerate(sorted({values[label] for label in set(labels["train"])}))}
    if len(number) < 2:
        raise ValueError(f"{name} needs at least 2 classes to train on, but has {len(number)}.")
    if strangers := sorted(label for label, value in values.items() if value not in number):
        raise ValueError(
            f"The {test_split} split of {name} has the class {strangers[0]!r}, which training lacks."
        )
    numbers = np.array([number[values[label]] for split in splits for label in labels[split]], np.int64)

    if test_split:
        train, test = np.split(np.arange(len(numbers)), [len(labels["train"])])
        notes = (
            []
            if test_split == "test"
            else ["The validation split is the test set: no test labels are given."]
        )
    else:
        count = max(1, round(HELD_OUT * len(numbers)))
        if len(number) > len(numbers) - count:
            raise ValueError(
                f"{name} has {len(number):,} classes in {len(numbers):,} examples, too few to hold out "
                "a test set: check which column or folder gives the label."
            )
        train, test = hold_out(numbers, count, seed=0)
        notes = [
            f"The data has no test split, so {count:,} of its {len(numbers):,} examples are held out as one."
        ]
    return Classes(splits, numbers, train, test, len(number), notes)


def comparable(labels: set[str]) -> Mapping[str, float] | Mapping[str, str]:
    """Labels that are all numbers are compared as numbers: 2 comes before 10, and 1.0 is 1."""
    try:
        numbers = {label: float(label) for label in labels}
    except ValueError:
        return {label: label for label in labels}
    exact = all(abs(number) < 2**53 for number in numbers.values())
    return numbers if exact else {label: label for label in labels}
