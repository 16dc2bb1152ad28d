"""Objects that an item of a Python source nests under one key, as Hugging Face and torchvision do."""

from collections.abc import Collection, Mapping
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.boxes import box_keys
from shardkit.sources.interpret.objects import (
    BOX_KEYS,
    LABEL_KEYS,
    SHAPE_KEYS,
    holds_objects,
    is_shape,
    object_shape,
    pick,
    pop_box,
)
from shardkit.sources.values.arrays import boxes_of
from shardkit.sources.values.shapes import ObjectMasks


def take_nested(
    values: dict[str, Any], geometry: dict[str, Any], box_format: str | None, typed: Collection[str]
) -> str | None:
    """Move boxes and shapes into `geometry`, and the objects' other keys to the top. Returns their key."""
    key = next((k for k, v in values.items() if k not in typed and _is_nested(v)), None)
    if key is None:
        return None
    objects = values.pop(key)
    if isinstance(objects, dict):
        boxes = objects.pop(pick(objects, BOX_KEYS))
        if isinstance(boxes, dict) or (boxes and not isinstance(boxes[0], list | dict)):  # A lone object.
            boxes, objects = [boxes], {name: [value] for name, value in objects.items()}
        columns = objects
    else:
        boxes = [pop_box(item) for item in objects]
        columns = {name: [item.get(name) for item in objects] for item in objects for name in item}
    for at, box in enumerate(boxes):
        if isinstance(box, dict) and (named := box_keys(tuple(box))):
            boxes[at] = [box[name] for name in named[0]]
            box_format = named[1][0] if len(named[1]) == 1 else box_format
    if boxes and box_format is None:
        raise ShardkitError(
            f"The boxes under {key!r}, such as {boxes[0]!r:.60}, do not say their format. Pass box_format: "
            '"xywh" (the top left corner and the size, as in COCO), "xyxy" or "cxcywh". To store them as '
            f'they are, pass field_types={{{key!r}: "value"}}.'
        )
    geometry["boxes"] = boxes_of(boxes, box_format)
    shapes = pick(columns, SHAPE_KEYS)
    if shapes and isinstance(columns[shapes], list) and not any(columns[shapes]):
        del columns[shapes]
    elif shapes and isinstance(columns[shapes], list) and any(map(is_shape, columns[shapes])):
        geometry["masks"] = {"shapes": columns.pop(shapes)}
    label = None if "labels" in values else pick(columns, LABEL_KEYS)
    for name, column in columns.items():
        name = "labels" if name == label else name
        while name in values:
            name = f"object_{name}"
        values[name] = column
    return key


def nested_masks(masks: Mapping[str, Any] | None, boxes: int) -> ObjectMasks:
    """From what `take_nested` kept. As in a COCO file, objects with no shape get empty masks."""
    shapes = masks["shapes"] if masks else [None] * boxes
    if len(shapes) != boxes:
        raise ValueError(f"it has {boxes} boxes and {len(shapes)} masks. Give one for each box")
    try:
        return ObjectMasks([object_shape(shape) for shape in shapes])
    except Fault as fault:
        raise ValueError(fault.cause) from None


def _is_nested(value: Any) -> bool:
    objects = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return (objects or isinstance(value, dict)) and holds_objects(value)
