"""The samples that every input format is read into, and that the writer takes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardkit.errors import ShardkitError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import CategoryId, Flip, Legend
from shardkit.fields.move import Frame
from shardkit.images.pillow import open_image, own_values

UNRECORDED = Frame(0, 0, 1)  # the origin of an image whose dataset does not say what it was made from


class FileRange(NamedTuple):
    """Encoded image bytes inside a larger file."""

    path: str
    offset: int
    length: int
    # For an image that shardkit wrote, and so has checked: the offset and length of its seek index.
    seek: tuple[int, int] | None = None


class StoredMask(NamedTuple):
    """A mask that shardkit wrote. It is drawn only if it must change."""

    png: bytes

    def __call__(self, height: int, width: int) -> Any:
        ids = own_values(open_image(self.png, max_pixels=sys.maxsize))
        return ids if ids.itemsize == 1 else ids.astype("=u2")


class Redrawn(NamedTuple):
    """The fields of a written sample that were annotated anew, and the image that they are measured on."""

    names: tuple[str, ...]
    frame: Frame


@dataclass(slots=True)
class Sample:
    """One image and its annotations. Small and picklable: pixels are read later, in a worker."""

    filename: str  # relative to the source's image folder, with forward slashes
    image: str | bytes | FileRange  # a path, or the encoded image
    # By field name, in the form that fields/kinds.py gives for a record, with two exceptions. "mask" and
    # "masks" are picklable callables that take the (height, width) of the annotated image and return that
    # form, so that masks are drawn in workers; "mask" is None for an image that has none. Boxes are not
    # yet clipped. A pair is held as `image` is, and keypoints are in the boxes' unit.
    values: dict[str, Any]
    stated_size: tuple[int, int] | None = None  # (height, width) as the annotations give it
    relative_boxes: bool = False  # whether boxes are fractions of the image's width and height
    origin: Frame | None = None  # the source's image, if an earlier write resized or turned it
    redrawn: Redrawn | None = None
    members: dict[str, bytes] | None = None  # of its tar, by extension, to be kept for other readers
    member_names: dict[str, str] | None = None  # by field, the extensions of its image, mask and pairs there


def read_image(image: str | bytes | FileRange, most: int | None = None) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, FileRange):
        with open(image.path, "rb") as file:
            file.seek(image.offset)
            return file.read(min(image.length, most or image.length))
    with open(image, "rb", buffering=0) as whole:
        return whole.read(most)


MaskMaker = Callable[[int, int], Any]


class Problem(NamedTuple):
    """Why something in the source cannot be written."""

    where: str  # the file, and the line or object
    cause: str  # what was found, and the fix


@dataclass
class Source:
    description: str  # what was found, for the summary: "COCO (annotations/instances.json)"
    splits: dict[str, Sequence[Sample]]  # by folder under the destination; "" is the destination itself
    fields: dict[str, Kind]  # "image" and "filename" included
    classes: list[str] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)  # what is read; the destination may not lie inside
    notes: list[str] = field(default_factory=list)  # lines for the summary
    problems: list[Problem] = field(default_factory=list)  # their samples are not in `splits`
    # By split, the fields that its samples do not have, such as the label of a test split.
    absent: dict[str, set[str]] = field(default_factory=dict)
    keypoint_names: tuple[str, ...] = ()
    flip: Flip = None
    category_ids: dict[str, CategoryId] = field(default_factory=dict)  # COCO's, by class name
    white: int = 0  # of 16-bit images that will be copied with no decode
    names_masks: bool | None = None  # whether the ids in "mask" are places in `classes`, if that is known
    is_shuffled: bool = False  # its samples are written in the order that they have
    encoding: str = "keep"  # the one that keeps its images as they are
    unmoved: set[str] = field(default_factory=set)  # the arrays that lie on the image, and cannot follow it

    def legend_of(self, split: str) -> Legend:
        ids = tuple(map(self.category_ids.get, self.classes))
        unmoved = tuple(sorted(self.unmoved & self.fields_of(split).keys()))
        legend = Legend(category_ids=ids if set(ids) - {None} else (), unmoved=unmoved)
        if Kind.KEYPOINTS in self.fields_of(split).values():
            return legend._replace(keypoint_names=self.keypoint_names, flip=self.flip)
        return legend

    def change_values(self, split: str, change: Callable[[Sample], dict[str, Any]]) -> None:
        """Give each sample the values that `change` returns. One for which it raises becomes a problem."""
        samples, self.splits[split] = self.splits[split], (kept := list[Sample]())
        for sample in samples:
            try:
                kept.append(replace(sample, values=sample.values | change(sample)))
            except ShardkitError as error:
                where = sample.image if isinstance(sample.image, str) else sample.filename
                self.problems.append(Problem(where, str(error)))

    def fields_of(self, split: str) -> dict[str, Kind]:
        return {name: kind for name, kind in self.fields.items() if name not in self.absent.get(split, ())}
