"""The small files that timm, open_clip and Hugging Face datasets look for. wids reads the manifest itself."""

import json
import re
from collections.abc import Mapping, Sequence
from posixpath import join

from shardkit.shards.format.manifest import Shard
from shardkit.shards.format.names import HUGGING_FACE_NAME, OPEN_CLIP_NAME, TIMM_NAME


def side_files(splits: Mapping[str, Sequence[Shard]]) -> dict[str, bytes]:
    """By path under the destination. Each split opens alone, and the destination opens as all of them."""
    documents: dict[str, object] = {}
    for name, shards in splits.items():
        documents[join(name, OPEN_CLIP_NAME)] = {shard.url: shard.nsamples for shard in shards}
        documents |= _listings(name, {name or "train": ("", shards)})
    if "" not in splits:
        documents |= _listings("", {name: (name, shards) for name, shards in splits.items()})
    return {path: json.dumps(document, indent=1).encode() + b"\n" for path, document in documents.items()}


def splits_written(info: bytes) -> list[str] | None:
    """The subfolders that were written together with this `_info.json`; None if it is not shardkit's."""
    try:
        return [str(name) for name in json.loads(info)["shardkit_folders"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _listings(split_dir: str, splits: Mapping[str, tuple[str, Sequence[Shard]]]) -> dict[str, object]:
    """`splits` has each split's folder, relative to `split_dir`, and its shards."""
    timm = {
        name: {
            "name": name,
            "num_samples": sum(shard.nsamples for shard in shards),
            "filenames": [join(folder, shard.url) for shard in shards],
            "shard_lengths": [shard.nsamples for shard in shards],
        }
        for name, (folder, shards) in splits.items()
    }
    # Left to itself, Hugging Face takes a folder for whichever kind of file it has most of. JSON is YAML too.
    data_files = [
        {"split": re.sub(r"\W", "_", name), "path": join(folder, "shard-*.tar")}
        for name, (folder, _) in splits.items()
    ]
    return {
        join(split_dir, TIMM_NAME): {
            "splits": timm,
            "shardkit_folders": [f for f, _ in splits.values() if f],
        },
        join(split_dir, HUGGING_FACE_NAME): {
            "configs": [{"config_name": "default", "data_files": data_files}]
        },
    }
