"""Reads COCO's instances, keypoints and captions."""

import os
import re
from collections import defaultdict
from typing import Any

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.collected import Annotation, Collected, stated_size
from shardkit.sources.files.text import Fault, fatal_in, parse_json, read_text, shown
from shardkit.sources.interpret.boxes import four_numbers, settle_unit, to_corners
from shardkit.sources.interpret.keys import columns_of
from shardkit.sources.interpret.masks import match_size, wrong_size
from shardkit.sources.interpret.points import merge_skeletons
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import Notation
from shardkit.sources.values.shapes import Rle, bounds, parse_shape

# The official download has several files for each split. The most preferred is read, with the captions.
_OFFICIAL = re.compile(r"(instances|person_keypoints|stuff|captions|panoptic|image_info)_(.+)\.json")
_PREFERRED = ("instances", "person_keypoints", "stuff", "captions", "panoptic", "image_info")
_IMAGE_KEYS = ("file_name", "id", "height", "width")
_OBJECT_KEYS = frozenset(("image_id", "category_id", "bbox", "segmentation", "iscrowd", "is_crowd"))


def sniff(document: Any) -> bool:
    return _has_images(document) and ("annotations" in document or "categories" in document)


def _has_images(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list)


def read(collected: Collected, files: list[str]) -> None:
    collected.notation = Notation(numbers_may_be_missing=True)
    chosen, captions = _choose(files, bool(collected.options.keypoints))
    used = [*chosen, *captions.values()]
    collected.description = f"COCO ({some(map(collected.matcher.relative, used), 4)})"
    if unread := [collected.matcher.relative(file) for file in files if file not in used]:
        collected.note(f"Not read: {some(unread)}. Pass one as --annotations to read it instead")
    categories: list[tuple[int | str, str]] = []
    skeletons: dict[str, list[str]] = {}
    for file in chosen:
        reader = _CocoFile(collected, file)
        known = {name for _, name in categories}
        categories += [pair for pair in reader.names.items() if pair[1] not in known]
        skeletons = reader.skeletons | skeletons
        if file in captions:
            reader.add_captions(captions[file])
        collected.annotations += filter(None, reader.images.values())
    settle_unit(collected)
    if "keypoints" not in collected.options.stated_types:
        merge_skeletons(collected, skeletons)
    if categories:
        collected.category_ids = {name: key for key, name in reversed(categories)}
        collected.classes = [
            name for _, name in sorted(categories, key=lambda c: (isinstance(c[0], str), c[0]))
        ]
    if any("captions" in annotation.extra for annotation in collected.annotations):
        for annotation in collected.annotations:
            annotation.extra["caption"] = next(iter(annotation.extra.setdefault("captions", [])), None)


def _choose(files: list[str], keypoints: bool) -> tuple[list[str], dict[str, str]]:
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
        best = (
            "person_keypoints"
            if keypoints and "person_keypoints" in kinds
            else min(kinds, key=_PREFERRED.index)
        )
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
    if not _has_images(document):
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


class _CocoFile:
    def __init__(self, collected: Collected, file: str) -> None:
        self.collected, self.file, document = collected, file, _load(file)
        self.names: dict[int | str, str] = {}  # of the categories, by id
        self.skeletons: dict[str, list[str]] = {}  # the names of each category's keypoints
        self.images: dict[int | str, Annotation | None] = {}  # by id; None for one that has a problem
        for category in document.get("categories") or ():
            self._add_category(category)
        for number, image in enumerate(document["images"], 1):
            self._add_image(number, image)
        self._annotate(document.get("annotations") or [])

    def add_captions(self, file: str) -> None:
        """Take the captions of this file's images from another file, which may know more images."""
        for record in _load(file).get("annotations") or ():
            if isinstance(record, dict) and "caption" in record:
                self._add_caption(record)

    def _add_caption(self, record: dict[str, Any]) -> None:
        if annotation := self.images.get(_id(record.get("image_id"))):
            annotation.extra.setdefault("captions", []).append(str(record["caption"]))

    def _add_category(self, category: Any) -> None:
        if not isinstance(category, dict) or category.get("id") is None:
            raise ShardkitError(f'{self.file}: the category {shown(category)} has no "id". Give it one.')
        key = _id(category["id"])
        name = class_name(key if category.get("name") in (None, "") else category["name"])
        if (first := self.names.setdefault(key, name)) != name:
            raise ShardkitError(f"{self.file}: {first} and {name} share the category id {key}. Change one.")
        if isinstance(points := category.get("keypoints"), list):
            self.skeletons[name] = list(map(str, points))

    def _add_image(self, number: int, image: Any) -> None:
        try:
            where = f"image number {number}"
            if not isinstance(image, dict) or image.get("id") is None:
                raise Fault(f'{shown(image)} has no "id". Give it one.')
            key = _id(image["id"])
            where, is_repeat, self.images[key] = f"image {key}", key in self.images, None
            if is_repeat:
                raise Fault("two images have this id, so their objects are mixed. Change one.")
            name = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])  # LVIS
            if not name:
                raise Fault('it has no "file_name". Give it one.')
            path = self.collected.matcher.find(str(name).strip(), self.file)
            extra = {"image_id": key} | {k: v for k, v in image.items() if k not in _IMAGE_KEYS}
            size = stated_size(image.get("height"), image.get("width"))
            self.images[key] = Annotation(path, self.file, where, extra, size=size)
        except Fault as fault:
            self.collected.problem(self.file, where, fault)

    def _annotate(self, records: list[Any]) -> None:
        objects: dict[int | str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
        for number, record in enumerate(records, 1):
            is_dict = isinstance(record, dict)
            if not is_dict or (key := _id(record.get("image_id"))) not in self.images:
                found = f"the image_id {shown(record.get('image_id'))}" if is_dict else shown(record)
                cause = f'{found} is not among the "images". Remove it.'
                self.collected.problem(self.file, _where(record, number), cause)
            elif "segments_info" in record:
                raise ShardkitError(
                    f"{self.file} is COCO panoptic, which is not read. Pass an instances file as --annotations."
                )
            elif "caption" in record and "category_id" not in record:
                self._add_caption(record)
            else:
                objects[key].append((number, record))
        records.clear()  # Each image's records can then be freed once they are read.
        located = any(r.get("bbox") or r.get("segmentation") for own in objects.values() for _, r in own)
        if objects and not located and all(len(own) == 1 for own in objects.values()):
            # iNaturalist and camera-trap datasets label each image with one annotation that has no box.
            for key, [(number, record)] in objects.items():
                if annotation := self.images[key]:
                    with self.collected.checking(annotation, _where(record, number)):
                        annotation.label = self._class_of(record)
            self.collected.note(
                f"{counted(len(objects), 'annotation')} with no box, read as the images' labels"
            )
        elif objects or self.names:
            for key, annotation in self.images.items():
                if annotation:
                    self._add_objects(annotation, objects.pop(key, []))

    def _class_of(self, record: dict[str, Any]) -> str:
        key = _id(stated := record.get("category_id"))
        if key not in self.names and (self.names or stated is None):
            raise Fault(f'its category_id {shown(stated)} is not among the "categories". Add it.')
        return self.names.get(key) or str(key)

    def _add_objects(self, annotation: Annotation, records: list[tuple[int, dict[str, Any]]]) -> None:
        annotation.boxes, annotation.labels, annotation.shapes = [], [], []
        box_format, crowd = self.collected.options.box_format or "xywh", []
        for number, record in records:
            try:
                shape, box = record.get("segmentation") or (), record.get("bbox")
                if isinstance(shape, Fault):
                    raise shape
                for part in shape:
                    if type(part) is Rle and not annotation.size:
                        match_size(self.collected, annotation, part[:2], "its RLE mask")
                    elif type(part) is Rle and annotation.size and part[:2] != annotation.size:
                        raise Fault(wrong_size("its RLE mask", part[:2], annotation.size))
                box = bounds(shape) if shape and not box else to_corners(four_numbers(box), box_format)
                annotation.boxes.append(box)
                annotation.labels.append(self._class_of(record))
                annotation.shapes.append(shape)
                flag = record.get("iscrowd", record.get("is_crowd"))
                crowd.append(int(bool(flag) and flag not in ("0", "false", "False")))
            except Fault as fault:
                self.collected.reject(annotation, fault, _where(record, number))
        annotation.per_object = {"iscrowd": crowd}
        for key, values in columns_of([record for _, record in records]).items():
            if key == "area":  # Always floats, so that the field has the same kind in every file.
                values = [float(v) if type(v) is int and v < 1e30 else v for v in values]
            if key not in _OBJECT_KEYS:
                annotation.per_object["annotation_id" if key == "id" else key] = values


def _where(record: Any, number: int) -> str:
    has_id = isinstance(record, dict) and "id" in record
    return f"annotation {shown(record['id'])}" if has_id else f"annotation number {number}"
