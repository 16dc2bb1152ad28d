"""Turns the items of a Python source into records of plain data, as a file would give them."""

import os
from collections import Counter
from typing import Any

from PIL import Image

from shardkit.fields.rle import to_runs
from shardkit.nested import leaves
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.spool import Spool
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret import keys
from shardkit.sources.interpret.boxes import box_list, read_boxes, to_corners
from shardkit.sources.interpret.masks import PackedMask
from shardkit.sources.interpret.multi_label import LABEL_SET_KEYS
from shardkit.sources.interpret.points import POINT_KEYS
from shardkit.sources.sample import FileRange
from shardkit.sources.values import arrays
from shardkit.sources.values.shapes import bounds, parse_shape

MEMBERS = "__members__"  # the key of the bytes that a sample of a tar keeps for other readers


class RowReader:
    def __init__(self, collected: Collected, spool: Spool) -> None:
        self.collected, self._spool = collected, spool
        self.label_key = collected.options.label_column or "label"
        self.changes: Counter[str] = Counter()  # lossy conversions, for the summary
        self.has_corners = False  # whether any item has boxes in torchvision's form
        self.names_labels = False  # whether any label is text

    def read(self, item: dict[Any, Any], where: str, position: int) -> Annotation:
        """Raises `Fault` for a bad item."""
        options = self.collected.options
        key = options.image_column or next((key for key in keys.IMAGE_DATA_KEYS if key in item), None)
        if key not in item:
            raise Fault(
                f"it has no {key or 'image'!r}, only {', '.join(map(repr, item)) or 'nothing'}. "
                "Name the key that holds the image with image_column"
            )
        annotation = Annotation(where, where)
        if members := item.pop(MEMBERS, None):
            annotation.members = {extension: self._spool.hold(body) for extension, body in members.items()}
        if isinstance(image := self._image(item.pop(key)), str):
            annotation.image = image.replace(os.sep, "/")
        else:
            annotation.data, annotation.filename = image, str(position)
        if isinstance(item.get("filename"), str | os.PathLike | None):
            annotation.filename = os.fspath(item.pop("filename", None) or "") or annotation.filename
        for name, pair in options.paired.items():
            if item.get(pair) is None:
                raise Fault(f'it has no {pair!r} for its pair "{name}". Give it one')
            annotation.pairs = {**(annotation.pairs or {}), name: self._image(item.pop(pair))}
        self._take_masks(item, annotation)
        self._convert_boxes(item, annotation)
        self._take_values(item, annotation)
        return annotation

    def _take_values(self, item: dict[Any, Any], annotation: Annotation) -> None:
        """Arrays under the keys that the rules read become lists. Others stay arrays, in the spool."""
        options = self.collected.options
        labels = {self.label_key, *(LABEL_SET_KEYS if options.multi_label else ["labels"])}
        read = {*keys.BOX_KEYS, *(POINT_KEYS if options.keypoints else ["keypoints"])}
        read |= labels if options.multi_label else {"labels"} if item.keys() & {"boxes", "bboxes"} else set()
        for name, value in item.items():
            value = arrays.plain(value, name, int(name in read and name not in options.stated_types))
            if name in labels and any(isinstance(label, str) for label in leaves(value)):
                self.names_labels = True
                value = [value] if options.multi_label and isinstance(value, str) else value  # one name
            annotation.extra[str(name)] = self._spool.hold(value)

    def _image(self, value: Any) -> str | FileRange:
        image = arrays.image_of(value, self.changes)
        return image if isinstance(image, str) else self._spool.store(image)

    def _take_masks(self, item: dict[Any, Any], annotation: Annotation) -> None:
        if (planes := arrays.planes_of(item.get("masks"))) is not None:
            item["masks"] = [{"size": plane.shape, "counts": to_runs(plane)} for plane in planes]
            if "boxes" not in item and "bboxes" not in item:
                item["boxes"] = [bounds(parse_shape(mask)) for mask in item["masks"]]
        for name in keys.MASK_IMAGE_KEYS:
            is_grey = isinstance(item.get(name), Image.Image) and len(item[name].getbands()) == 1
            if is_grey and "mask" not in item and name not in self.collected.options.stated_types:
                item["mask"] = item.pop(name)
                self.changes[f"images under {name!r} were read as masks"] += 1
        if (
            not isinstance(mask := item.get("mask"), list | None)
            and (ids := arrays.mask_of(mask)) is not None
        ):
            item["mask"], annotation.mask = None, PackedMask.of(ids)

    def _convert_boxes(self, item: dict[Any, Any], annotation: Annotation) -> None:
        """Plain `boxes` are corners, as in torchvision. Its BoundingBoxes say what they are."""
        for key in item.keys() & {"boxes", "bboxes"} - self.collected.options.stated_types.keys():
            listed = box_list(arrays.plain(boxes := item[key], key, 1))
            self.has_corners |= any(isinstance(box, list) for box in listed)
            if hasattr(boxes, "canvas_size"):
                annotation.size = (int(boxes.canvas_size[0]), int(boxes.canvas_size[1]))
                item[key] = [to_corners(box, boxes.format.name.lower()) for box in read_boxes(listed, "")[0]]
                self.collected.options = self.collected.options._replace(box_format="xyxy")
