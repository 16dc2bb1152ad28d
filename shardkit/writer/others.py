"""The small files from which timm and open_clip learn a dataset's length. wids reads the manifest itself."""

import json
from collections.abc import Mapping, Sequence
from posixpath import join

from shardkit.shards.manifest import Shard


def timm_info(splits: Mapping[str, Sequence[Shard]], *, alone: str | None = None) -> bytes:
    """For the folder that holds these splits or, with `alone`, for that split's own folder."""
    chosen = splits if alone is None else {alone: splits[alone]}
    entries = {
        name or "train": {
            "name": name or "train",
            "num_samples": sum(shard.nsamples for shard in shards),
            "filenames": [join(name if alone is None else "", shard.url) for shard in shards],
            "shard_lengths": [shard.nsamples for shard in shards],
        }
        for name, shards in chosen.items()
    }
    folders = [name for name in splits if name] if alone is None else []
    return _dump({"splits": entries, "shardkit_folders": folders})


def splits_written(info: bytes) -> list[str] | None:
    """The subfolders that were written together with this `_info.json`; None if it is not shardkit's."""
    try:
        return [str(name) for name in json.loads(info)["shardkit_folders"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def open_clip_sizes(shards: Sequence[Shard]) -> bytes:
    return _dump({shard.url: shard.nsamples for shard in shards})


def _dump(document: object) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"
