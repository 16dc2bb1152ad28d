"""Pascal VOC: an XML file an image, with its mask folders and image sets."""

import os
from collections import defaultdict
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from shardkit.errors import ShardkitError, counted, some
from shardkit.fields.rle import to_runs
from shardkit.sources.collected import Draft, Entry
from shardkit.sources.files.listing import image_sizes
from shardkit.sources.files.naming import folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, lines_of, parse_xml, read_text
from shardkit.sources.formats.sidecars import describe_files
from shardkit.sources.interpret.boxes import four_numbers, to_corners
from shardkit.sources.interpret.keys import stated_size
from shardkit.sources.interpret.masks import MaskFile, attach_masks, pair_masks
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Dialect
from shardkit.sources.values.shapes import Shape, bounds, parse_polygon, parse_runs

# The ids in the challenge's own masks.
_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_FLAGS = ("difficult", "truncated", "occluded")


def read_voc(draft: Draft, files: list[str], given_masks: list[str]) -> None:
    """`given_masks` are those of --masks, which take the place of SegmentationClass."""
    finder = draft.finder
    draft.dialect = Dialect(strict=False)
    draft.description = f"Pascal VOC ({describe_files(draft, files)})" if files else "Pascal VOC (masks)"
    class_masks, object_masks = (
        _take_folder(draft, name) for name in ("SegmentationClass", "SegmentationObject")
    )
    for file in files:
        try:
            draft.entries.append(_entry(draft, file))
        except Fault as fault:
            draft.problem(file, "", fault)
            draft.accounted.update(finder.beside(file))
    if masks := given_masks or class_masks:
        known = draft.accounted.union(entry.image for entry in draft.entries)
        draft.entries += [Entry(image) for image in pair_masks(finder, masks)[0] if image not in known]
        attach_masks(draft, masks)
        _name_mask_ids(draft)
    _apply_image_sets(draft, segmentation=bool(given_masks) or not files)
    if object_masks and not _take_object_masks(draft, object_masks):
        draft.notes.append(
            "Not read: SegmentationObject, which lacks a mask for some of the XML files' objects"
        )


def _take_folder(draft: Draft, name: str) -> list[str]:
    listing = draft.finder.listing
    taken = {path for path in listing.images if name in folder_of(path).split("/")}
    listing.images = [path for path in listing.images if path not in taken]
    return [draft.finder.path(path) for path in sorted(taken)]


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _entry(draft: Draft, file: str) -> Entry:
    root = parse_xml(read_text(file))
    if root.tag != "annotation":
        raise Fault(f"its root is <{root.tag}>, and Pascal VOC's is <annotation>. Export it as Pascal VOC.")
    # Tools leave <filename> as it was when files are renamed, so the XML file's own name comes first.
    own, stated = draft.finder.beside(file), _text(root, "filename")
    image = draft.finder.find(stated, file) if len(own) != 1 and stated else draft.finder.find_beside(file)
    entry = Entry(image, file, size=stated_size(_text(root, "size/height"), _text(root, "size/width")))
    objects = [*root.findall("object"), *root.findall("objects/object")]
    entry.boxes, entry.labels, entry.shapes = [], [], []
    for number, element in enumerate(objects, 1):
        try:
            if not (name := class_name(_text(element, "name"))):
                raise Fault("it has no <name>. Give it its class.")
            points = [(point.text or "").strip() for point in element.findall("polygon/*") if not len(point)]
            shape = (parse_polygon(points),) if points else ()
            corners = [_text(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
            box = (
                bounds(shape)
                if shape and not any(corners)
                else four_numbers(corners, "," * ("," in "".join(corners)))
            )
            entry.boxes.append(to_corners(box, "xyxy"))
            entry.labels.append(name)
            entry.shapes.append(shape)
        except Fault as fault:
            draft.reject(entry, fault, f"object {number}")
    entry.per_object = {
        flag: [int(_text(element, flag).lower() in ("1", "true", "yes")) for element in objects]
        for flag in _FLAGS
    }
    entry.per_object["pose"] = [_text(element, "pose") or None for element in objects]
    return entry


def _name_mask_ids(draft: Draft) -> None:
    used = {name for entry in draft.entries for name in entry.labels or ()}
    if not used or draft.class_files() or draft.options.has_classes:
        return
    if used <= set(_CLASSES):
        draft.classes = list(_CLASSES)
        draft.notes.append("The classes are the 21 of Pascal VOC, so that labels and mask ids agree")
    else:
        draft.notes.append(
            "Nothing says which mask id is which class: pass --classes with the names in that order"
        )


def _apply_image_sets(draft: Draft, segmentation: bool) -> None:
    """ImageSets/Main/train.txt and its like name the images of each split."""
    finder = draft.finder
    lists: dict[str, dict[str, dict[str, str]]] = defaultdict(
        lambda: defaultdict(dict)
    )  # dataset, task, split
    for path in finder.listing.others:
        top, found, rest = path.partition("ImageSets/")
        if found and name_of(rest) in ("train.txt", "val.txt", "valid.txt", "test.txt", "trainval.txt"):
            lists[top][folder_of(rest)][stem_of(rest)] = path
    members: dict[tuple[str, str], list[str]] = defaultdict(list)
    for top, tasks in lists.items():
        order = ("Segmentation/", "Main/", "") if segmentation else ("Main/", "", "Segmentation/")
        task = next((name for name in order if name in tasks), min(tasks))
        draft.notes.append(f"Splits from {top}ImageSets/{task}")
        for split, path in tasks[task].items():
            if split != "trainval" or "train" not in tasks[task]:
                try:
                    lines = lines_of(read_text(finder.path(path)))
                except Fault as fault:
                    raise fault.fatal(finder.path(path)) from None
                for name in {name_of(line.strip().replace("\\", "/")) for line in lines} - {""}:
                    members[top, name].append(split)
    if not members:
        return
    listed, unlisted, seen = [], [], set()
    for entry in draft.entries:
        keys = [
            (top, name(entry.image))
            for top in lists
            if entry.image.startswith(top)
            for name in (stem_of, name_of)
        ]
        seen.update(keys)
        splits = sorted({split for key in keys for split in members.get(key, ())})
        listed += [replace(entry, split=split) for split in splits]
        unlisted += [] if splits else [entry.image]
    if not listed:
        draft.notes[-len(lists) :] = ["Not read: ImageSets, which names none of the annotated images"]
        return
    if unlisted:
        draft.notes.append(
            f"Left out {counted(len(unlisted), 'image')} that no image set names: {some(unlisted)}"
        )
    if gone := sorted(name for _, name in members.keys() - seen):
        draft.notes.append(f"{counted(len(gone), 'name')} in the image sets with no annotation: {some(gone)}")
    if repeated := len(listed) + len(unlisted) - len(draft.entries):
        draft.notes.append(
            f"The image sets overlap: {counted(repeated, 'image')} written to more than one split"
        )
    draft.accounted.update(unlisted)
    draft.entries = listed


def _take_object_masks(draft: Draft, masks: list[str]) -> bool:
    """An object's id is its position in the XML file. The masks are used only if that always holds."""
    paired = pair_masks(draft.finder, masks)[0]
    entries = [entry for entry in draft.good() if entry.boxes]
    if not entries or any(len(paired.get(entry.image, ())) != 1 for entry in entries):
        return False
    found = []
    for entry in entries:
        try:
            size = image_sizes(draft.finder.path(entry.image))[0]
            if size[0] * size[1] > 1 << 28:
                return False
            ids = MaskFile(paired[entry.image][0])(*size)
        except ShardkitError:
            return False
        shapes: list[Shape] = []
        for number, (x1, y1, x2, y2) in enumerate(entry.boxes or (), 1):
            pixels = ids == number
            inside = pixels[
                max(int(y1) - 1, 0) : max(int(y2) + 1, 0), max(int(x1) - 1, 0) : max(int(x2) + 1, 0)
            ]
            if 2 * np.count_nonzero(inside) <= np.count_nonzero(pixels):
                return False
            shapes.append((parse_runs({"size": size, "counts": to_runs(pixels)}),))
        found.append(shapes)
    for entry, shapes in zip(entries, found):
        entry.shapes = shapes
    draft.notes.append(f"Instance masks from {os.path.basename(os.path.dirname(masks[0]))}")
    return True
