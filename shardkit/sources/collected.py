"""What a format's reader collects from files. `finish/` settles splits, classes and fields from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardkit.errors import counted, some
from shardkit.fields.legend import CategoryId, Flip
from shardkit.sources.files.listing import image_sizes, is_yaml
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.naming import common_folder, folder_of, spelled
from shardkit.sources.files.text import Fault, locate
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import FileRange, MaskMaker, Problem
from shardkit.sources.values.classes import is_class_file
from shardkit.sources.values.columns import Notation, to_number
from shardkit.sources.values.shapes import Shape


@dataclass(slots=True)
class Annotation:
    """One image and what a file says of it. None means that the file says nothing."""

    image: str  # the path that `ImageMatcher` gives
    file: str = ""  # the annotation file; empty for an image that has none
    where: int | str = ""  # the line or object in that file
    extra: dict[str, Any] = field(default_factory=dict)  # other keys, as they were read
    label: str | None = None
    boxes: list[list[float]] | None = None
    labels: list[str] | None = None
    shapes: list[Shape] | None = None
    per_object: dict[str, list[Any]] | None = None  # other keys that have one value for each box
    mask: MaskMaker | None = None
    pairs: dict[str, str | FileRange] | None = None  # each further image, by name
    size: tuple[int, int] | None = None  # (height, width), where the file states it
    relative: bool = False  # boxes and polygons are fractions of the image's width and height
    split: str | None = None
    filename: str | None = None  # the sample's name, if it is not to be made from the path
    data: bytes | FileRange | None = None  # the encoded image, where the file embeds it
    members: dict[str, Any] | None = None  # see `Sample`
    rejected: bool = False


@dataclass
class Collected:
    matcher: ImageMatcher
    options: SourceOptions  # its `annotations` is a Path that exists, a Python object, or None
    scratch: Path  # a temporary folder, for images that a file embeds
    description: str = ""  # what was found, for the summary
    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] | None = None  # where the source lists them
    numbers: dict[str, int] | None = None  # each label's place in `classes`, where labels are not their names
    names_masks: bool = False  # the masks' ids are places in `classes`
    has_doubt: bool = False  # a flag of -1 is known to mean uncertain
    numbered_colours: bool = False  # the masks' ids were made up here, so no list names them
    notation: Notation = field(default_factory=Notation)
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    mask_files: list[str] = field(default_factory=list)  # mask images that are yet to be paired by name
    accounted: set[str] = field(default_factory=set)  # images that a note or a problem explains, and masks
    outside: list[str] = field(default_factory=list)  # the files of the folder that --annotations names
    joins_folders: bool = False  # class folders for train are read too, even under --annotations
    roots: list[Path] = field(default_factory=list)  # folders that are read, besides the source's
    keypoint_names: tuple[str, ...] = ()
    flip: Flip = None
    category_ids: dict[str, CategoryId] = field(default_factory=dict)  # COCO's, by class name

    @property
    def only_annotated(self) -> bool:
        """Whether the user named the annotations, so that no other image is written.

        A YOLO data file does not count, because it describes a whole dataset.
        """
        return self.options.annotations is not None and not is_yaml(self.options.annotations)

    def good(self) -> list[Annotation]:
        return [annotation for annotation in self.annotations if not annotation.rejected]

    def known_images(self) -> set[str]:
        return self.accounted.union(annotation.image for annotation in self.annotations)

    def sizes(self, annotation: Annotation) -> list[tuple[int, int]]:
        """The (height, width) of its image: upright, then as stored if EXIF turns it."""
        return image_sizes(annotation.data) if annotation.data else self.matcher.sizes(annotation.image)

    def spell_options(self, keys: list[str]) -> None:
        """Make the options name the columns as these keys spell them."""
        options = self.options
        self.options = options._replace(
            image_column=options.image_column and spelled(options.image_column, keys),
            label_column=options.label_column and spelled(options.label_column, keys),
            field_types={spelled(key, keys): kind for key, kind in options.stated_types.items()},
        )

    def note(self, line: str) -> None:
        self.notes.append(line)

    def problem(self, file: str, where: int | str, cause: str | Fault) -> None:
        if isinstance(cause, Fault):
            where, cause = where or cause.where, cause.cause
        self.problems.append(Problem(locate(file, where), cause))

    def reject(self, annotation: Annotation, cause: str | Fault, where: int | str = "") -> None:
        annotation.rejected = True
        self.problem(annotation.file or self.matcher.path(annotation.image), where or annotation.where, cause)

    @contextmanager
    def checking(self, annotation: Annotation, where: int | str = "") -> Iterator[None]:
        """Wrap work on one annotation, so that a fault rejects it."""
        try:
            yield
        except Fault as fault:
            self.reject(annotation, fault, where)

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Wrap the reading of a file that describes one image, so that a fault costs only that image."""
        try:
            yield
        except Fault as fault:
            self.problem(file, "", fault)
            self.accounted.update(self.matcher.beside(file))

    def leave_out(self, images: list[str], why: str, hint: str = "") -> None:
        if images:
            self.accounted.update(images)
            self.note(f"Left out {counted(len(images), 'image')} {why}: {some(images)}{hint}")

    def add_unannotated(self, images: list[str], split: str) -> None:
        self.annotations += [Annotation(image, split=split) for image in images]
        self.note(f"{split}: {counted(len(images), 'image')} with no annotation, written without")

    def describe_files(self, files: list[str], noun: str = "file") -> str:
        top = common_folder(folder_of(self.matcher.relative(file)) for file in files)
        return counted(len(files), noun) + (f" in {top}" if top else "")

    def class_files(self) -> list[str]:
        """The class lists in the source, those nearest to its top first."""
        found = sorted(filter(is_class_file, self.other_files()), key=lambda path: path.count("/"))
        return [self.matcher.path(path) for path in found]

    def other_files(self) -> list[str]:
        """Every file that is not an image, in the source and in a folder of annotations outside it."""
        inside = self.matcher.listed.others if self.matcher.listed else []
        return list(dict.fromkeys(self.outside + inside))


def stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """The image size that a file states, or None: tools write 0 or nothing where they do not know it."""
    sides: list[Any] = [to_number(side) if isinstance(side, str) else side for side in (height, width)]
    if all(type(side) in (int, float) and 1 <= side < 1 << 31 for side in sides):
        return round(sides[0]), round(sides[1])
    return None
