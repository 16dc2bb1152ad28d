"""What a dataset says about its annotations, beside the names of its classes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

Flip = (
    tuple[int, ...] | None
)  # for each keypoint, its partner in a mirror image; None where that is not known
CategoryId = int | str | None

_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}


class Legend(NamedTuple):
    keypoint_names: tuple[str, ...] = ()
    flip: Flip = None
    category_ids: tuple[CategoryId, ...] = ()  # COCO's own id of each class
    unmoved: tuple[str, ...] = ()  # the arrays that lie on the image, and cannot follow it


def flip_by_names(names: Sequence[str]) -> Flip:
    """Pairs the names that differ only by side: `left_eye`, `LHip`, `lankle`, `ear.L`. None if none do."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    places = {name: at for at, name in enumerate(plain)}

    def partner(at: int, name: str) -> int:
        by_word = re.sub("left|right", lambda side: _SIDES[side[0]], name)
        by_letter = (name[:i] + _SIDES[c] + name[i + 1 :] for i, c in enumerate(name) if c in _SIDES)
        return next(
            (places[other] for other in (by_word, *by_letter) if other != name and other in places), at
        )

    flip = tuple(partner(at, name) for at, name in enumerate(plain))
    is_mutual = all(flip[other] == at for at, other in enumerate(flip))
    return flip if is_mutual and (len(flip) == 1 or flip != tuple(range(len(flip)))) else None


def is_flip(flip: Sequence[int], count: int) -> bool:
    """Whether it moves each of `count` points to the place of one other."""
    return all(type(number) is int for number in flip) and sorted(flip) == list(range(count))
