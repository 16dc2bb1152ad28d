"""Notices images that are not samples of their own: masks, or the second halves of pairs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.sources.files.listing import Listing, opened
from shardkit.sources.files.naming import common_folder, folder_of, name_of, split_of_folder, stem_of
from shardkit.sources.files.text import Fault

_MASK = r"masks?|ann|annotations?|labels?|gt|gtfine|gtcoarse|labelids|seg|segmentations?"
_CAMERA = r"image_0?[0-3](?=/)"  # KITTI's folders for its stereo cameras
_ROLE = re.compile(
    rf"(?<![a-z])(?:{_MASK}|{_CAMERA}|images?|imgs?|photos?|rgb|leftimg8bit|lr|hr|lq|hq|(?:low|high)(?:res)?"
    r"|inputs?|targets?|noisy|clean|blur|sharp|left|right|depths?|before|after|color|instanceids)"
    r"(?![a-z])|(?<=\d)_?x[2348]$"
)
_IMAGES_TO_TRY = 7
_MOST_TWINS = 5  # More images of one name are classes that number their files alike.
_MOST_PIXELS = 1 << 26


class _Look(NamedTuple):
    size: tuple[int, int]
    holds_ids: bool
    thumbnail: NDArray[np.float64]  # of mean 0 and length 1, so that a dot product is a correlation


def refuse_twins(listing: Listing) -> None:
    """Refuse a folder in which most images have a twin. Class folders repeat names too, so that is not enough."""
    tried = listing.images[:: len(listing.images) // _IMAGES_TO_TRY + 1]
    lowered, found = [name_of(path).lower() for path in listing.images], []

    def sharing(part_of: Callable[[str], str], image: str) -> list[str]:
        part = part_of(image)
        whole = re.compile(rf"(?<!\d){re.escape(part)}(?!\d)")  # far faster than taking every name apart
        named = (path for path, low in zip(listing.images, lowered) if part in low and whole.search(low))
        return [path for path in named if part_of(path) == part]

    for image, stranger in zip(tried, tried[1:] + tried[:1]):
        named = _nearest(image, sharing(core_name, image))
        twins = [path for path in named if _are_twins(listing, image, path, stranger)]
        if not twins and _number(image):  # as in 21_training.tif and 21_manual1.gif
            numbered = _nearest(image, sharing(_number, image))
            twins = [path for path in numbered if _one_is_a_map(listing, image, path)]
        found += [(image, twin) for twin in twins[:1]]
    if 2 * len(found) > len(tried):
        raise ShardkitError(
            f"in {listing.root}, {' and '.join(found[0])} look like an image and its mask, or the halves of a "
            "pair. For masks, pass --masks with their folder, and for a pair, --pair NAME=FOLDER. To write "
            "one half, give its folder as the source. "
            "If every image is a sample, pass --format folders or --format flat."
        )


def core_name(path: str) -> str:
    """A name without the words that say which half it is."""
    return max(_ROLE.split(stem_of(path).lower()), key=lambda part: len(part.strip("_-. "))).strip("_-. ")


def _number(path: str) -> str:
    return max(re.findall(r"\d+", stem_of(path)), key=len, default="")


def _nearest(image: str, paths: list[str]) -> list[str]:
    """The others of the image's split that share the most folders with it, or none if those are many."""
    split = split_of_folder(folder_of(image))
    others = [path for path in paths if path != image and split_of_folder(folder_of(path)) == split]
    depths = {path: len(common_folder(map(folder_of, (image, path)))) for path in others}
    deepest = max(depths.values(), default=0)
    nearest = [path for path in others if depths[path] == deepest]
    return nearest if len(nearest) <= _MOST_TWINS else []


def _one_is_a_map(listing: Listing, one: str, other: str) -> bool:
    with suppress(Fault):
        a, b = _look(listing, one), _look(listing, other)
        return a.holds_ids != b.holds_ids and a.size == b.size
    return False


def _are_twins(listing: Listing, one: str, other: str, stranger: str) -> bool:
    """By their names, by one being a map of ids, or by showing one scene, which `stranger` does not."""
    ours, theirs = (set(_ROLE.findall(path.lower().rpartition(".")[0])) for path in (one, other))
    if (ours - theirs and theirs - ours) or (ours != theirs and folder_of(one) == folder_of(other)):
        return True
    with suppress(Fault):  # The writer reports files that cannot be read.
        a, b = _look(listing, one), _look(listing, other)
        if a.holds_ids != b.holds_ids:
            return a.size == b.size
        likeness = a.thumbnail @ b.thumbnail
        if likeness > 0.9 and (a.size != b.size or not np.array_equal(a.thumbnail, b.thumbnail)):
            return bool(likeness > a.thumbnail @ _look(listing, stranger).thumbnail + 0.1)
    return False


def _look(listing: Listing, path: str) -> _Look:
    with opened(os.path.join(listing.root, path)) as image:
        if (size := image.size)[0] * size[1] > _MOST_PIXELS:
            raise Fault("it is too large to compare")
        is_deep, is_lossless = image.mode.startswith("I"), image.format not in ("JPEG", "MPO")
        colours = 0 if is_deep or not is_lossless else len(image.getcolors(32) or ())
        image.draft("L", (64, 64))
        grey = np.asarray(image.convert("F").resize((16, 16)), np.float64).ravel()
        grey -= grey.mean()
        return _Look(size, is_deep or colours > (image.mode == "RGB"), grey / (np.linalg.norm(grey) + 1e-3))
