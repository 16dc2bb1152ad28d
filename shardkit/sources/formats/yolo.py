"""Reads YOLO: a text file of boxes or polygons for each image, as Darknet and Ultralytics lay them out."""

import os
import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import ShardkitError, counted, some
from shardkit.fields.legend import Flip, flip_by_names, is_flip
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files import naming
from shardkit.sources.files.listing import ending, is_yaml
from shardkit.sources.files.naming import folder_of, name_of, split_of_folder, stem_of
from shardkit.sources.files.text import Fault, fatal_in, lines_of, parse_yaml, read_lines, read_text, shown
from shardkit.sources.interpret.boxes import LARGEST_FRACTION, to_corners
from shardkit.sources.values.classes import (
    are_numbers,
    is_class_file,
    numbered_names,
    read_class_file,
    renames,
)
from shardkit.sources.values.columns import Notation
from shardkit.sources.values.shapes import bounds, parse_polygon

_SPLITS = ("train", "val", "valid", "test")
_LABEL_SET = re.compile(r"(?:^|/)labels([-_.][^/]+)?/")  # labels/ and labels-seg/ describe the same images
_MOST_CLASSES = 100_000
_FILES_TO_TRY = 200


class Config(NamedTuple):
    """What a data.yaml says."""

    file: str
    names: dict[int, str]
    splits: dict[str, list[str]]  # folders of images, or files that list them
    base: str  # the `path` key
    keypoints: int  # numbers for each object
    keypoint_names: tuple[str, ...] = ()
    flip: Flip = None


def read_config(file: str) -> Config | None:
    """Read a data.yaml, or return None for YAML that does not describe a dataset."""
    with fatal_in(file):
        document = parse_yaml(read_text(file))
        if not isinstance(document, dict) or not ("names" in document or {"nc", "train"} <= document.keys()):
            return None
        listed = document.get("names")
        if isinstance(listed, str) and os.path.isfile(path := os.path.join(os.path.dirname(file), listed)):
            listed = read_class_file(path)
        splits = {}
        for split in _SPLITS:
            value = document.get(split)
            paths = [p for p in (value if isinstance(value, list) else [value]) if isinstance(p, str)]
            if paths := [path.strip().replace("\\", "/") for path in paths if path not in ("", "~", "null")]:
                splits[split] = paths
        shape = document.get("kpt_shape") or ["0", "0"]
        if (
            not isinstance(shape, list)
            or len(shape) != 2
            or not all(re.fullmatch(r"\d{1,5}", str(n)) for n in shape)
        ):
            raise Fault("kpt_shape is not two whole numbers. Write it as [17, 3].")
        points, each = map(int, shape)
        base = base if isinstance(base := document.get("path"), str) else ""
        names, flip = _describe_keypoints(document, points) if points else ((), None)
        return Config(
            file, numbered_names(listed) if listed else {}, splits, base, points * each, names, flip
        )


def is_about_all(path: str) -> bool:
    """Whether its name shows that a text file is not the labels of one image."""
    stem = stem_of(path := path.replace(os.sep, "/")).lower()
    is_known = is_class_file(path) or stem.startswith(("readme", "licen")) or naming.split_named(stem)
    return bool(is_known) or "ImageSets/" in path


def sniff(text: str) -> bool:
    return bool(re.match(r"\s*[\w.-]+(?:[ \t,;]+[-+]?[\d.,]+(?:[eE][-+]?\d+)?){4}", text))


def read(collected: Collected, files: list[str]) -> None:
    matcher, given = collected.matcher, collected.options.annotations
    collected.notation = Notation(numbers_may_be_missing=True)
    given_config = str(given) if is_yaml(given) else None
    files, tag, other_tags = _one_label_set(collected, files, given_config)
    config = read_config(given_config) if given_config else _find_config(collected, tag, other_tags)
    if given_config and not config:
        raise ShardkitError(
            f'{given_config} has no "names", so it is not a YOLO data file. Check --annotations.'
        )
    collected.description = f"YOLO ({collected.describe_files(files)})"
    classes, origin = (config.names, config.file) if config else ({}, "")
    wanted = collected.options.classes
    if not classes and (class_files := collected.class_files()):
        listed = read_class_file(class_files[0])
        if not renames(wanted, listed.values()):
            classes, origin = listed, class_files[0]
    if classes:
        collected.classes = list(classes.values())
        collected.note(f"Classes from {matcher.relative(origin)}")
    elif wanted is None:
        collected.note("The classes have only numbers: pass --classes to name them")
    elif not are_numbers(wanted):
        collected.classes, classes, origin = wanted, dict(enumerate(wanted)), "--classes"
    keypoints = (config and config.keypoints) or _undeclared_keypoints(collected, files, bool(config or tag))
    if config:
        collected.keypoint_names, collected.flip = config.keypoint_names, config.flip
    for file in files:
        with collected.reading(file):
            annotation = Annotation(matcher.find_beside(file), file, relative=True)
            _add_objects(collected, annotation, classes, origin, keypoints)
            collected.annotations.append(annotation)
    folders = naming.folders_of(annotation.image for annotation in collected.annotations)
    _add_backgrounds(collected, [image for image in matcher.listing.images if folder_of(image) in folders])
    if config and config.splits:
        _apply_splits(collected, config)
    elif not any(split_of_folder(folder_of(annotation.image)) for annotation in collected.annotations):
        # Darknet lists each split's images in train.txt and valid.txt.
        lists = {
            stem_of(p): p for p in matcher.listing.others if ending(p) == "txt" and stem_of(p) in _SPLITS
        }
        if len(lists) > 1 and not any(matcher.beside(matcher.path(path)) for path in lists.values()):
            splits = {split: [path] for split, path in lists.items()}
            _apply_splits(collected, Config(matcher.path(min(lists.values())), {}, splits, "", 0))


def _one_label_set(
    collected: Collected, files: list[str], config: str | None
) -> tuple[list[str], str, set[str]]:
    """Choose among folders such as labels/ and labels-seg/, whose tags are "" and "seg".

    Returns the chosen folder's files, its tag, and the tags of the others.
    """

    def tag_of(path: str) -> str:
        match = _LABEL_SET.search(path)
        tag = (match[1] or "")[1:] if match else ""
        return "" if naming.split_named(tag) else tag

    sets = defaultdict(list)
    for file in files:
        sets[tag_of(collected.matcher.relative(file))].append(file)
    tag = next(
        (tag for tag in sets if tag and config and stem_of(config).endswith(tag)), min(sets, default="")
    )
    if tag and len(sets) > 1 and not config:
        return files, "", set()
    for other in sorted(sets.keys() - {tag}):
        folder = naming.common_folder(folder_of(collected.matcher.relative(file)) for file in sets[other])
        collected.note(f"Not read: {folder}. Pass it as --annotations to read it instead")
    return sets[tag], tag, set(map(tag_of, collected.matcher.listing.folders)) - {tag, ""}


def _find_config(collected: Collected, tag: str, other_tags: set[str]) -> Config | None:
    """The data file for the labels with this tag: `config-seg.yaml` goes with `labels-seg/`."""
    paths = [path for path in collected.other_files() if ending(path) in ("yaml", "yml")]
    paths = [path for path in paths if not stem_of(path).endswith(tuple(other_tags))]
    tagged = [path for path in paths if tag and stem_of(path).endswith(tag)]
    named_data = [path for path in paths if stem_of(path) in ("data", "dataset")]
    for candidates in (tagged, named_data, paths):
        configs = [config for path in candidates if (config := read_config(collected.matcher.path(path)))]
        if rival := next((config for config in configs if config.names != configs[0].names), None):
            raise ShardkitError(
                f"{configs[0].file} and {rival.file} name the classes differently. Pass --annotations with "
                "the one to use."
            )
        if configs:
            return configs[0]
    return None


def _describe_keypoints(document: dict[str, Any], count: int) -> tuple[tuple[str, ...], Flip]:
    """`kpt_names` lists the points of each class. They share one list here, so classes that differ get numbers."""
    by_class = listed.values() if isinstance(listed := document.get("kpt_names"), dict) else [listed]
    lists = {tuple(map(str, own)) for own in by_class if isinstance(own, list)}
    if any(len(own) != count for own in lists):
        raise Fault(f"kpt_names must name the {count} points of kpt_shape. Fix it.")
    flip = flips.pop() if len(flips := set(map(flip_by_names, lists))) == 1 else None
    if numbers := document.get("flip_idx"):
        stated = tuple(int(number) if str(number).isdecimal() else -1 for number in numbers)
        if not isinstance(numbers, list) or not is_flip(stated, count):
            raise Fault(f"flip_idx must list each number from 0 to {count - 1} once. Fix it.")
        flip = flip if flip and stated == tuple(range(count)) else stated  # Exporters write 0, 1, 2 unasked.
    return lists.pop() if len(lists) == 1 else tuple(map(str, range(count))), flip


def _undeclared_keypoints(collected: Collected, files: list[str], declared: bool) -> int:
    """How many numbers follow each box, where the lines are poses and no kpt_shape says so.

    `declared` says that a data file or a folder's name describes the labels, and does not call them poses.
    """
    rows = []
    for file in files[:: len(files) // _FILES_TO_TRY + 1]:
        with suppress(Fault, ValueError):
            rows += [list(map(float, line.split()[1:])) for line in lines_of(read_text(file))]
    if len({len(row) for row in rows if len(row) > 5}) != 1:  # Polygons vary in length, and poses never do.
        return 0
    numbers = np.array([row for row in rows if len(row) > 5])
    centres, sizes, rest = numbers[:, None, :2], numbers[:, None, 2:4], numbers[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        collected.note(f"The lines are poses, though no data.yaml has kpt_shape: [{rest.shape[1] // 3}, 3]")
        return rest.shape[1]
    if rest.shape[1] % 2 == 0:
        points = rest.reshape(len(rest), -1, 2)
        inside = (abs(points - centres) <= 0.6 * sizes).all(2) | ~points.any(2)
        if inside.mean() > 0.8 and (abs(centres - 0.5) + sizes / 2 < 0.55).mean() > 0.9:
            doubt = f"For poses, put kpt_shape: [{points.shape[1]}, 2] in data.yaml"
            if not declared:
                raise ShardkitError(
                    f"{files[0]}: each line could be a polygon, or a box with keypoints. {doubt}; for polygons, "
                    "give it only the classes' names."
                )
            collected.note(f"The lines are read as polygons, and could be boxes with keypoints. {doubt}")
    return 0


def _add_objects(
    collected: Collected, annotation: Annotation, classes: dict[int, str], origin: str, keypoints: int
) -> None:
    annotation.boxes, annotation.labels, annotation.shapes = [], [], []
    box_format = collected.options.box_format or "cxcywh"
    rest: list[Any] = []  # what follows each box: keypoints, or a confidence
    for line, text in enumerate(lines_of(read_text(annotation.file)), 1):
        words = text.partition("#")[0].split()
        if len(words) == 1 or any(word.endswith(",") for word in words):
            words = re.findall(r"[^\s,;]+", " ".join(words))
        if not words:
            continue
        with collected.checking(annotation, line):
            try:
                number, *numbers = (float(word.replace(",", ".")) for word in words)
                if number < 0 or not number.is_integer() or number > _MOST_CLASSES:
                    raise ValueError
            except ValueError:
                raise Fault(f"{shown(text)} is not a class number followed by numbers. Fix it.") from None
            if classes and int(number) not in classes:
                raise Fault(
                    f"the class {int(number)} is not among the {len(classes)} of {origin}. Add it there."
                )
            is_box = len(numbers) in ((4 + keypoints,) if keypoints else (4, 5))
            if not is_box and (keypoints or len(numbers) < 6 or len(numbers) % 2):
                wanted = f"a box and {keypoints} for keypoints" if keypoints else "a box of four or a polygon"
                raise Fault(f"it has {len(numbers)} numbers after the class, not {wanted}. Fix it.")
            if not all(abs(value) <= LARGEST_FRACTION for value in (numbers[:4] if is_box else numbers)):
                raise Fault(
                    f"{shown(text)} is not in fractions of the image. Divide by its width and height."
                )
            shape = () if is_box else (parse_polygon(numbers),)
            annotation.boxes.append(bounds(shape) if shape else to_corners(numbers[:4], box_format))
            annotation.labels.append(classes.get(int(number)) or str(int(number)))
            annotation.shapes.append(shape)
            rest.append(numbers[4:] if keypoints else numbers[4] if len(numbers) == 5 else None)
    if any(value is not None for value in rest):
        annotation.per_object = {"keypoints" if keypoints else "confidence": rest}


def _add_backgrounds(collected: Collected, images: list[str]) -> None:
    """Add those of these images that have no label file, which in YOLO means that they show no objects."""
    if bare := sorted(set(images) - collected.known_images()):
        files = {folder_of(annotation.image): annotation.file for annotation in collected.annotations}
        for image in bare:  # The folder of the label file that it would have may name its split.
            near = files.get(folder_of(image)) or collected.matcher.path(image)
            file = os.path.join(os.path.dirname(near), stem_of(image) + ".txt")
            collected.annotations.append(Annotation(image, file, boxes=[]))
        collected.note(
            f"{counted(len(bare), 'image')} with no label file, taken to show nothing: {some(bare)}"
        )


def _apply_splits(collected: Collected, config: Config) -> None:
    members: dict[str, set[str]] = {}
    for split, paths in config.splits.items():
        images = {image for path in paths for image in _images_at(collected, config, path)}
        if not images.isdisjoint(annotation.image for annotation in collected.annotations):
            _add_backgrounds(collected, [i for i in images if not naming.in_mask_folder(folder_of(i))])
        if same := next((name for name, others in members.items() if images and others == images), None):
            collected.note(
                f"{name_of(config.file)} gives {split} the images of {same}, so they are written once"
            )
        elif images:
            folders = {split_of_folder(folder_of(image)) or "" for image in images}
            own = folders.pop() if len(folders) == 1 else ""  # A folder called valid/ keeps that name.
            members[own if naming.family(own) == naming.family(split) else split] = images
        else:
            collected.note(f"{name_of(config.file)} puts {split} in {some(paths)}, which holds no images")
    by_image = defaultdict(list)
    for annotation in collected.annotations:
        by_image[annotation.image].append(annotation)
    listed = [
        replace(annotation, split=split)
        for split, images in members.items()
        for image in sorted(images)
        for annotation in by_image.get(image, ())
    ]
    if not listed:
        return
    collected.annotations = listed
    for split, images in members.items():
        if by_image.keys().isdisjoint(images) and not collected.only_annotated:
            collected.add_unannotated(sorted(images), split)
    unlisted = []
    for image in sorted(by_image.keys() - set().union(*members.values())):
        own = split_of_folder(folder_of(image)) or ""
        if own and naming.family(own) not in map(naming.family, members):
            collected.annotations += [replace(annotation, split=own) for annotation in by_image[image]]
        else:
            unlisted.append(image)
    collected.leave_out(unlisted, "that no split names")


def _images_at(collected: Collected, config: Config, stated: str) -> list[str]:
    """The images of a folder or a list. The path may be another machine's, so ever shorter ends are tried."""
    matcher = collected.matcher
    near = folder_of(matcher.relative(config.file))
    parts = posixpath.normpath(posixpath.join(config.base.replace("\\", "/"), stated)).split("/")
    for tail in ("/".join(parts[start:]) for start in range(len(parts))):
        for path in dict.fromkeys(map(posixpath.normpath, (near + tail, tail or "."))):
            if path == "." or path + "/" in matcher.listing.folders:
                return [
                    image for image in matcher.listing.images if path == "." or image.startswith(path + "/")
                ]
            if ending(path) == "txt" and path in matcher.listing.others:
                # The list's own name is left out, so that a train.txt may name images in any folder.
                unnamed = matcher.path(folder_of(path) + "list")
                found = [matcher.matches(line, unnamed) for line in read_lines(matcher.path(path))]
                if lost := sum(len(paths) != 1 for paths in found):
                    collected.note(f"{counted(lost, 'line')} of {path} with no image")
                return [paths[0] for paths in found if len(paths) == 1]
    return []
