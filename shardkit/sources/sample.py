"""The samples that every input format is read into, and that the writer takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardkit.fields.kinds import Kind
from shardkit.fields.legend import CategoryId, Flip, Legend


class FileRange(NamedTuple):
    """Encoded image bytes inside a larger file."""

    path: str
    offset: int
    length: int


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

    def legend_of(self, split: str) -> Legend:
        ids = tuple(map(self.category_ids.get, self.classes))
        legend = Legend(category_ids=ids if set(ids) - {None} else ())
        if Kind.KEYPOINTS in self.fields_of(split).values():
            return legend._replace(keypoint_names=self.keypoint_names, flip=self.flip)
        return legend

    def fields_of(self, split: str) -> dict[str, Kind]:
        return {name: kind for name, kind in self.fields.items() if name not in self.absent.get(split, ())}
