"""Image files: a folder for each class, or a table of encoded images such as the hub's."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from typing_extensions import Unpack

from .cache import Entry
from .checks import first_line, require_at_least, require_room
from .dataset import Dataset
from .files import ARROW_SUFFIXES, SPLITS, Location, group_by_split, locate
from .labels import number_classes
from .pixels import ImageOptions, image_dataset
from .rows import Column
from .source import Source, split_tensors

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
IMAGE_COLUMNS = ("image", "img")
BYTES_PER_VALUE = 6  # decoded, selected and as a float
Encoded = tuple[str, Path | bytes]  # an image's name in messages, and its file
Listing = tuple[dict[str, list[Encoded]], dict[str, list[str]], list[str]]  # images, labels and notes


def load(
    path: str,
    size: int,
    flip: bool,
    image_column: str | None,
    label_column: str | None,
    max_gb: float,
    **options: Unpack[ImageOptions],
) -> Dataset:
    if flip and not options["augment"]:
        raise ValueError("data.flip=true is a part of augmentation, so it needs data.augment=true.")
    columns = [
        Column([image_column] if image_column else IMAGE_COLUMNS, "image_column"),
        Column([label_column] if label_column else ("label", "labels", "fine_label"), "label_column"),
    ]
    source = image_source(path, size, columns, max_gb)
    if (image_column or label_column) and is_class_folder(Location(path, dict(source.files))):
        raise ValueError(f"{path} holds image files, not a table: leave data.image_column and data.label_column out.")
    return image_dataset(source, options, flip)


def is_class_folder(location: Location) -> bool:
    return not location.hub_id and not location.holds(ARROW_SUFFIXES)


def image_source(path: str, size: int, columns: Sequence[Column], max_gb: float) -> Source:
    require_at_least(1, size=size)
    location = locate(path, ARROW_SUFFIXES, IMAGE_SUFFIXES)

    def decode() -> Entry:
        folder = is_class_folder(location)
        images, labels, notes = list_folder(location) if folder else list_table(location, columns, max_gb)
        classes = number_classes(path, labels)
        used = [image for split in classes.splits for image in images[split]]
        require_room(path, len(used) * 3 * size**2 * BYTES_PER_VALUE, max_gb, "lower data.size")
        pixels, resized = decode_images(used, size)
        if resized:
            notes.append(f"{resized:,} of {len(used):,} images are resized and cropped to {size}×{size}.")
        chosen = {"train": classes.train, "test": classes.test}
        splits = {split: (pixels[indices], classes.labels[indices]) for split, indices in chosen.items()}
        return Entry(split_tensors(splits), notes + classes.notes, {"num_classes": classes.count})

    recipe = ["images", location.hub_id, size, [column.names for column in columns], max_gb]
    return Source(path, recipe, decode, location.files)


def list_folder(location: Location) -> Listing:
    """The layout is CLASS/IMAGE or SPLIT/CLASS/IMAGE. A class may have folders of its own."""
    parts = {name: name.split("/") for name in location.files if "/" in name}
    groups, notes = group_by_split({name: SPLITS.get(parts[name][0].lower()) for name in parts})
    depth = int(len(groups) > 1 or len({folders[0] for folders in parts.values()}) == 1)
    groups = {split: [name for name in names if len(parts[name]) > depth + 1] for split, names in groups.items()}
    if not groups["train"]:
        raise ValueError(f"{location.name} needs a folder of images for each class, such as cat/ and dog/.")
    if loose := [name for name in location.files if name.count("/") <= depth]:
        notes.append(f"Images outside a class's folder are left out: {len(loose):,}, such as {loose[0]}.")
    images: dict[str, list[Encoded]] = {
        split: [(str(location.files[name]), location.files[name]) for name in names] for split, names in groups.items()
    }
    return images, {split: [parts[name][depth] for name in names] for split, names in groups.items()}, notes


def list_table(location: Location, columns: Sequence[Column], max_gb: float) -> Listing:
    from .tables import as_strings, read_tables

    splits, notes = read_tables(location, columns, lambda read: require_room(location.name, 2 * read, max_gb))
    images: dict[str, list[Encoded]] = {split: [] for split in splits}
    for split, (cells, _) in splits.items():
        for row, cell in enumerate(cells.to_pylist(), 1):
            name = f"Row {row:,} of the {split} split of {location.name}"
            if isinstance(cell, dict):  # the hub's form, in which a downloaded file may stand for the bytes
                cell = cell.get("bytes") or (location.hub_id and cell.get("path") and Path(cell["path"]))
            if not isinstance(cell, bytes | Path):
                raise ValueError(f"{name} holds no encoded image.")
            images[split].append((name, cell))
    labels = {split: as_strings(cells, location.name).to_pylist() for split, (_, cells) in splits.items()}
    return images, labels, notes


def decode_images(images: Sequence[Encoded], size: int) -> tuple[np.ndarray, int]:
    """Bytes of shape (N, channels, size, size), one channel if all are grey; and how many were resized."""
    from PIL.Image import DecompressionBombWarning

    pixels = np.empty((len(images), 3, size, size), np.uint8)
    colour, resized = np.zeros((2, len(images)), bool)

    def fill(start: int) -> None:
        for k, (name, file) in enumerate(images[start : start + 64], start):
            try:
                image, resized[k] = decode_image(file, size)
            except Exception as error:  # each of Pillow's formats fails in its own way
                cause = "unknown format" if "cannot identify" in str(error) else first_line(error)
                raise ValueError(f"{name} is not a readable image ({cause}): replace or remove it.") from error
            pixels[k], colour[k] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), image.mode == "RGB"

    with warnings.catch_warnings(), ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
        warnings.simplefilter("error", DecompressionBombWarning)  # over 89 million pixels, seen in the header
        list(pool.map(fill, range(0, len(images), 64)))
    return pixels if colour.any() else pixels[:, :1], int(resized.sum())


def decode_image(file: Path | bytes, size: int) -> tuple[Image, bool]:
    """The centre square as a viewer would show it, in mode L or RGB; and whether it had another size."""
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as opened:
        resized = opened.size != (size, size)
        opened.draft(None, (2 * size, 2 * size))  # JPEG can skip detail that would be scaled away
        opened.load()
        ImageOps.exif_transpose(opened, in_place=True)
        image = eight_bit(opened)
    return ImageOps.fit(image, (size, size)) if resized else image, resized


def eight_bit(image: Image) -> Image:
    from PIL import Image

    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # convert() would clip 16 bits, not scale them
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
