"""The input formats: one module each, and the table of those that `--format` names.

A module in the table has `read(collected, files)`, and `detect.py` tells which files are its own.
Modules are imported on first use, so that the command line can list the formats at no cost.
"""

import importlib
from typing import Any, NamedTuple


class Format(NamedTuple):
    title: str  # its name in messages
    module: str
    endings: tuple[str, ...] = ()  # of its annotation files, the usual one first
    options: tuple[str, ...] = ()  # which of image_column, label_column and box_format apply to it
    embeds_images: bool = False  # its files may hold the images, so the source needs no image files

    def load(self) -> Any:
        return importlib.import_module(f"{__name__}.{self.module}")


_FREE_FORM = ("image_column", "label_column", "box_format")

FORMATS = {
    "folders": Format("images with no annotations", "folders"),
    "flat": Format("images with no annotations", "folders"),
    "coco": Format("COCO", "coco", ("json",), ("box_format",)),
    "voc": Format("Pascal VOC", "voc", ("xml",)),
    "yolo": Format("YOLO", "yolo", ("txt",), ("box_format",)),
    "labelme": Format("LabelMe", "labelme", ("json",), embeds_images=True),
    "json": Format("a JSON file an image", "sidecars", ("json",), _FREE_FORM),
    "table": Format("a table", "table", ("csv", "tsv", "jsonl", "ndjson", "json"), _FREE_FORM),
    "parquet": Format("Parquet", "table", ("parquet",), _FREE_FORM, embeds_images=True),
    "list": Format("lists of paths and labels", "lists", ("txt",)),
    "captions": Format("a caption an image", "folders", ("txt",)),
}


def format_name(given: str) -> str:
    """The key in `FORMATS` for what the user typed."""
    return "table" if given.lower() in ("csv", "tsv", "jsonl") else given.lower()
