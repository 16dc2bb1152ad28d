"""The names of the files that a write makes."""

import posixpath
import re

from shardkit.shards.format.index import BLOCKS_NAME
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.storage.local import PARTIAL

JOB_NAME = "shardkit.job"  # there from the start of a write to its end
COLUMNS_NAME = "columns.index"
TIMM_NAME = "_info.json"
OPEN_CLIP_NAME = "sizes.json"
HUGGING_FACE_NAME = ".huggingface.yaml"
FIXED_NAMES = (
    MANIFEST_NAME,
    BLOCKS_NAME,
    COLUMNS_NAME,
    TIMM_NAME,
    OPEN_CLIP_NAME,
    HUGGING_FACE_NAME,
    JOB_NAME,
)

_NUMBERED = re.compile(r"shard-\d{6,}\.(tar|index|receipt)")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def receipt_name(number: int) -> str:
    return f"shard-{number:06d}.receipt"


def is_output(path: str) -> bool:
    """Whether a write could make a file of this name."""
    name = posixpath.basename(path)
    return name in FIXED_NAMES or bool(_NUMBERED.fullmatch(name))


def is_partial(path: str) -> bool:
    """Whether this is what a killed write leaves of a file that it had open."""
    match = PARTIAL.fullmatch(posixpath.basename(path))
    return match is not None and is_output(match[1])
