"""Datasets on the Hugging Face hub."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .checks import first_line
from .download import TIMEOUT
from .files import SPLITS

if TYPE_CHECKING:
    import pyarrow as pa


def hub_tables(hub_id: str) -> dict[str, pa.Table]:
    """Tables by split, mapped from the cache of `datasets` and not read into memory."""
    import datasets

    repository, _, config = hub_id.partition(":")
    # `datasets` retries an unreachable hub for minutes. Offline, it turns to its own cache at once.
    obstacle, offline = ask_once(repository), datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = offline or obstacle is not None
    counting = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a usage counter, which is no part of a download
    try:
        loaded = datasets.load_dataset(repository, config or None)
    except Exception as error:  # the hub's client, its HTTP library and each file format raise their own
        raise OSError(
            f"Could not load {hub_id} from the Hugging Face hub ({first_line(obstacle or error)}): check "
            "the name (owner/name or owner/name:config) and the network, or point data.path at a local copy."
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = offline, counting
    tables = {SPLITS[split]: part.data.table for split, part in loaded.items() if split in SPLITS}
    if "train" not in tables:
        raise ValueError(f"{hub_id} has no split named train; it has {', '.join(map(str, loaded))}.")
    return tables


def ask_once(repository: str) -> Exception | None:
    """What keeps the hub from describing this dataset, if anything does."""
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(repository, timeout=TIMEOUT)
    except Exception as error:
        return error
    return None
