"""Field kinds. The manifest gives each field one, and it alone decides how a batch is put together."""

import enum
from collections.abc import Container


class Kind(enum.StrEnum):
    #                                  in a record                          in a batch
    IMAGE = "image"  #                 encoded bytes                        (N, C, H, W)
    CLASS = "class"  #                 int into the classes                 int64 (N,)
    TEXT = "text"  #                   str or None                          list
    INT = "int"  #                     int                                  int64 (N,)
    FLOAT = "float"  #                 float, NaN where missing             float64 (N,)
    BOOL = "bool"  #                   bool                                 bool (N,)
    VALUE = "value"  #                 anything that msgpack holds          list
    ARRAY = "array"  #                 NumPy array of any shape, or None    list of tensors
    TENSOR = "tensor"  #               NumPy array of one shape and type    stacked
    MASK = "mask"  #                   (H, W) uint8 or uint16 class ids     int64 (N, H, W)
    BOXES = "boxes"  #                 K x [x1, y1, x2, y2] in pixels       list of float32 (K, 4)
    OBJECT_CLASS = "object_class"  #   K ints into the classes              list of int64 (K,)
    OBJECT_MASKS = "object_masks"  #   K run-length lists (see rle.py)      list of uint8 (K, H, W)
    OBJECT_INT = "object_int"  #       K ints                               list of int64 (K,)
    OBJECT_FLOAT = "object_float"  #   K floats                             list of float32 (K,)
    OBJECT_VALUE = "object_value"  #   K values                             list of lists
    KEYPOINTS = "keypoints"  #         (K, J, 3) x, y and visibility        list of float32 (K, J, 3)
    PAIR = "pair"  #                   `Paired` (see pairs.py)              as IMAGE; 16-bit, int32 (N, H, W)

    @property
    def per_object(self) -> bool:
        """Whether the field has one entry a box, which goes when its box does."""
        return self in (Kind.BOXES, Kind.KEYPOINTS) or self.startswith("object_")

    @property
    def geometric(self) -> bool:
        """Whether the field must move when the image does."""
        return self in (Kind.BOXES, Kind.MASK, Kind.OBJECT_MASKS, Kind.KEYPOINTS, Kind.PAIR)

    @property
    def since(self) -> int:
        """The first format version that has this kind."""
        return 2 if self in (Kind.KEYPOINTS, Kind.PAIR) else 1


# These names mean one thing each.
RESERVED = {
    "image": Kind.IMAGE,
    "label": Kind.CLASS,
    "filename": Kind.TEXT,
    "boxes": Kind.BOXES,
    "labels": Kind.OBJECT_CLASS,
    "masks": Kind.OBJECT_MASKS,
    "mask": Kind.MASK,
}
FOLLOWERS = "boxes, masks, keypoints or pairs"  # the kinds that move with the image, for messages
NO_CLASS = 255  # fills the mask of an image that has none


def free_name(name: str, taken: Container[str], kind: Kind | None = None) -> str:
    """The name for a source's key: its own, with underscores added while that means something else.

    A field may have a reserved name only if it has that name's `kind`. The loader builds "target" itself.
    """
    if name in RESERVED and RESERVED[name] is kind:
        return name
    while name in RESERVED or name == "target" or name in taken:
        name += "_"
    return name
