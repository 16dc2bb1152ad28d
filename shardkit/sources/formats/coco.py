"""Reads COCO's instances, keypoints and captions."""

import contextlib
import os
import re
from collections import defaultdict
from itertools import chain
from typing import Any

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.text import Fault, fatal_in, parse_json, read_text, shown
from shardkit.sources.interpret.boxes import four_numbers, to_corners
from shardkit.sources.interpret.masks import match_size
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.dialect import LABELLING_TOOL
from shardkit.sources.values.shapes import Rle, bounds, parse_shape

# The official download has several files for each split. The most preferred is read, with the captions.
_OFFICIAL = re.compile(r"(instances|person_keypoints|stuff|captions|panoptic|image_info)_(.+)\.json")
_PREFERRED = ("instances", "person_keypoints", "stuff", "captions", "panoptic", "image_info")
_IMAGE_KEYS = ("file_name", "id", "height", "width")
_OBJECT_KEYS = frozenset(("image_id", "category_id", "bbox", "segmentation", "iscrowd", "is_crowd"))


def sniff(document: Any) -> bool:
    has_images = isinstance(document, dict) and isinstance(document.get("images"), list)
    return has_images and ("annotations" in document or "categories" in document)


def read(collected: Collected, files: list[str]) -> None:
    collected.dialect = LABELLING_TOOL
    chosen, captions = _choose(files)
    used = [*chosen, *captions.values()]
    collected.description = f"COCO ({some(map(collected.matcher.relative, used), 4)})"
    if unread := [collected.matcher.relative(file) for file in files if file not in used]:
        collected.notes.append(f"Not read: {some(unread)}. Pass one as --annotations to read it instead")
    categories: list[tuple[int | str, str]] = []
    for file in chosen:
        document = _load(file)
        names = _categories(document, file)
        known = {name for _, name in categories}
        categories += [pair for pair in names.items() if pair[1] not in known]
        by_id = _images(collected, document, file)
        _annotate(collected, document, file, by_id, names)
        if file in captions:
            _annotate(collected, _load(captions[file]), captions[file], by_id, {}, all_known=False)
        collected.annotations += filter(None, by_id.values())
    if categories:
        collected.classes = [name for _, name in sorted(categories, key=lambda pair: _order(pair[0]))]
    if any("captions" in annotation.extra for annotation in collected.annotations):
        for annotation in collected.annotations:
            annotation.extra["caption"] = next(iter(annotation.extra.setdefault("captions", [])), None)


def _choose(files: list[str]) -> tuple[list[str], dict[str, str]]:
    """The files to read, and the file of captions that goes with each, if it has one."""
    chosen, captions = [], {}
    official: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for file in files:
        folder, name = os.path.split(file)
        if match := _OFFICIAL.fullmatch(name):
            official[folder, match[2]][match[1]] = file
        else:
            chosen.append(file)
    for kinds in official.values():
        best = min(kinds, key=_PREFERRED.index)
        if best != "image_info" or len(files) == 1:  # These only list images, some of them twice.
            chosen.append(kinds[best])
            if best != "captions" and "captions" in kinds:
                captions[kinds[best]] = kinds["captions"]
    return sorted(chosen) or files[:1], captions


def _pack_shapes(record: dict[str, Any]) -> dict[str, Any]:
    """Pack shapes while the JSON is parsed: as Python lists they would take four times the memory."""
    if record.get("segmentation") and "image_id" in record:
        try:
            record["segmentation"] = parse_shape(record["segmentation"])
        except Fault as fault:
            record["segmentation"] = fault.with_traceback(None)
    return record


def _load(file: str) -> dict[str, Any]:
    with fatal_in(file):
        document = parse_json(read_text(file), _pack_shapes)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise ShardkitError(
            f'{file} is not COCO: it has no list of "images". Check --format and --annotations.'
        )
    for key in ("annotations", "categories"):
        if not isinstance(document.get(key) or [], list):
            raise ShardkitError(f'{file}: "{key}" is not a list. Export it again.')
    return document


def _id(value: Any) -> int | str:
    """An id in one spelling, since some tools write 7 in one place and "7" in another."""
    if type(value) is int:
        return value
    text = class_name(value)
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text) else text


def _order(key: int | str) -> tuple[bool, Any]:
    return isinstance(key, str), key


def _categories(document: dict[str, Any], file: str) -> dict[int | str, str]:
    names: dict[int | str, str] = {}
    for category in document.get("categories") or ():
        if not isinstance(category, dict) or category.get("id") is None:
            raise ShardkitError(f'{file}: the category {shown(category)} has no "id". Give it one.')
        key = _id(category["id"])
        name = class_name(key if category.get("name") in (None, "") else category["name"])
        if names.setdefault(key, name) != name:
            raise ShardkitError(f"{file}: {names[key]} and {name} share the category id {key}. Change one.")
    return names


def _images(collected: Collected, document: dict[str, Any], file: str) -> dict[int | str, Annotation | None]:
    """Each image's annotation by its id. None stands for an image that has a problem."""
    by_id: dict[int | str, Annotation | None] = {}
    for number, image in enumerate(document["images"], 1):
        if not isinstance(image, dict) or image.get("id") is None:
            collected.problem(file, f"image number {number}", f'{shown(image)} has no "id". Give it one.')
            continue
        key = _id(image["id"])
        where = f"image {key}"
        if key in by_id:
            collected.problem(file, where, "two images have this id, so their objects are mixed. Change one.")
            by_id[key] = None
            continue
        by_id[key] = None
        name = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])  # LVIS
        try:
            if not name:
                raise Fault('it has no "file_name". Give it one.')
            path = collected.matcher.find(str(name).strip(), file)
        except Fault as fault:
            collected.problem(file, where, fault)
            continue
        extra = {"image_id": key} | {k: v for k, v in image.items() if k not in _IMAGE_KEYS}
        by_id[key] = Annotation(
            path, file, where, extra, size=stated_size(image.get("height"), image.get("width"))
        )
    return by_id


def _annotate(
    collected: Collected,
    document: dict[str, Any],
    file: str,
    by_id: dict[int | str, Annotation | None],
    names: dict[int | str, str],
    all_known: bool = True,
) -> None:
    objects: dict[int | str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for number, record in enumerate(document.pop("annotations", None) or (), 1):
        if not isinstance(record, dict) or (key := _id(record.get("image_id"))) not in by_id:
            if all_known:
                found = shown(record)
                if isinstance(record, dict):
                    found = f"the image_id {shown(record.get('image_id'))}"
                collected.problem(
                    file, _where(record, number), f'{found} is not among the "images". Remove it.'
                )
        elif "segments_info" in record:
            raise ShardkitError(
                f"{file} is COCO panoptic, which is not read. Pass an instances file as --annotations."
            )
        elif "caption" in record and "category_id" not in record:
            if annotation := by_id[key]:
                annotation.extra.setdefault("captions", []).append(str(record["caption"]))
        else:
            objects[key].append((number, record))
    located = any(r.get("bbox") or r.get("segmentation") for records in objects.values() for _, r in records)
    if objects and not located and all(len(records) == 1 for records in objects.values()):
        _label_images(collected, by_id, objects, names)
    elif objects or (names and all_known):
        for key, annotation in by_id.items():
            if annotation:
                _add_objects(collected, annotation, objects.pop(key, []), names)


def _where(record: Any, number: int) -> str:
    has_id = isinstance(record, dict) and "id" in record
    return f"annotation {shown(record['id'])}" if has_id else f"annotation number {number}"


def _category(record: dict[str, Any], names: dict[int | str, str]) -> str:
    key = _id(record.get("category_id"))
    if key not in names and (names or record.get("category_id") is None):
        raise Fault(
            f'its category_id {shown(record.get("category_id"))} is not among the "categories". Add it.'
        )
    return names.get(key) or str(key)


def _label_images(
    collected: Collected,
    by_id: dict[Any, Annotation | None],
    objects: dict[Any, Any],
    names: dict[Any, str],
) -> None:
    """iNaturalist and camera-trap datasets give each image one annotation with no box."""
    for key, [(number, record)] in objects.items():
        if annotation := by_id[key]:
            try:
                annotation.label = _category(record, names)
            except Fault as fault:
                collected.reject(annotation, fault, _where(record, number))
    collected.notes.append(f"{counted(len(objects), 'annotation')} with no box, read as the images' labels")


def _add_objects(
    collected: Collected,
    annotation: Annotation,
    records: list[tuple[int, dict[str, Any]]],
    names: dict[int | str, str],
) -> None:
    annotation.boxes, annotation.labels, annotation.shapes = [], [], []
    crowd = []
    for number, record in records:
        try:
            shape = record.get("segmentation") or ()
            if isinstance(shape, Fault):
                raise shape
            for part in shape:
                if type(part) is not Rle or (size := part[:2]) == annotation.size:
                    continue
                if annotation.size:
                    raise Fault(
                        f"its RLE mask is {size[0]}x{size[1]} and its image is "
                        f"{annotation.size[0]}x{annotation.size[1]} (height x width). Export it at the image's size."
                    )
                match_size(collected, annotation, size, "its RLE mask")
            if shape and not record.get("bbox"):
                annotation.boxes.append(bounds(shape))
            else:
                annotation.boxes.append(
                    to_corners(four_numbers(record.get("bbox")), collected.options.box_format or "xywh")
                )
            annotation.labels.append(_category(record, names))
            annotation.shapes.append(shape)
            flag = record.get("iscrowd", record.get("is_crowd"))
            crowd.append(int(bool(flag) and flag not in ("0", "false", "False")))
        except Fault as fault:
            collected.reject(annotation, fault, _where(record, number))
    keys = dict.fromkeys(chain.from_iterable(record for _, record in records))
    annotation.per_object = {"iscrowd": crowd}
    for key in keys:
        if key not in _OBJECT_KEYS:
            annotation.per_object["annotation_id" if key == "id" else key] = [
                each.get(key) for _, each in records
            ]
    with contextlib.suppress(KeyError):  # Areas are floats, so that their kind is the same in every file.
        annotation.per_object["area"] = [
            float(v) if type(v) is int and v < 1e30 else v for v in annotation.per_object["area"]
        ]
