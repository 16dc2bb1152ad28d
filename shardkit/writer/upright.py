"""EXIF's eight orientations, for sizes and for boxes."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

# To stand upright: whether to swap the axes, then whether to mirror top to bottom, and left to right.
_STEPS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class Frame(NamedTuple):
    """An image as its file holds it."""

    height: int
    width: int
    orientation: int

    @property
    def upright(self) -> tuple[int, int]:
        return (self.width, self.height) if _STEPS[self.orientation][0] else (self.height, self.width)


def turn_boxes(boxes: NDArray[Any], frame: Frame) -> NDArray[Any]:
    swap, vertical, horizontal = _STEPS[frame.orientation]
    height, width = frame.upright
    boxes = boxes[:, [1, 0, 3, 2] if swap else [0, 1, 2, 3]]
    if horizontal:
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    if vertical:
        boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return boxes
