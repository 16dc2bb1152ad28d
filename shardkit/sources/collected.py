"""What a reader collects. Splits, classes and field kinds are settled later, the same way for all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.text import Fault, locate
from shardkit.sources.sample import MaskMaker, Problem
from shardkit.sources.values.classes import is_class_file
from shardkit.sources.values.columns import Dialect
from shardkit.sources.values.shapes import Shape


@dataclass(frozen=True)
class Options:
    """The user's choices that readers need."""

    box_format: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    field_types: Mapping[str, str] = field(default_factory=dict)
    has_format: bool = False
    has_classes: bool = False
    has_annotations: bool = False  # the user named the annotations, so nothing else is to be written


@dataclass(slots=True)
class Annotation:
    """One image and what an annotation says of it. None means that it says nothing."""

    image: str  # as the matcher gives it
    file: str = ""  # the annotation file
    where: int | str = ""  # the line or object in it
    extra: dict[str, Any] = field(default_factory=dict)  # other keys, as they were read
    label: str | None = None
    boxes: list[list[float]] | None = None
    labels: list[str] | None = None
    shapes: list[Shape] | None = None
    per_object: dict[str, list[Any]] | None = None  # other keys with one value a box
    mask: MaskMaker | None = None
    mask_a_box: bool = False  # its "mask" was a list with one mask for each box
    size: tuple[int, int] | None = None  # (height, width)
    relative: bool = False
    split: str | None = None
    name: str | None = None  # the sample's filename, where the reader knows it
    data: bytes | None = None  # the image itself, where the annotation holds it
    rejected: bool = False


@dataclass
class Collected:
    matcher: ImageMatcher
    options: Options
    description: str = ""
    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] | None = None  # where the source lists them
    dialect: Dialect = field(default_factory=Dialect)
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    accounted: set[str] = field(default_factory=set)  # images that are not merely unannotated
    outside: list[str] = field(default_factory=list)  # the files of the folder that --annotations names

    def problem(self, file: str, where: int | str, cause: str | Fault) -> None:
        if isinstance(cause, Fault):
            where, cause = where or cause.where, cause.cause
        self.problems.append(Problem(locate(file, where), cause))

    def reject(self, annotation: Annotation, cause: str | Fault, where: int | str = "") -> None:
        annotation.rejected = True
        self.problem(annotation.file or self.matcher.path(annotation.image), where or annotation.where, cause)

    def good(self) -> list[Annotation]:
        return [annotation for annotation in self.annotations if not annotation.rejected]

    def class_files(self) -> list[str]:
        """Class lists in the source, those nearest to its top first."""
        found = sorted(filter(is_class_file, self.other_files()), key=lambda path: path.count("/"))
        return [self.matcher.path(path) for path in found]

    def other_files(self) -> list[str]:
        """What is not an image, in the source and in a folder of annotations outside it."""
        return list(
            dict.fromkeys([*self.outside, *(self.matcher.listed.others if self.matcher.listed else ())])
        )
