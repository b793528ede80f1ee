"""scikit-learn's 1,797 digits of 8×8 pixels, which need no download."""

from __future__ import annotations

import numpy as np
from typing_extensions import Unpack

from .cache import Entry
from .dataset import Dataset
from .pixels import ImageOptions, image_dataset
from .selection import hold_out
from .source import Source, split_tensors


def load(**options: Unpack[ImageOptions]) -> Dataset:
    return image_dataset(Source("digits", ["digits"], decode), options, flip=False, white=16)


def decode() -> Entry:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels, labels = digits.images[:, None].astype(np.uint8), digits.target.astype(np.int64)
    train, test = hold_out(labels, 360, seed=0)
    splits = {"train": (pixels[train], labels[train]), "test": (pixels[test], labels[test])}
    return Entry(split_tensors(splits), sizes={"num_classes": 10})
