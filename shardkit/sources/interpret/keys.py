"""The names of the keys that mean something in a record. In each list, an earlier name wins."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from shardkit.sources.files.naming import plain_key

IMAGE_NAME_KEYS = ("filename", "file_name", "image", "image_path", "image_name", "imagepath", "file", "path")
IMAGE_DATA_KEYS = ("image", "img", "jpg", "jpeg", "png", "webp")
MASK_KEYS = ("mask", "mask_path", "mask_file", "mask_filename", "mask_file_name")
MASK_IMAGE_KEYS = ("annotation", "segmentation", "segmentation_mask", "seg", "label_map", "label")
BOX_KEYS = ("bboxes", "boxes", "bbox", "box", "bounding_boxes", "bounding_box", "bndbox", "box2d")
SHAPE_KEYS = ("masks", "segmentation", "segmentations", "mask")
OBJECT_LABEL_KEYS = (
    *("labels", "label", "category", "categories", "class", "classes", "class_name", "class_names"),
    *("category_name", "category_id", "category_ids", "class_id", "class_ids", "name", "names"),
)
CLASS_KEY = re.compile(r"(?i)label(?!l?e[dr])|class|categor|species|breed|diagnosis|^(?:cls|tags?)$")
# Lists under these keys describe the image, even where they happen to be as long as its list of boxes.
WHOLE_IMAGE_KEYS = re.compile(r"(?i)(?:.*_)?(?:size|shape|resolution|dims|dimensions)|image_id")

_IMAGE_COLUMN = re.compile(r"(?:image|img|photo|file|frame|picture)s?(?:file)?(?:name|path|id)?|path|fname")


def pick(keys: Iterable[str], wanted: tuple[str, ...]) -> str | None:
    """The first of `wanted` that is among `keys`, in upper or lower case, as `keys` spells it."""
    spelled = {key.lower(): key for key in keys}
    return next((spelled[name] for name in wanted if name in spelled), None)


def is_image_key(name: str) -> bool:
    """Whether a table's column is named as if it held the images' names."""
    return bool(_IMAGE_COLUMN.fullmatch(plain_key(name)))


def keys_in(records: Iterable[Iterable[str]]) -> list[str]:
    """Every key of these records, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(records)))


def columns_of(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [record.get(key) for record in records] for key in keys_in(records)}
