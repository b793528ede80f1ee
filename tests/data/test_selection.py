from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits


def examples(split):
    inputs, targets = split
    return Counter(zip(map(tuple, inputs.flatten(1).tolist()), targets.tolist(), strict=True))


def test_digits_splits_partition_scikit_learns_and_are_stratified(load):
    data, digits = load("digits", normalize=False), load_digits()
    assert (len(data.train[0]), len(data.test[0])) == (1437, 360)
    assert examples(data.train) + examples(data.test) == examples((torch.tensor(digits.data / 16), digits.target))
    assert np.abs(np.bincount(data.test[1]) - np.bincount(digits.target) * 360 / 1797).max() < 1


def test_validation_comes_from_training_and_leaves_the_test_set_alone(load):
    whole, data = load("digits", normalize=False), load("digits", normalize=False, validation=0.2)
    assert whole.validation is None
    assert len(data.validation[0]) == 287
    assert examples(data.train) + examples(data.validation) == examples(whole.train)
    assert examples(data.test) == examples(whole.test)


def test_subsets_are_nested_and_fixed_by_their_seed(load):
    small, large, other = (
        load("digits", normalize=False, subset=count, test_subset=count // 2, seed=seed)
        for count, seed in [(100, 0), (300, 0), (100, 1)]
    )
    assert (len(small.train[0]), len(small.test[0])) == (100, 50)
    assert examples(small.train) < examples(large.train)
    assert examples(small.test) < examples(large.test)
    assert examples(small.train) != examples(other.train)


@pytest.mark.parametrize(("exponent", "subset"), [(1.0, None), (0.5, 400), (2.0, 150)])
def test_zipf_gives_each_class_its_share(load, exponent, subset):
    data = load("digits", zipf=exponent, subset=subset)
    counts, shares = np.bincount(data.train[1], minlength=10), np.arange(1, 11) ** -exponent
    assert np.abs(counts - counts.sum() * shares / shares.sum()).max() <= 1.5
    assert counts.sum() == subset if subset else counts[0] == (load("digits").train[1] == 0).sum()
    assert len(data.test[0]) == 360


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("digits", {"subset": 5000}, "data.subset=5000, but digits has 1,437 training examples."),
        ("digits", {"test_subset": 361}, "data.test_subset=361, but digits has 360 test examples."),
        ("digits", {"subset": 1400, "validation": 0.5}, "719 training examples after data.validation=0.5"),
        ("digits", {"subset": 1000, "zipf": 1.0}, "after data.zipf=1.0"),
        ("digits", {"subset": 0}, "data.subset=0"),
        ("digits", {"seed": -1}, "data.seed=-1"),
        ("digits", {"seed": 2**32}, "data.seed=4294967296"),
        ("digits", {"validation": 1.0}, "data.validation=1.0"),
        ("digits", {"validation": 0.9999}, "leaves none"),
        ("digits", {"zipf": -1.0}, "data.zipf=-1.0"),
        ("digits", {"zipf": float("nan")}, "data.zipf=nan"),
        ("digits", {"whiten": True, "augment": True}, "turn one off"),
        ("digits", {"whiten": True, "normalize": False}, "needs data.normalize=true"),
        ("digits", {"whiten": True, "subset": 1}, "images that differ"),
        ("pydoc", {"context": 0}, "data.context=0"),
        ("pydoc", {"context": 10**6}, "a shorter context"),
        ("pydoc", {"vocab_size": 1}, "data.vocab_size=1"),
        ("mnist", {"root": "a", "path": "b"}, "give one of them"),
        ("text", {"path": "absent.txt"}, "data.path=absent.txt is not a file"),
        ("table", {"path": "folder/absent.csv"}, "data.path=folder/absent.csv is not a file"),
        ("images", {"path": ""}, "data.path is empty"),
    ],
)
def test_bad_keys_are_named(refusal, name, keys, message):
    assert message in refusal(name, **keys)
