import json
import string
import unicodedata
from collections import Counter

import numpy as np
import pytest
import torch

TEXT = "".join(np.random.default_rng(0).choice(list("aaaabbbcc é\n"), 999)) + "\n"


def write(path, text, **options):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, **{"encoding": "utf-8", **options})
    return path


def ids(tokens, training):
    counts = Counter(training)
    vocabulary = sorted(counts, key=lambda token: (-counts[token], token))
    return [vocabulary.index(token) for token in tokens]


def test_windows_tile_the_text_and_the_last_tenth_is_the_test(load, tmp_path):
    data = load("text", path=write(tmp_path / "a.txt", TEXT), context=8)
    stream = ids(TEXT, TEXT[:900])
    assert data.train[0].flatten().tolist() == stream[:896]
    assert data.train[1].flatten().tolist() == stream[1:897]
    assert data.test[0].flatten().tolist() == stream[900:996]
    assert data.test[1].flatten().tolist() == stream[901:997]
    assert data.notes == ("The text has no test split, so its last 10% is held out as one.",)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TEXT, {"encoding": "utf-8-sig"}),
        (TEXT, {"newline": "\r\n"}),
        (TEXT, {"newline": "\r"}),
        (unicodedata.normalize("NFD", TEXT), {}),
    ],
    ids=["byte-order mark", "windows", "old mac", "decomposed"],
)
def test_a_text_as_people_save_it_loads_like_a_clean_one(load, tmp_path, text, options):
    clean = load("text", path=write(tmp_path / "a.txt", TEXT))
    assert load("text", path=write(tmp_path / "b.TXT", text, **options)).fingerprint == clean.fingerprint


def test_a_folder_and_a_table_are_read_end_to_end(load, tmp_path):
    lines = TEXT.splitlines()
    write(tmp_path / "parts/1 the train.txt", "\n".join(lines[:30]) + "\n")
    write(tmp_path / "parts/2.md", "\n".join(lines[30:]) + "\n")
    table = write(tmp_path / "a.jsonl", "".join(json.dumps({"line": line}) + "\n" for line in lines))
    expected = load("text", path=write(tmp_path / "a.txt", TEXT)).fingerprint
    assert load("text", path=tmp_path / "parts").fingerprint == expected
    assert load("text", path=table, text_column="line").fingerprint == expected


def test_words_are_lower_case_runs_marks_and_line_ends(load, tmp_path):
    for split in ("train", "test"):
        write(tmp_path / f"{split}.txt", "The  café's 42\tcats, THE\u00a0end.\n" * 4)
    tokens = ["the", "café", "'", "s", "42", "cats", ",", "the", "end", ".", "<eos>"] * 4
    data = load("text", path=tmp_path, tokens="word", context=43)
    assert data.train[0][0].tolist() == ids(tokens, tokens)[:43]


def test_the_vocabulary_comes_from_the_training_text_alone(load, tmp_path):
    write(tmp_path / "train.txt", TEXT)
    write(tmp_path / "test.txt", TEXT)
    same = load("text", path=tmp_path)
    write(tmp_path / "test.txt", string.ascii_uppercase * 3)
    other = load("text", path=tmp_path)
    assert other.spec == same.spec
    assert torch.equal(other.train[0], same.train[0])
    assert (other.test[0] == same.spec.vocab_size - 1).all()
    assert "100% of the test tokens are outside the vocabulary" in other.notes[0]


def test_tokens_past_the_cap_share_the_last_id(load, tmp_path):
    data = load("text", path=write(tmp_path / "a.txt", TEXT), vocab_size=3)
    assert data.spec.num_classes == data.spec.vocab_size == 3
    assert data.train[0].flatten().tolist() == [{"a": 0, "b": 1}.get(char, 2) for char in TEXT[:896]]


@pytest.mark.parametrize("subset", [None, 1, 5])
def test_shifted_windows_start_anywhere_in_training_and_never_leave_it(load, tmp_path, subset):
    path = write(tmp_path / "a.txt", "".join(map(chr, range(0x4E00, 0x4E00 + 100))))  # each character once
    data = load("text", path=path, context=4, augment=True, subset=subset, validation=0.2)
    count = len(data.train[0])
    place = {token: k for k, token in enumerate([*data.train[0].flatten().tolist(), data.train[1][-1, -1].item()])}
    assert len(place) == 4 * count + 1

    rng = np.random.default_rng(0)
    batch = data.batch(torch.from_numpy(data.draw(rng.integers(count, size=(2, 1000)), rng)))
    inputs, targets = (part.apply_(place.__getitem__) for part in batch)
    assert torch.equal(inputs, inputs[..., :1] + torch.arange(4))
    assert torch.equal(targets, inputs + 1)
    assert inputs[..., 0].unique().tolist() == list(range(4 * count - 3))


def test_validation_is_the_end_of_the_training_text(load, tmp_path):
    path = write(tmp_path / "a.txt", TEXT)
    data = load("text", path=path, context=8, validation=0.25)
    assert len(data.validation[0]) == 28
    assert torch.cat([data.train[0], data.validation[0]]).flatten().tolist() == ids(TEXT[:896], TEXT[:672])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "a.txt is empty."),
        (b"\xef\xbb\xbf \r\n", "a.txt is empty."),
        (b"ok\ncaf\xe9", "a.txt is not UTF-8 text (line 2)"),
        ("text".encode("utf-16-le"), "a.txt is not UTF-8 text"),
        (b"too short", "use a longer text"),
        (b"a" * 1000, "nothing to predict"),
    ],
)
def test_a_text_that_cannot_be_used_says_why(refusal, tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    assert message in refusal("text", path=tmp_path / "a.txt")


@pytest.mark.parametrize("name", ["text", "table"])
def test_a_file_over_the_limit_is_refused_unread(refusal, tmp_path, name):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(10**9)  # sparse, and all zero bytes, which reading would refuse in other words
    assert "over the limit data.max_gb=4" in refusal(name, path=tmp_path / "huge.txt")


def test_shakespeare_has_nanogpts_vocabulary_and_split(load, shared):
    data = load("shakespeare", path=shared / "tinyshakespeare/input.txt", context=1)
    assert (data.spec.vocab_size, len(data.train[0]) + 1, len(data.test[0]) + 1) == (65, 1_003_854, 111_540)


def test_wikitext2_has_its_published_counts(load, shared):
    data = load("wikitext2", path=shared / "wikitext2", context=1, vocab_size=None)
    assert (data.spec.vocab_size, len(data.train[0]) + 1, len(data.test[0]) + 1) == (
        33_278,
        2_088_628,
        245_569,
    )
