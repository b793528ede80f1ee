"""Labelled text: the user's table, AG News and SST-2."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from typing_extensions import Unpack

from .cache import Entry
from .checks import require_at_least, require_room
from .dataset import Dataset
from .files import ARROW_SUFFIXES, ROW_SUFFIXES, Location, locate
from .labels import number_classes, typed_labels
from .rows import Column
from .selection import LabelledSelection, check_selection, select_labelled
from .source import Source, dataset_fields, split_tensors
from .tokens import BYTES_PER_BYTE, Tokens, encode, frequency_ranks, unknown_note

PADDING, UNKNOWN, FIRST_TOKEN = range(3)  # ids
TEXT_COLUMNS = ("text", "sentence")
BYTES_PER_POSITION = 32  # memory at the peak, for each position of each padded sentence


class SentenceOptions(LabelledSelection):
    tokens: Tokens
    vocab_size: int | None
    max_length: int
    max_gb: float


def table(path: str, text_column: str | None, label_column: str | None, **options: Unpack[SentenceOptions]) -> Dataset:
    columns = [
        Column([text_column] if text_column else TEXT_COLUMNS, "text_column"),
        Column([label_column] if label_column else ("label", "labels"), "label_column", required=True),
    ]
    return sentence_dataset(path, columns, options)


def ag_news(path: str | None, **options: Unpack[SentenceOptions]) -> Dataset:
    return published("fancyzhx/ag_news" if path is None else path, options)


def sst2(path: str | None, **options: Unpack[SentenceOptions]) -> Dataset:
    return published("stanfordnlp/sst2" if path is None else path, options)


def published(path: str, options: SentenceOptions) -> Dataset:
    return sentence_dataset(path, [Column(TEXT_COLUMNS), Column(["label"], required=True)], options)


def sentence_dataset(path: str, columns: Sequence[Column], options: SentenceOptions) -> Dataset:
    check_selection(options)
    require_at_least(1, max_length=options["max_length"])
    require_at_least(FIRST_TOKEN + 1, vocab_size=options["vocab_size"])
    location = locate(path, ARROW_SUFFIXES, ROW_SUFFIXES)
    require_room(path, BYTES_PER_BYTE * location.disk_bytes, options["max_gb"])
    recipe = [
        "table",
        location.hub_id,
        [column.names for column in columns],
        options["tokens"],
        options["max_gb"],
    ]
    source = Source(path, recipe, lambda: decode(location, columns, options), location.files)
    return Dataset(**dataset_fields("sentence", source.prepared(options, lambda entry: prepare(path, entry, options))))


def decode(location: Location, columns: Sequence[Column], options: SentenceOptions) -> Entry:
    import pyarrow as pa
    import pyarrow.compute as pc

    from .tables import as_strings, read_tables

    name = location.name
    splits, notes = read_tables(
        location, columns, lambda read: require_room(name, BYTES_PER_BYTE * read, options["max_gb"])
    )
    texts, written = {}, {}
    for split, cells in splits.items():
        text, label = (pc.utf8_trim_whitespace(as_strings(column, name)) for column in cells)
        filled = pc.or_(pc.not_equal(text, ""), pc.not_equal(label, ""))
        texts[split], written[split] = text.filter(filled), label.filter(filled).to_pylist()
    labels, label_notes = typed_labels(name, written)
    classes = number_classes(name, labels)
    used = pa.concat_arrays([chunk for split in classes.splits for chunk in texts[split].chunks])
    codes, lengths = encode(used, options["tokens"], line_ends=False)
    arrays = {
        "codes": codes,
        "lengths": lengths,
        "labels": classes.labels,
        "train": classes.train,
        "test": classes.test,
    }
    tensors = {key: torch.tensor(array) for key, array in arrays.items()}
    return Entry(tensors, notes + label_notes + classes.notes, {"num_classes": classes.count})


def prepare(name: str, decoded: Entry, options: SentenceOptions) -> Entry:
    codes, lengths, labels, train, test = (
        decoded.tensors[key].numpy() for key in ("codes", "lengths", "labels", "train", "test")
    )
    chosen = select_labelled(name, labels[train], len(test), options)
    rows = {split: (test if split == "test" else train)[indices] for split, indices in chosen.items()}
    length = options["max_length"]
    needed = BYTES_PER_POSITION * length * sum(map(len, rows.values()))
    require_room(name, needed, options["max_gb"], "lower data.max_length or data.subset")

    starts, positions = np.cumsum(lengths) - lengths, np.arange(length)
    present = {split: positions < lengths[row, None] for split, row in rows.items()}
    kept = {split: codes[(starts[row, None] + positions)[present[split]]] for split, row in rows.items()}
    if not len(kept["train"]):
        raise ValueError(f"All training texts of {name} are empty: check which column holds the text.")
    ranks, seen = frequency_ranks(kept["train"], codes.max())
    size = min(FIRST_TOKEN + seen, options["vocab_size"] or FIRST_TOKEN + seen)
    ids = np.where(FIRST_TOKEN + ranks < size, FIRST_TOKEN + ranks, UNKNOWN)

    splits = {split: (np.full(present[split].shape, PADDING, np.int64), labels[rows[split]]) for split in rows}
    for split, (inputs, _) in splits.items():
        inputs[present[split]] = ids[kept[split]]
    notes = decoded.notes + unknown_note(ids[kept["train"]] == UNKNOWN, ids[kept["test"]] == UNKNOWN, size)
    if cut := np.count_nonzero(lengths[rows["train"]] > length):
        notes.append(f"{cut:,} of {len(rows['train']):,} training texts are cut at data.max_length={length}.")
    return Entry(split_tensors(splits), notes, {**decoded.sizes, "vocab_size": size})
