"""What a dataset says about its annotations, beside the names of its classes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Flip = tuple[int, ...] | None  # for each keypoint, its twin in a mirror image; None where that is not known
CategoryId = int | str | None

_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


class Legend(NamedTuple):
    keypoint_names: tuple[str, ...] = ()
    flip: Flip = None
    category_ids: tuple[CategoryId, ...] = ()  # COCO's own id of each class


def flip_by_names(names: Sequence[str]) -> Flip:
    """Pairs `left_eye` with `right_eye`, and `LHip` with `RHip`. None if the names leave it in doubt."""
    words = [tuple(word.lower() for word in _WORD.findall(name)) for name in names]
    # In `leftear` the side is no word of its own.
    words = [tuple(filter(None, re.split(r" |\b(left|right)", " ".join(each)))) for each in words]
    twins = [tuple(_SIDES.get(word, word) for word in each) for each in words]
    if len(set(words)) < len(words) or not set(twins) <= set(words):
        return None
    flip = tuple(map(words.index, twins))
    return flip if len(flip) == 1 or flip != tuple(range(len(flip))) else None


def is_flip(flip: Sequence[int], count: int) -> bool:
    """Whether it moves each of `count` points to the place of one other."""
    return all(type(number) is int for number in flip) and sorted(flip) == list(range(count))
