"""Tell what format a source has, and read it."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError, counted, some
from shardkit.options import one_of
from shardkit.sources.collected import Collected, Options
from shardkit.sources.files import naming
from shardkit.sources.files.listing import Listing, ending, is_image, list_folder
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.finish.arrange import arrange
from shardkit.sources.finish.fields import assemble
from shardkit.sources.finish.splits import find_splits
from shardkit.sources.formats.coco import read_coco
from shardkit.sources.formats.folders import read_folders
from shardkit.sources.formats.labelme import read_labelme
from shardkit.sources.formats.sidecars import read_sidecars
from shardkit.sources.formats.survey import TABLE_ENDINGS, Survey, kind_of_file, survey
from shardkit.sources.formats.table import read_data_frame, read_tables
from shardkit.sources.formats.voc import read_voc
from shardkit.sources.formats.yolo import is_label_file, read_config, read_yolo
from shardkit.sources.interpret.boxes import BOX_FORMATS
from shardkit.sources.interpret.masks import attach_masks, check_mask_files, separate_masks
from shardkit.sources.sample import Source
from shardkit.sources.values.columns import FIELD_TYPES
from shardkit.storage.urls import is_url

FORMATS = ("folders", "flat", "json", "table", "coco", "voc", "yolo", "labelme")

_TITLES = {
    "json": "a JSON file an image",
    "table": "a table",
    "coco": "COCO",
    "voc": "Pascal VOC",
    "yolo": "YOLO",
    "labelme": "LabelMe",
}
_ENDINGS = {"table": (*TABLE_ENDINGS, "json"), "voc": ("xml",), "yolo": ("txt",)}
_ALIASES = dict.fromkeys(("csv", "tsv", "jsonl"), "table")
_READERS = {"json": read_sidecars, "table": read_tables, "coco": read_coco, "labelme": read_labelme}


def is_data_frame(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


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
    """Read a folder, an annotation file or a DataFrame, and check every annotation in it."""
    format = format and _ALIASES.get(format.lower(), format.lower())
    if format is not None:
        one_of("--format", format, FORMATS)
    if box_format is not None:
        one_of("--box-format", box_format, BOX_FORMATS)
    for name, kind in (field_types or {}).items():
        one_of(f"the type in --field {name}", kind, FIELD_TYPES)
    matcher, annotations, is_whole = _locate(source, annotations)
    options = Options(
        box_format,
        image_column,
        label_column,
        field_types or {},
        has_format=format is not None,
        has_classes=classes is not None,
        has_annotations=not is_whole,
    )
    collected = Collected(matcher, options)
    mask_folder = None if masks is None else Path(masks).expanduser()
    collecting = gc.isenabled()
    gc.disable()  # millions of small objects, none in a cycle: looking for cycles doubles the time
    try:
        _read(collected, annotations, format, mask_folder)
        check_mask_files(collected)
        found = assemble(collected)
        if not found.splits and not found.problems:
            raise ShardkitError(
                f"{found.description} describes no image under {matcher.top}. Check the paths."
            )
        found.roots += [mask_folder] if mask_folder else []
        return arrange(found, classes=classes, split=split, split_by=split_by, seed=seed)
    finally:
        if collecting:
            gc.enable()


def _locate(source: Any, annotations: Any) -> tuple[ImageMatcher, Any, bool]:
    """The images, the annotations if the user named them, and whether those describe a whole dataset."""
    if not is_data_frame(source):
        if is_url(source):
            raise ShardkitError("only tars can be read from a URL. Copy the images to a local folder first.")
        source = Path(source).expanduser()
        if not source.exists():
            raise ShardkitError(f"{source} does not exist. Check the path.")
        if source.is_dir():
            matcher = ImageMatcher(source, listing=list_folder(source))
            if annotations is None or is_data_frame(annotations):
                return matcher, annotations, annotations is None
            if not isinstance(annotations, str | os.PathLike):
                raise OptionError(
                    f"annotations must be a path or a DataFrame, not {type(annotations).__name__}."
                )
            path = next(
                (path for path in (Path(annotations).expanduser(), source / annotations) if path.exists()),
                None,
            )
            if path is None:
                raise ShardkitError(f"--annotations {annotations} does not exist. Check the path.")
            return matcher, path, _is_yaml(path)
        if is_image(str(source)):
            raise ShardkitError(f"{source} is one image. Give the folder that holds the images.")
    if annotations is not None:
        raise OptionError("with --annotations, the source must be the folder that holds the images.")
    if is_data_frame(source):
        return ImageMatcher(Path(), anywhere=True, listing=Listing(Path())), source, False
    root = source.parent
    if _is_yaml(source):
        config = read_config(str(source))
        if config and config.base and not _holds_images(root) and (root / config.base).is_dir():
            root /= config.base
        return ImageMatcher(root), source, True
    if naming.in_mask_folder(root.resolve().name) and not _holds_images(root):  # annotations/instances.json
        root = Path(os.path.normpath(root / ".."))
    return ImageMatcher(root, anywhere=True), source, False


def _is_yaml(path: Path) -> bool:
    return ending(path.name) in ("yaml", "yml") and path.is_file()


def _holds_images(folder: Path) -> bool:
    return bool(list_folder(folder).images)


def _read(collected: Collected, annotations: Any, format: str | None, mask_folder: Path | None) -> None:
    matcher = collected.matcher
    masks = separate_masks(matcher.listing, mask_folder) if mask_folder else []
    format, files = ("table", []) if is_data_frame(annotations) else _choose(collected, annotations, format)
    if not matcher.anywhere and not matcher.listing.images and format != "labelme":
        raise ShardkitError(
            f"no images under {matcher.top}. Give the folder that holds the images as the source."
        )
    _check_options(collected.options, format)
    if is_data_frame(annotations):
        read_data_frame(collected, annotations)
    elif format == "voc":
        read_voc(collected, files, masks)
    elif format == "yolo":
        read_yolo(collected, files, str(annotations) if annotations and _is_yaml(annotations) else None)
    elif format in _READERS:
        _READERS[format](collected, files)
    else:
        if format is None and not masks:
            masks = separate_masks(matcher.listing, None)
        one_folder = masks and len(naming.folders_of(matcher.listing.images)) == 1
        read_folders(collected, format or ("flat" if one_folder else None))
        if not masks and (mask := next((p for p in matcher.listing.images if p.endswith("_mask.png")), None)):
            collected.notes.append(
                f"{mask} is written as an image. If it is a mask, pass --masks {matcher.root}"
            )
    find_splits(collected)
    if masks and format != "voc":
        attach_masks(collected, masks)
        top = naming.common_folder(naming.folder_of(matcher.relative(mask)) for mask in masks)
        collected.description += f", with {counted(len(masks), 'mask')}" + (f" in {top}" if top else "")


def _choose(
    collected: Collected, annotations: Path | None, format: str | None
) -> tuple[str | None, list[str]]:
    """The format, and its files. No format means that there are only images."""
    matcher = collected.matcher
    if format in ("folders", "flat"):
        if annotations:
            raise OptionError(f"--format {format} reads no annotations. Drop it, or drop --annotations.")
        return format, []
    if annotations and _is_yaml(annotations):
        annotations, format = None, "yolo"
    if annotations and not annotations.is_dir():
        if ending(annotations.name) in ("xlsx", "xls", "parquet", "zip", "gz", "mat", "pkl", "npy"):
            raise ShardkitError(
                f"{annotations} is not a format that shardkit reads. Unpack it, or save it as CSV."
            )
        kind = kind_of_file(str(annotations)) if format in (None, "json") else format
        return kind if format is None or kind == "table" else format, [str(annotations)]
    listing = list_folder(annotations) if annotations else matcher.listing
    files = [os.path.join(listing.root, path) for path in listing.others]
    collected.outside = [matcher.relative(file) for file in files] if annotations else []
    found = survey(collected, files)
    if format:
        return format, found.files.get(format) or _forced(format, files, listing.root)
    if len(found.files) > 1:
        readings = [f"{_TITLES[name]} ({matcher.relative(files[0])})" for name, files in found.files.items()]
        flags = " or ".join(f"--format {name}" for name in found.files)
        raise ShardkitError(f"{listing.root} could be read as {' or as '.join(readings)}. Pass {flags}.")
    if found.unmatched and not found.files:  # the reader says what each row lacks
        return "table", found.unmatched
    format, files = next(iter(found.files.items()), (None, []))
    _account_for_the_rest(collected, found, format, files)
    if format is None and annotations:
        raise ShardkitError(
            f"--annotations {annotations} holds none for the images under {matcher.top}. Each file is named "
            "as its image; check both paths, or pass --format."
        )
    if format is None and any(folder.endswith("SegmentationClass/") for folder in listing.folders):
        return "voc", []
    return format, files


def _forced(format: str, files: list[str], root: Path) -> list[str]:
    """Every file that could be of the format, so that its reader can say what is wrong with them."""
    endings = _ENDINGS.get(format, ("json",))
    files = [file for file in files if ending(file) in endings and (format != "yolo" or is_label_file(file))]
    if not files:
        raise ShardkitError(
            f"no .{endings[0]} files under {root} to read as {_TITLES[format]}. Pass --annotations."
        )
    return files


def _account_for_the_rest(collected: Collected, found: Survey, format: str | None, files: list[str]) -> None:
    """Annotations must never be passed over in silence."""
    matcher = collected.matcher
    for file, fault in found.doubtful.items():
        relative = matcher.relative(file)
        twin = any(os.path.basename(file) == os.path.basename(other) for other in files)
        of_a_split = naming.split_of_file(relative) and any(ending(other) == ending(file) for other in files)
        if format is None and matcher.listing.images:
            raise ShardkitError(f"{fault.fatal(file)} To ignore it, pass --format flat or --format folders.")
        if twin or (of_a_split and file not in found.unmatched):
            raise fault.fatal(file)
        found.unread.append(file)
    if found.unread:
        unread = some(map(matcher.relative, sorted(found.unread)))
        collected.notes.append(f"Not read: {unread}. If one holds annotations, pass it as --annotations")


def _check_options(options: Options, format: str | None) -> None:
    free_form = format in ("json", "table")
    for flag, value, applies in (
        ("--image-column", options.image_column, free_form),
        ("--label-column", options.label_column, free_form),
        (
            "--box-format",
            options.box_format,
            free_form or format in ("coco", "yolo") or options.box_format == "xyxy",
        ),
    ):
        if value is not None and not applies:
            found = _TITLES.get(format or "", "images with no annotations")
            raise OptionError(f"{flag} does not apply to {found}. Drop it, or pass --annotations.")
