"""Reads Pascal VOC: an XML file for each image, with its mask folders and image sets."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from shardkit.errors import ShardkitError, counted, some
from shardkit.fields.kinds import NO_CLASS
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.naming import folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, parse_xml, read_lines, read_text
from shardkit.sources.interpret.boxes import four_numbers, settle_unit, to_corners
from shardkit.sources.interpret.masks import MaskFile, attach_mask_files, pair_masks
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Notation
from shardkit.sources.values.shapes import Shape, bounds, parse_polygon, parse_rle

# The ids in the challenge's own masks.
_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_MASKS_TO_TRY = 20
_FLAGS = ("difficult", "truncated", "occluded")


def sniff(head: str) -> bool:
    return bool(re.search(r"(?i)<(?:\w+:)?annotation[\s>/]", head))


def read(collected: Collected, files: list[str]) -> None:
    matcher, collected.notation = collected.matcher, Notation(numbers_may_be_missing=True)
    if not files:
        collected.description = "Pascal VOC (masks)"
    # Those of --masks replace SegmentationClass. They are paired here, since the image sets depend on them.
    given_masks, collected.mask_files = collected.mask_files, []
    class_masks = _take_folder(collected, "SegmentationClass")
    object_masks = _take_folder(collected, "SegmentationObject")
    for file in files:
        with collected.reading(file):
            collected.annotations.append(_read_file(collected, file))
    settle_unit(collected)
    if masks := given_masks or class_masks:
        known = collected.known_images()
        collected.annotations += [
            Annotation(image) for image in pair_masks(matcher, masks)[0] if image not in known
        ]
        attach_mask_files(collected, masks)
        _name_mask_ids(collected)
    _apply_image_sets(collected, segmentation=bool(given_masks) or not files)
    if object_masks and not _take_object_masks(collected, object_masks):
        collected.note("Not read: SegmentationObject, which lacks a mask for some of the XML files' objects")


def _take_folder(collected: Collected, name: str) -> list[str]:
    listing = collected.matcher.listing
    return listing.take_images({path for path in listing.images if name in folder_of(path).split("/")})


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _read_file(collected: Collected, file: str) -> Annotation:
    root = parse_xml(read_text(file))
    if root.tag != "annotation":
        raise Fault(f"its root is <{root.tag}>, and Pascal VOC's is <annotation>. Export it as Pascal VOC.")
    # Tools leave <filename> as it was when files are renamed, so the XML file's own name comes first.
    matcher, stated = collected.matcher, _text(root, "filename")
    image = (
        matcher.find(stated, file) if stated and len(matcher.beside(file)) != 1 else matcher.find_beside(file)
    )
    size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
    annotation = Annotation(image, file, size=size)
    objects = [*root.findall("object"), *root.findall("objects/object")]
    annotation.boxes, annotation.labels, annotation.shapes = [], [], []
    for number, element in enumerate(objects, 1):
        with collected.checking(annotation, f"object {number}"):
            if not (name := class_name(_text(element, "name"))):
                raise Fault("it has no <name>. Give it its class.")
            points = [(point.text or "").strip() for point in element.findall("polygon/*") if not len(point)]
            shape = (parse_polygon(points),) if points else ()
            corners = [_text(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
            decimal = "," if "," in "".join(corners) else ""
            box = bounds(shape) if shape and not any(corners) else four_numbers(corners, decimal)
            annotation.boxes.append(to_corners(box, "xyxy"))
            annotation.labels.append(name)
            annotation.shapes.append(shape)
    annotation.per_object = {
        flag: [int(_text(element, flag).lower() in ("1", "true", "yes")) for element in objects]
        for flag in _FLAGS
    }
    annotation.per_object["pose"] = [_text(element, "pose") or None for element in objects]
    return annotation


def _name_mask_ids(collected: Collected) -> None:
    """Number the classes as the masks do, where some masks show how: as the challenge does, or from 1."""
    used = {name for annotation in collected.annotations for name in annotation.labels or ()}
    if not used or collected.class_files():
        return
    both, seen = [annotation for annotation in collected.good() if annotation.labels and annotation.mask], []
    for annotation in both[:: len(both) // _MASKS_TO_TRY + 1]:
        with suppress(ShardkitError):  # It is reported when the masks are checked.
            ids = np.unique(annotation.mask(*collected.sizes(annotation)[0])) if annotation.mask else ()
            seen.append((set(ids) - {0, NO_CLASS}, annotation.labels or ()))
    for names in (list(_CLASSES), ["background", *sorted(used - {"background"})]):
        if used <= set(names):
            agree = sum(ids == set(map(names.index, labels)) for ids, labels in seen)
            if 4 * agree > 3 * len(seen):
                collected.classes, collected.names_masks = names, True
                collected.note("The classes are numbered as the masks' ids are")
                return
    if collected.options.classes is None:
        collected.note(
            "Nothing says which mask id is which class: pass --classes with the names in that order"
        )


def _apply_image_sets(collected: Collected, segmentation: bool) -> None:
    """Give each image the splits that ImageSets/Main/train.txt and its like list it in."""
    matcher = collected.matcher
    lists: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)  # paths by dataset, task and split
    for path in matcher.listing.others:
        top, found, rest = path.partition("ImageSets/")
        if found and name_of(rest) in ("train.txt", "val.txt", "valid.txt", "test.txt", "trainval.txt"):
            lists[top].setdefault(folder_of(rest), {})[stem_of(rest)] = path
    members: dict[tuple[str, str], list[str]] = defaultdict(list)  # splits by dataset and image name
    origins = []
    for top, tasks in lists.items():
        order = ("Segmentation/", "Main/", "") if segmentation else ("Main/", "", "Segmentation/")
        task = next((name for name in order if name in tasks), min(tasks))
        origins.append(f"Splits from {top}ImageSets/{task}")
        for split, path in tasks[task].items():
            if split != "trainval" or "train" not in tasks[task]:
                for name in {name_of(line.replace("\\", "/")) for line in read_lines(matcher.path(path))}:
                    members[top, name].append(split)
    if not lists:
        return
    listed, unlisted, seen = [], [], set()
    for annotation in collected.annotations:
        tops = filter(annotation.image.startswith, lists)
        keys = [(top, name(annotation.image)) for top in tops for name in (stem_of, name_of)]
        seen.update(keys)
        splits = sorted({split for key in keys for split in members.get(key, ())})
        listed += [replace(annotation, split=split) for split in splits]
        unlisted += [] if splits else [annotation.image]
    if not listed:
        collected.note("Not read: ImageSets, which names none of the annotated images")
        return
    collected.notes += origins
    collected.leave_out(unlisted, "that no image set names")
    if gone := sorted(name for _, name in members.keys() - seen):
        collected.note(f"{counted(len(gone), 'name')} in the image sets with no annotation: {some(gone)}")
    if repeated := len(listed) + len(unlisted) - len(collected.annotations):
        collected.note(f"The image sets overlap: {counted(repeated, 'image')} written to more than one split")
    collected.annotations = listed


def _take_object_masks(collected: Collected, masks: list[str]) -> bool:
    """Take instance masks, and return True, if every object's position in its XML file is its id."""
    paired = pair_masks(collected.matcher, masks)[0]
    annotations = [annotation for annotation in collected.good() if annotation.boxes]
    if not annotations or any(len(paired.get(annotation.image, ())) != 1 for annotation in annotations):
        return False
    found = []
    for annotation in annotations:
        try:
            size = collected.matcher.sizes(annotation.image)[0]
            if size[0] * size[1] > 1 << 28:
                return False
            ids = MaskFile(paired[annotation.image][0])(*size)
        except ShardkitError:
            return False
        shapes: list[Shape] = []
        for number, (x1, y1, x2, y2) in enumerate(annotation.boxes or (), 1):
            pixels = ids == number
            inside = pixels[
                max(int(y1) - 1, 0) : max(int(y2) + 1, 0), max(int(x1) - 1, 0) : max(int(x2) + 1, 0)
            ]
            if 2 * np.count_nonzero(inside) <= np.count_nonzero(pixels):
                return False
            shapes.append((parse_rle({"size": size, "counts": to_runs(pixels)}),))
        found.append(shapes)
    for annotation, shapes in zip(annotations, found):
        annotation.shapes = shapes
    collected.note(f"Instance masks from {os.path.basename(os.path.dirname(masks[0]))}")
    return True
