"""Recognises the formats that are not read, so that each is refused by name with the step that works."""

import re
from collections import defaultdict
from contextlib import suppress

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.files.listing import ending
from shardkit.sources.files.text import Fault, read_text

_HEAD_BYTES = 1 << 16
_FILES_TO_TRY = 32
_NUMBER = r"[ \t]+-?[\d.]+(?:e[-+]?\d+)?"
_TABLES = ("json", "jsonl", "csv", "tsv")
# Each tool's files: their name, their endings, what only they hold, and the fix.
_TOOLS = (
    (
        "CVAT's own XML",
        ("xml",),
        r"<annotations>\s*<(?:version|meta|image|track)\b",
        "Export it from CVAT as COCO 1.0",
    ),
    (
        "a Label Studio export",
        _TABLES,
        r"""["'](?:(?:rectangle|polygon|keypoint|brush|ellipse)labels|from_name[^{}]*to_name)["']+\s*:"""
        r"""|["']rotation["']+\s*:[^{}]*["']original_width["']""",
        "Export it from Label Studio as COCO, or as CSV if it holds only choices",
    ),
    (
        "a VGG Image Annotator (VIA) file",
        _TABLES,
        r'"_via_(?:settings|img_metadata)"|"shape_attributes"|\bregion_shape_attributes\b|"vid_list"',
        "Export it from VIA as COCO",
    ),
    (
        "KITTI's labels",
        ("txt",),
        rf"\A\s*[A-Za-z][\w-]*(?=.*\d\.\d)(?:{_NUMBER}){{14,15}}[ \t]*(?:[\r\n]|\Z)",
        "Save the class and the box (columns 1 and 5 to 8) in one CSV, as image,label,xmin,ymin,xmax,ymax",
    ),
    (
        "DOTA's labels",
        ("txt",),
        rf"\A\s*(?:imagesource:|-?[\d.]+(?:{_NUMBER}){{7}}[ \t]+[A-Za-z][\w-]*(?:[ \t]+\d)?[ \t]*(?:[\r\n]|\Z))",
        "Convert them to YOLO's oriented boxes, which are read as polygons",
    ),
)
_ARCHIVES = dict.fromkeys(("zip", "7z", "rar"), "an archive: unpack it, and give the folder as the source")
_IMAGES = {
    "jxl": "JPEG XL: convert it to PNG, or register pillow-jxl-plugin in Python",
    **dict.fromkeys(("dcm", "dicom"), "DICOM: convert it to 16-bit PNG"),
    **dict.fromkeys(
        ("cr2", "cr3", "nef", "arw", "dng", "raf", "orf", "rw2"), "camera raw: convert it to JPEG"
    ),
    **dict.fromkeys(("exr", "hdr", "svg", "nii", "hif"), "not an image that Pillow opens: convert it to PNG"),
}
_DATA = (
    "xlsx",
    "xls",
    "ods",
    "mat",
    "pkl",
    "pickle",
    "npy",
    "npz",
    "h5",
    "gz",
    "arrow",
    "feather",
    "tfrecord",
)
MAY_HOLD_ANNOTATIONS = frozenset((*_DATA, "xml", "geojson", "odgt"))


def _tool_of(file: str) -> str | None:
    tools = [tool for tool in _TOOLS if ending(file) in tool[1]]
    with suppress(Fault):
        head = read_text(file, _HEAD_BYTES) if tools else ""
        # COCO files that were converted from a tool's may keep its keys.
        if not re.search(r'"images"\s*:\s*\[|"category_id"\s*:', head):
            return next((f"{name}. {fix}" for name, _, sign, fix in tools if re.search(sign, head)), None)
    return None


def of_other_tools(files: list[str]) -> list[str]:
    """Those of these files, which share a folder and an ending, that another tool wrote."""
    tried = files[:: len(files) // _FILES_TO_TRY + 1]
    found = list(filter(_tool_of, tried))
    return files if 2 * len(found) > len(tried) > 4 else found


def refuse(files: list[str], *, by_ending: bool = False) -> None:
    for file in files[:: len(files) // _FILES_TO_TRY + 1]:
        if tool := _tool_of(file):
            raise ShardkitError(
                f"{file} cannot be read: it is {tool}. To write the images alone, pass --format flat or "
                "--format folders."
            )
        if by_ending and (what := (_ARCHIVES | _IMAGES).get(ending(file))):
            raise ShardkitError(f"{file} is {what}.")
        if by_ending and ending(file) in _DATA:
            raise ShardkitError(f"{file} is not a format that shardkit reads. Unpack it, or save it as CSV.")


def unopened(paths: list[str]) -> list[str]:
    """A line for each kind of file that holds images and cannot be opened."""
    kinds, by_kind = _ARCHIVES | _IMAGES, defaultdict(list)
    for path in paths:
        if kind := kinds.get(ending(path)):
            by_kind[kind].append(path)
    return [
        f"Left out {counted(len(own), 'file')} ({some(own)}). Each is {kind}" for kind, own in by_kind.items()
    ]
