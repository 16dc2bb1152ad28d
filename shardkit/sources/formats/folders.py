"""Reads images that have no annotation files: class folders or one flat folder, with or without splits."""

from collections import defaultdict

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import family, folder_of, folders_of, is_image_folder, name_of, split_named
from shardkit.sources.interpret.captions import attach_captions
from shardkit.sources.interpret.masks import separate_masks
from shardkit.sources.interpret.twins import refuse_twins
from shardkit.sources.values.columns import clean


def read(collected: Collected, files: list[str]) -> None:
    """`files` are captions, a text file an image."""
    listing, format = collected.matcher.listing, None if files else collected.options.format
    if format is None and not collected.mask_files:
        collected.mask_files = separate_masks(listing, None)
    if format is None and not files:
        refuse_twins(listing)
    if format is None and collected.mask_files and len(folders_of(listing.images)) == 1:
        format = "flat"  # With its masks taken out, the one folder that is left is no class.
    _read_folders(collected, format)
    if files:
        attach_captions(collected, files)


def _read_folders(collected: Collected, format: str | None) -> None:
    """`format` is "folders", "flat", or None to tell by the layout."""
    images = collected.matcher.listing.images
    top = _descend("", images) if format != "folders" else ""
    splits = _split_folders(collected, top, images, format)
    if not splits and format is None and top and not is_image_folder(name_of(top[:-1])):
        top = ""
    classes: set[str] = set()
    unlabelled = []
    for split, folder in splits or [("", top)]:
        inside = [image for image in images if image.startswith(folder)]
        if format != "folders":
            folder = _descend(folder, inside)
        children = _children(folder, inside)
        loose = children.pop("", [])
        if format == "flat" or not children:
            collected.annotations += [Annotation(image, split=split) for image in inside]
            unlabelled.append(split)
            continue
        if format is None and 2 * len(loose) > len(inside):
            raise ShardkitError(
                f"{collected.matcher.path(folder)} could be one flat folder ({counted(len(loose), 'image')} at "
                f"its top) or class folders ({some(children)}). Pass --format flat or --format folders."
            )
        collected.leave_out(loose, "in no class folder")
        for name, members in children.items():
            collected.annotations += [
                Annotation(i, label=clean(name), split=split, filename=i[len(folder) :]) for i in members
            ]
        classes |= set(children) | _empty_folders(collected, folder, children)
        if len(children) == 1 and all(folder_of(i).count("/") > folder.count("/") + 1 for i in inside):
            collected.note(
                f"There is one class. If its folders are the classes, give {folder}{min(children)}"
            )
    if format == "folders" and not classes:
        raise ShardkitError(
            f"{collected.matcher.top} has no class folders with images in them. Drop --format."
        )
    if classes:
        collected.classes = [clean(name) for name in sorted(classes)]
        collected.notes += [
            f"{split} has no class folders, so it is written without labels" for split in unlabelled
        ]
    collected.description = "class folders" if classes else "a flat folder"


def _children(folder: str, images: list[str]) -> dict[str, list[str]]:
    """The images under `folder` by the folder they are in; "" for those that are in none."""
    children = defaultdict(list)
    for image in images:
        name, slash, _ = image[len(folder) :].partition("/")
        children[name if slash else ""].append(image)
    return children


def _descend(folder: str, images: list[str]) -> str:
    """Go down through folders that only wrap others, as in `images/cats` and `train/train/cats`."""
    while len(children := _children(folder, images)) == 1 and (name := min(children)):
        below = _children(f"{folder}{name}/", images)
        repeats = split_named(name) and split_named(name) == split_named(name_of(folder[:-1]))
        wraps = not split_named(name) and (is_image_folder(name) or all(map(split_named, below)))
        if not (wraps or repeats):
            break
        folder += name + "/"
    return folder


def _split_folders(
    collected: Collected, top: str, images: list[str], format: str | None
) -> list[tuple[str, str]]:
    """Each split with its folder. A `train` beside `bus` and `car` is a class, not a split."""
    children = _children(top, images)
    splits = [(split, f"{top}{name}/") for name in children if (split := split_named(name))]
    others = [name for name in children if name and not split_named(name)]
    nested = any(set(_children(folder, children[name_of(folder[:-1])])) != {""} for _, folder in splits)
    stray = [image for name in ("", *others) for image in children.get(name, ())]
    trains = any(family(split) == "train" for split, _ in splits)
    # Images are left out only for a layout that is plainly one of splits.
    is_plain = 10 * len(stray) <= len(images) or (
        trains and (len(splits) > 1 or 2 * len(stray) < len(images))
    )
    if not splits or (format and not is_plain) or (others and format == "folders" and not nested):
        return []
    if format is None and (not is_plain or (others and not nested)):
        if len(splits) == 1 and len(others) > 1 and not nested:
            collected.note(f"{splits[0][1]} lies among class folders, so it is a class and not a split")
            return []
        raise ShardkitError(
            f"in {collected.matcher.path(top)}, {some(folder for _, folder in splits)} could be splits, or "
            f"ordinary folders beside {some(others or stray)}. Pass --format folders for classes or --format "
            "flat for none, or give one split's folder as the source."
        )
    collected.leave_out(stray, "in no split's folder")
    return splits


def _empty_folders(collected: Collected, folder: str, children: dict[str, list[str]]) -> set[str]:
    """The empty folders, which are classes too, so that the others keep ImageFolder's numbers."""
    empty = set()
    for path in collected.matcher.listing.folders:
        name = name_of(path[:-1])
        if path == f"{folder}{name}/" and name not in children:
            # Ask the disk, because a folder of masks looks empty once they are taken out of the listing.
            if any(child.name[0] != "." for child in (collected.matcher.root / path).iterdir()):
                collected.note(f"{path} holds no images of its own, so it is not a class")
            else:
                collected.note(f"{path} is empty: its class has no images there")
                empty.add(name)
    return empty
