"""The user's choices about how a source is read. The command line imports this, so it stays light."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
RUN_TYPES = ("rle", "rle-rows")  # for --field: run-length masks, down the columns or along the rows
FRAMES = ("stored", "upright", "shards")


class SourceOptions(NamedTuple):
    """The keywords of `shardkit.write` that concern the source, which its docstring describes."""

    annotations: Any = None
    format: str | None = None
    classes: Any = None
    box_format: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    multi_label: bool = False
    annotated_on: str | None = None
    field_types: Mapping[str, str] | None = None
    masks: str | os.PathLike[str] | None = None
    keypoints: bool | Sequence[str] = False
    pairs: Mapping[str, str | os.PathLike[str]] | None = None
    split: Mapping[str, float] | None = None
    split_by: str | None = None
    seed: int = 0
    storage_options: Mapping[str, Any] | None = None
    resizes: bool = False  # whether the images will be stored at another size

    @property
    def paired(self) -> dict[str, str]:
        return {name: os.fspath(where) for name, where in (self.pairs or {}).items()}

    @property
    def stated_types(self) -> Mapping[str, str]:
        return self.field_types or {}
