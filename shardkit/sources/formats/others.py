"""Recognises the formats that are not read, so that each is refused by name with the step that works."""

from collections import defaultdict

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.files.listing import ending
from shardkit.sources.files.text import Fault, lines_of
from shardkit.sources.values.columns import to_number

# What to say of a tool's files, and the words that only they hold.
_TOOLS = {
    "CVAT's own XML. Export it from CVAT as COCO 1.0": ("<annotations>",),
    "a Label Studio export. Export it as COCO, or as CSV if it holds only choices": (
        *('"from_name"', 'rectanglelabels"', 'polygonlabels"', 'keypointlabels"', 'brushlabels"'),
        'ellipselabels"',
    ),
    "a VGG Image Annotator (VIA) file. Export it as COCO": ("shape_attributes", '"_via_', '"vid_list"'),
}
_KITTI = "KITTI's labels. Save columns 1 and 5 to 8 in one CSV, as image,label,xmin,ymin,xmax,ymax"
_DOTA = "DOTA's labels. Convert them to YOLO's oriented boxes, which are read as polygons"
_UNOPENED = {
    **dict.fromkeys(("zip", "7z", "rar"), "an archive: unpack it, and give the folder as the source"),
    "jxl": "JPEG XL: convert it to PNG, or register pillow-jxl-plugin in Python",
    **dict.fromkeys(("dcm", "dicom"), "DICOM: convert it to 16-bit PNG"),
    **dict.fromkeys(("cr2", "cr3", "nef", "arw", "dng", "raf", "orf"), "camera raw: convert it to JPEG"),
    **dict.fromkeys(("exr", "hdr", "svg", "nii", "hif"), "not an image that Pillow opens: convert it to PNG"),
}
DATA_ENDINGS = (
    *("xlsx", "xls", "ods", "mat", "pkl", "pickle", "npy", "npz", "h5", "gz", "arrow", "feather", "tfrecord"),
    *("geojson", "odgt"),
)


class OtherTool(Fault):
    """A sound file, in a format that is not read."""


def refuse_tool(extension: str, head: str) -> None:
    """`head` is the first text of a file."""
    if extension == "txt":
        first = lines_of(head.lstrip())[0].split()
        kinds = "".join("w" if to_number(word) is None else "n" for word in first[:20])
        if kinds in ("w" + 14 * "n", "w" + 15 * "n") and "." in first[1] and not ending(first[0]):
            raise OtherTool(f"it is {_KITTI}.")
        if kinds in (8 * "n" + "w", 8 * "n" + "wn") or head.startswith("imagesource:"):
            raise OtherTool(f"it is {_DOTA}.")
    elif '"images"' not in head and '"category_id"' not in head:  # COCO may keep the keys of a tool.
        for tool, signs in _TOOLS.items():
            if any(sign in head for sign in signs):
                raise OtherTool(f"it is {tool}.")


def refuse_ending(file: str) -> None:
    if what := _UNOPENED.get(ending(file)):
        raise ShardkitError(f"{file} is {what}.")
    if ending(file) in DATA_ENDINGS:
        raise ShardkitError(f"{file} is not a format that shardkit reads. Unpack it, or save it as CSV.")


def unopened(paths: list[str]) -> list[str]:
    """A line for each kind of file that holds images and cannot be opened."""
    by_kind = defaultdict(list)
    for path in paths:
        if kind := _UNOPENED.get(ending(path)):
            by_kind[kind].append(path)
    return [
        f"Left out {counted(len(own), 'file')} ({some(own)}). Each is {kind}" for kind, own in by_kind.items()
    ]
