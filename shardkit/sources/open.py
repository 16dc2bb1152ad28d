"""The one way into this package: reads files, tars or Python objects as a `Source`."""

import gc
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, ShardkitError
from shardkit.fields.kinds import free_name
from shardkit.options import one_of
from shardkit.shards.subsets import is_dataset
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import Listing, is_image, is_yaml, list_folder
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.naming import folders_of, in_mask_folder
from shardkit.sources.files.spool import LoadedSamples
from shardkit.sources.finish.coordinates import check_coordinates
from shardkit.sources.finish.fields import Assembly
from shardkit.sources.finish.keypoints import with_keypoints
from shardkit.sources.finish.labels import renumber
from shardkit.sources.finish.masks import check_white_masks
from shardkit.sources.finish.splits import divide, find_splits
from shardkit.sources.formats import FORMATS, format_name
from shardkit.sources.formats.detect import read_annotations
from shardkit.sources.formats.python import read_python
from shardkit.sources.formats.table import is_data_frame
from shardkit.sources.formats.tars import is_tars, read_dataset, read_tars
from shardkit.sources.formats.yolo import read_config
from shardkit.sources.interpret.class_folders import add_class_folders
from shardkit.sources.interpret.masks import attach_mask_files, check_mask_files, separate_masks
from shardkit.sources.interpret.pairs import attach_pairs, separate_pairs
from shardkit.sources.options import BOX_FORMATS, FRAMES, RUN_TYPES, SourceOptions
from shardkit.sources.sample import Source
from shardkit.sources.values.classes import given_classes
from shardkit.sources.values.columns import FIELD_TYPES
from shardkit.storage.urls import is_url

_FOR_ANY_SOURCE = (
    *("classes", "split", "split_by", "seed", "storage_options"),
    *("annotated_on", "keypoints", "pairs", "resizes"),
)
_FOR_TARS = ("image_column", "label_column")
_FOR_PYTHON = ("box_format", "image_column", "label_column", "field_types", "multi_label")


def open_source(source: Any, options: SourceOptions, scratch: Path, dest: str) -> Source:
    """Read a source, and check every annotation in it.

    The samples may refer to copies in the temporary folder `scratch`. `dest` is where they will be written.
    """
    options = checked(options)
    is_path = isinstance(source, str | os.PathLike)
    # A folder of images may hold a tar too. These options say that the images are meant.
    means_images = is_path and os.path.isdir(source) and (options.annotations is not None or options.format)
    if means_images and options.annotations is None and is_tars(source):
        means_images = bool(list_folder(Path(source)).images)
    if not means_images and is_tars(source):
        if not options.format:  # With one, the tars are unpacked and read as any folder is.
            # There a type only lets a field's coordinates stay as they are under a resize.
            _refuse_options(options, _FOR_TARS + ("field_types",) * options.resizes, "tars")
        _refuse_overlap([source] if is_path else source, dest)
        found = read_tars(source, options, scratch, lambda top: _read_files(_locate(top, options, scratch)))
        return _finish(found, options)
    if not is_path and not is_data_frame(source):
        _refuse_options(options, _FOR_PYTHON, "a Python source")
        # Those options ask for the values to be read anew, which only the reader of rows can do.
        if is_dataset(source) and not any(getattr(options, name) for name in (*_FOR_PYTHON, "pairs")):
            return _finish(read_dataset(source, scratch), options)
        collected = Collected(_images_around(None), options._replace(annotations=source), scratch)
        read_python(collected, source)
        found = _finish(_assemble(collected), options)
        return replace(found, splits={name: LoadedSamples(own) for name, own in found.splits.items()})
    was_enabled = gc.isenabled()
    gc.disable()  # Files make millions of small objects and no cycles. Looking for cycles doubles the time.
    try:
        return _finish(_read_files(_locate(source, options, scratch)), options)
    finally:
        if was_enabled:
            gc.enable()


def checked(options: SourceOptions) -> SourceOptions:
    """The options, with the format under its own name and the classes as a list of names."""
    if options.format is not None:
        options = options._replace(format=format_name(options.format))
        one_of("--format", options.format, FORMATS)
    if options.box_format is not None:
        one_of("--box-format (box_format=)", options.box_format, BOX_FORMATS)
    if options.annotated_on is not None:
        one_of("--annotated-on (annotated_on=)", options.annotated_on, FRAMES)
    for name, stated in options.stated_types.items():
        one_of(f"the type of {name} in --field (field_types=)", stated, (*FIELD_TYPES, *RUN_TYPES))
    _check_keypoints_and_pairs(options.keypoints, options.pairs or {})
    if options.classes is not None:
        options = options._replace(classes=given_classes(options.classes, options.storage_options))
    return options


def _check_keypoints_and_pairs(keypoints: Any, pairs: Any) -> None:
    named = isinstance(keypoints, list | tuple) and {type(name) for name in keypoints} == {str}
    if not named and not isinstance(keypoints, bool):
        raise OptionError(f"keypoints must be True or a list of the points' names, not {keypoints!r}.")
    if not isinstance(pairs, Mapping) or not all(
        isinstance(at, str | os.PathLike) and at for at in pairs.values()
    ):
        raise OptionError(f'pairs must be a mapping such as {{"depth": "depth_maps/"}}, not {pairs!r}.')
    for name in pairs:
        if not isinstance(name, str) or not name or free_name(name, ("keypoints",)) != name:
            raise OptionError(
                f"--pair: a pair cannot be called {name!r}, which means something else. Rename it."
            )


def _refuse_options(options: SourceOptions, allowed: tuple[str, ...], kind: str) -> None:
    for name, value in options._asdict().items():
        if value is not None and value is not False and name not in (*allowed, *_FOR_ANY_SOURCE):
            raise OptionError(f"The option {name} does not apply to {kind}. Leave it out.")


def _refuse_overlap(locations: list[Any], dest: str) -> None:
    """Only URLs are compared here. The writer compares local paths with `Source.roots`."""
    inner = dest.rstrip("/") + "/"
    for location in filter(is_url, locations):
        outer = location.rstrip("/") + "/"
        if inner.startswith(outer) or outer.startswith(inner):
            raise ShardkitError(
                f"The destination {dest} and the source lie one inside the other. Choose another prefix for "
                "the destination."
            )


def _locate(source: Any, options: SourceOptions, scratch: Path) -> Collected:
    """Find the folder of images and the annotations. The source may be either of them."""
    if not is_data_frame(source):
        if is_url(source):
            raise ShardkitError("only tars can be read from a URL. Copy the images to a local folder first.")
        source = Path(source).expanduser()
        if not source.exists():
            raise ShardkitError(f"{source} does not exist. Check the path.")
        if source.is_dir():
            matcher = ImageMatcher(source, listing=list_folder(source))
            return Collected(
                matcher, options._replace(annotations=resolve(options.annotations, source)), scratch
            )
        if is_image(str(source)):
            raise ShardkitError(f"{source} is one image. Give the folder that holds the images.")
    if options.annotations is not None:
        raise OptionError("with --annotations, the source must be the folder that holds the images.")
    return Collected(_images_around(source), options._replace(annotations=source), scratch)


def resolve(annotations: Any, folder: Path) -> Any:
    """A relative path may start from the working directory or from the folder of images."""
    if annotations is None or is_data_frame(annotations):
        return annotations
    if not isinstance(annotations, str | os.PathLike):
        raise OptionError(f"annotations must be a path or a DataFrame, not {type(annotations).__name__}.")
    for path in (Path(annotations).expanduser(), folder / annotations):
        if path.exists():
            return path
    raise ShardkitError(f"--annotations {annotations} does not exist. Check the path.")


def _images_around(annotations: Any) -> ImageMatcher:
    """Where to look for images when the source is an annotation file or a Python object."""
    if not isinstance(annotations, Path):
        return ImageMatcher(Path(), anywhere=True, listing=Listing(Path()))
    root = annotations.parent
    if is_yaml(annotations):
        config = read_config(str(annotations))
        if config and config.base and not list_folder(root).images and (root / config.base).is_dir():
            root /= config.base
        return ImageMatcher(root)
    if in_mask_folder(root.resolve().name) and not list_folder(root).images:  # annotations/instances.json
        root = Path(os.path.normpath(root / ".."))
    return ImageMatcher(root, anywhere=True)


def read_over(collected: Collected, before_fields: Callable[[Collected], None]) -> Source:
    """Read annotations for images that are already written. `before_fields` may change what was collected."""
    return _finish(_read_files(collected, before_fields), collected.options)


def _read_files(collected: Collected, before_fields: Callable[[Collected], None] | None = None) -> Source:
    matcher, masks = collected.matcher, collected.options.masks
    mask_folders = [] if masks is None else [Path(masks).expanduser()]
    if mask_folders:
        collected.mask_files = separate_masks(matcher.listing, mask_folders[0])
    pair_files = separate_pairs(collected) if collected.options.pairs else {}
    read_annotations(collected)
    add_class_folders(collected)
    if collected.options.pairs:
        attach_pairs(collected, pair_files)
    find_splits(collected)
    if collected.mask_files:
        attach_mask_files(collected, collected.mask_files)
        collected.description += f", with {collected.describe_files(collected.mask_files, 'mask')}"
    folders = folders_of(annotation.image for annotation in collected.annotations)
    collected.roots += (
        sorted({Path(matcher.path(f)) for f in folders}) if matcher.anywhere else [matcher.root]
    )
    collected.roots += [folder.parent if "*" in folder.name else folder for folder in mask_folders]
    found = _assemble(collected, before_fields)
    if not found.splits and not found.problems:
        raise ShardkitError(f"{found.description} describes no image under {matcher.top}. Check the paths.")
    return found


def _assemble(collected: Collected, before_fields: Callable[[Collected], None] | None = None) -> Source:
    check_mask_files(collected)
    if before_fields:
        before_fields(collected)
    found = Assembly(collected).source()
    return with_keypoints(found, collected.options) if any(found.splits.values()) else found


def _finish(source: Source, options: SourceOptions) -> Source:
    if options.keypoints and any(source.splits.values()):  # Tars have theirs read only on request.
        source = with_keypoints(source, options)
    source = check_white_masks(source)
    if options.classes is not None:
        source = renumber(source, options.classes)
    if (options.split or options.split_by is not None) and any(source.splits.values()):
        source = divide(source, options)
    check_coordinates(source, options)
    return source
