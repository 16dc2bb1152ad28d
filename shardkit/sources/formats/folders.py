"""Reads images that have no annotation files: class folders or one flat folder, with or without splits."""

from collections import defaultdict

from shardkit.errors import ShardkitError, counted, some
from shardkit.shards.splits import without_splits
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files import naming
from shardkit.sources.files.naming import family, folder_of, folders_of, is_image_folder, name_of
from shardkit.sources.files.text import Fault, lines_of, read_text
from shardkit.sources.interpret.masks import separate_masks
from shardkit.sources.interpret.pairs import refuse_halves
from shardkit.sources.values.columns import clean

_SETTLE = (
    "Pass --format folders for classes or --format flat for none, or give one split's folder as the source."
)


def read(collected: Collected, files: list[str]) -> None:
    """`files` are captions, a text file an image."""
    listing, format = collected.matcher.listing, None if files else collected.options.format
    if format is None and not collected.mask_files:
        collected.mask_files = separate_masks(listing, None)
    if format is None and not files:
        refuse_halves(collected)
    # With its masks taken out, the one folder that is left is no class. Nor are Cityscapes' cities.
    is_flat = len(folders_of(listing.images)) == 1 or any("_leftImg8bit." in i for i in listing.images[:1])
    if format is None and collected.mask_files and is_flat:
        format = "flat"
    _read_folders(collected, format)
    if files:
        _attach_captions(collected, files)


def _read_folders(collected: Collected, format: str | None) -> None:
    """`format` is "folders", "flat", or None to tell by the layout."""
    images = collected.matcher.listing.images
    top = _descend(collected, "", images) if format != "folders" else ""
    splits = _split_folders(collected, top, images, format)
    if not splits and format is None and top and not is_image_folder(name_of(top[:-1])):
        top = ""
    name_classes = len({split for split, _ in splits}) < len(splits)  # as in trainA, trainB, testA and testB
    classes: set[str] = set()
    unlabelled = []
    for split, start in splits or [("", top)]:
        inside = [image for image in images if image.startswith(start)]
        folder = start if format == "folders" else _descend(collected, start, inside)
        children = _children(folder, inside)
        loose = children.pop("", [])
        own = name_of(start[:-1])
        if not children and name_classes and not naming.split_named(own):
            children = {without_splits(own).replace("*", "").strip("_- "): loose}
            folder, loose = top, []
        elif children and format != "flat":
            classes |= _empty_folders(collected, folder, children)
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
        classes |= set(children)
        if len(children) == 1 and not splits and all(i.count("/") > folder.count("/") + 1 for i in inside):
            collected.note(
                f"There is one class. If its folders are the classes, give {folder}{min(children)}"
            )
    if not splits:
        _split_inside_classes(collected, top, format)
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


def _descend(collected: Collected, folder: str, images: list[str]) -> str:
    """Go down through folders that only wrap others, as in `images/cats` and `train/train/cats`."""
    split_named = collected.matcher.splits.named
    while len(children := _children(folder, images)) == 1 and (name := min(children)):
        below = _children(f"{folder}{name}/", images)
        repeats = split_named(name) and split_named(name) == split_named(name_of(folder[:-1]))
        splits = sum(bool(split_named(child)) for child in below)
        wraps = not split_named(name) and (is_image_folder(name) or splits >= min(2, len(below)))
        if not (wraps or repeats):
            break
        folder += name + "/"
    return folder


def _split_folders(
    collected: Collected, top: str, images: list[str], format: str | None
) -> list[tuple[str, str]]:
    """Each split with its folder. A `train` beside `bus` and `car` is a class, not a split."""
    children, split_named = _children(top, images), collected.matcher.splits.named
    splits = [(split, f"{top}{name}/") for name in children if (split := split_named(name))]
    others = [name for name in children if name and not split_named(name)]
    hinted = {family(naming.split_of_file(f"{name}.")) for name in children if name}
    if format is None and others and None not in hinted and len(hinted) > 1:
        raise ShardkitError(f"in {collected.matcher.path(top)}, {some(children)} could be splits. {_SETTLE}")
    nested = any(set(_children(folder, children[name_of(folder[:-1])])) != {""} for _, folder in splits)
    stray = [image for name in ("", *others) for image in children.get(name, ())]
    trains = any(family(split) == "train" for split, _ in splits)
    # Images are left out only for a layout that is plainly one of splits.
    is_plain = 10 * len(stray) <= len(images) or (
        trains and (len(splits) > 1 or 2 * len(stray) < len(images))
    )
    are_classes = (
        format == "folders" and not nested and (others or not any(map(naming.split_named, children)))
    )
    if not splits or (format and not is_plain) or are_classes:
        return []
    if format is None and (not is_plain or (others and not nested)):
        if len(splits) == 1 and len(others) > 1 and not nested:
            collected.note(f"{splits[0][1]} lies among class folders, so it is a class and not a split")
            return []
        raise ShardkitError(
            f"in {collected.matcher.path(top)}, {some(folder for _, folder in splits)} could be splits, or "
            f"ordinary folders beside {some(others or stray)}. {_SETTLE}"
        )
    collected.leave_out(stray, "in no split's folder")
    return splits


def _split_inside_classes(collected: Collected, top: str, format: str | None) -> None:
    """Find splits that lie deeper, as in `cat/train/` and `cat/test/`."""
    folders = folders_of(annotation.image for annotation in collected.annotations)
    found = {own: collected.matcher.splits.of(own[len(top) :].partition("/")[2]) for own in folders}
    if len(set(map(family, found.values())) - {None}) < 2 or (None in found.values() and format):
        found = {}
    elif bare := [folder for folder, split in found.items() if split is None]:
        raise ShardkitError(
            f"in {collected.matcher.top}, folders such as {min(found.keys() - bare)} are splits, and "
            f"{some(sorted(bare))} are in none. Move those into one, or pass --format folders to join all."
        )
    for annotation in collected.annotations:
        annotation.split = found.get(folder_of(annotation.image), "")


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


def _attach_captions(collected: Collected, files: list[str]) -> None:
    """Give the images their `caption`. One with no file gets None."""
    by_image = {annotation.image: annotation for annotation in collected.annotations}
    for file in files:
        with collected.reading(file):
            if annotation := by_image.get(collected.matcher.find_beside(file)):
                if annotation.file:
                    raise Fault(f"{annotation.file} describes {annotation.image} too. Remove one.")
                annotation.file = file
                with collected.checking(annotation):
                    annotation.extra["caption"] = "\n".join(lines_of(read_text(file))).strip()
    if bare := [image for image, annotation in by_image.items() if not annotation.file]:
        collected.note(f"{counted(len(bare), 'image')} with no caption: {some(bare)}")
    collected.description += f", with {collected.describe_files(files, 'caption')}"
