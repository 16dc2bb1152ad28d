"""Tell what format a source has, and read it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.shards.fields import Kind
from shardkit.sources.arrange import arrange
from shardkit.sources.folders import find_images
from shardkit.sources.sample import Sample, Source

FORMATS = ("folders", "flat", "json", "table", "coco", "voc", "yolo", "labelme")


def open_source(
    source: Any,
    *,
    annotations: Any = None,
    format: str | None = None,
    classes: Any = None,
    box_format: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    field_types: Mapping[str, str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    seed: int = 0,
) -> Source:
    root = Path(source)
    images = find_images(root)
    if not images:
        raise ShardkitError(f"no images under {root}. Check the path.")
    names = sorted({name.partition("/")[0] for name in images if "/" in name})
    fields = {"image": Kind.IMAGE, "filename": Kind.TEXT} | ({"label": Kind.CLASS} if names else {})
    number = {name: i for i, name in enumerate(names)}
    samples = [
        Sample(name, str(root / name), {"label": number[name.partition("/")[0]]} if names else {})
        for name in images
    ]
    found = Source("class folders" if names else "a flat folder", {"": samples}, fields, names, [root])
    return arrange(found, classes=classes, split=split, split_by=split_by, seed=seed)
