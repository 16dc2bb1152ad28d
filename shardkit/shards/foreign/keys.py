"""Tells from their names which members of a tar make one sample, and which of those is its image.

By WebDataset's convention a key ends at the first dot of a name. In `KEY.depth.png`, `depth` is a role.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Sequence

from shardkit.errors import DamageError

# Where a sample has several, the first of these is its image.
_USUAL = ("jpg", "jpeg", "jfif", "image", "img")
IMAGES = (*_USUAL, "png", "webp", "avif", "jp2", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "pbm")
MOST_FIELDS = 256
# Where all its images have roles, the first of these is its image.
INPUTS = ("image", "img", "input", "in", "source", "src", "lr", "lq", "noisy", "rgb", "left", "before")
_TARGETS = ("target", "output", "gt", "hr", "hq", "clean", "right", "after", "depth", "mask", "seg", "label")
KNOWN_ROLES = frozenset(INPUTS + _TARGETS)
_CLASS_MAP = re.compile("mask|seg|label|annot|semantic|instance")
_WORD = re.compile(r"(?!v\d+$)[a-z_][\w.-]*")  # as opposed to a number, a version or a piece of a phrase


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and extension, at the first dot. None for one that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    top = name.partition("/")[0]
    if not stem or not extension or top == "__MACOSX" or (top.startswith("__") and top.endswith("__")):
        return None
    return folder + slash + stem, extension.lower()


def ending(extension: str) -> str:
    return extension.rpartition(".")[2]


def role(extension: str) -> str:
    return extension.removesuffix(".gz").rpartition(".")[0]


def is_map(extension: str) -> bool:
    """Whether a member is a picture or an array, and so may lie on the image."""
    return ending(extension) in IMAGES or ending(extension.removesuffix(".gz")) == "npy"


def is_word(text: str) -> bool:
    return bool(_WORD.fullmatch(text))


def is_named(extension: str, stated: Container[str]) -> bool:
    """Whether the user has named this member, by its extension or its role."""
    return extension in stated or (role(extension) or extension) in stated


def holds_ids(extension: str) -> bool:
    """Whether a picture or an array is named as a map of class ids. A JPEG would have blurred them."""
    return ending(extension) not in _USUAL and bool(_CLASS_MAP.search(role(extension)))


def image_among(extensions: Collection[str], arrays: Container[str] = ()) -> str | None:
    """The extension of a sample's image. `arrays` are the .npy members that could serve, if no file does."""
    if plain := next((extension for extension in IMAGES if extension in extensions), None):
        return plain
    found = [x for x in extensions if ending(x) in IMAGES and role(x) != "mask"]
    return min(
        found or [extension for extension in extensions if extension in arrays], key=_rank, default=None
    )


def _rank(extension: str) -> tuple[int, str]:
    name = role(extension)
    place = INPUTS.index(name) if name in INPUTS else len(INPUTS) + (name in _TARGETS)
    return place if name else -1, extension


def split_names(names: Sequence[str], stated: Collection[str] = ()) -> list[tuple[str, str]]:
    """The key and extension of each of a tar's members. A key keeps its dots where the names show that.

    `stated` are roles or extensions that the user has named.
    """
    splits = [split_name(name) or (name, "") for name in names]
    if not any(map(role, {extension for _, extension in splits})):
        return splits
    groups: dict[str, list[int]] = defaultdict(list)
    for at, (key, _) in enumerate(splits):
        groups[key].append(at)
    roles = _roles(splits, len(groups)).union(stated, map(role, stated))
    for key, places in groups.items():
        extensions = [splits[at][1] for at in places]
        if any(role(extension) and is_named(extension, stated) for extension in extensions):
            continue
        tails = _key_tails(key, extensions, roles, alone=len(groups) == 1)
        for at, extension, tail in zip(places, extensions, tails):
            if tail:  # Dots are counted, since the key keeps its case and the extension has lost it.
                rest = extension[len(tail) + 1 :]
                splits[at] = names[at].rsplit(".", rest.count(".") + 1)[0], rest
    return splits


def split_sample(names: Sequence[str], known: Container[str]) -> list[str]:
    """The extensions of one sample's members: those that the scan found, which are all `known`."""
    first = extensions = [name.rpartition("/")[2].partition(".")[2].lower() for name in names]
    while not all(extension in known for extension in extensions):
        parts = [extension.partition(".") for extension in extensions]
        if len({head for head, _, _ in parts}) > 1 or not all(rest for _, _, rest in parts):
            return first
        extensions = [rest for _, _, rest in parts]
    return extensions


def _roles(splits: list[tuple[str, str]], keys: int) -> frozenset[str]:
    """The roles that many keys agree on, and the usual ones."""
    holders: dict[str, set[str]] = defaultdict(set)
    for key, extension in splits:
        if name := role(extension):
            holders[name].add(key)
            holders[ending(name)].add(key)
    has_plain = any(extension in IMAGES for _, extension in splits)
    return KNOWN_ROLES.union(
        name
        for name, held in holders.items()
        if len(held) > 1 and (2 * len(held) > keys or (name.isalpha() and not has_plain))
    )


def _key_tails(key: str, extensions: list[str], roles: frozenset[str], *, alone: bool) -> list[str]:
    """For members that share a name up to its first dot, how much more of each belongs to its key."""
    unchanged = [""] * len(extensions)
    images = [x for x in extensions if ending(x) in IMAGES and ending(role(x)) != "mask"]
    images = images or [x for x in extensions if ending(x) == "npy"]
    anchors = {_tail(role(image), roles, many=len(extensions) > MOST_FIELDS) for image in images} - {""}
    if not anchors:
        return unchanged
    tails = [_anchor_of(extension, anchors) for extension in extensions]
    shapes: dict[str, set[str]] = defaultdict(set)
    for tail, extension in zip(tails, extensions):
        shapes[tail].add(extension[len(tail) + 1 :] if tail else extension)
    complete = all(len(shape) > 1 for shape in shapes.values())  # Each image has members of its own.
    if "" in shapes:  # Members that the images share make them one sample, unless those are a sample too.
        alike = complete and len(set(map(frozenset, shapes.values()))) == 1
        phrases = image_among(shapes[""]) and all(" " in anchor for anchor in anchors)
        return tails if (alike or phrases) and not anchors <= roles else unchanged
    if not alone:
        # Numbered images that every key has, such as KEY.0.jpg and KEY.1.jpg, are a pair.
        return unchanged if anchors <= roles and not complete and len(anchors) == 2 else tails
    if len(anchors) == 1:
        return unchanged if all(map(is_word, anchors)) else tails
    numbered = len({re.sub(r"\d+", "0", anchor) for anchor in anchors}) == 1
    if (numbered and len(anchors) > 2) or (complete and (numbered or not all(map(is_word, anchors)))):
        return tails
    if any(role(image) in KNOWN_ROLES for image in images):
        return unchanged
    raise DamageError(
        f"{key}.{images[0]} and {key}.{images[1]} may be two samples, or two images of one, since a key ends "
        "at the first dot of a name. Repack it with `shardkit write`: --format flat takes them as two "
        f"samples, and --image-column {role(images[0])} as one"
    )


def _tail(middle: str, roles: frozenset[str], *, many: bool) -> str:
    """The part of an image's name between its first and its last dot, less any role."""
    head, _, last = middle.rpartition(".")
    if middle in roles and is_word(middle) and not many:
        return ""
    return head if last in roles and is_word(last) and head else middle


def _anchor_of(extension: str, anchors: set[str]) -> str:
    """The longest anchor that an extension starts with."""
    head = extension
    for _ in range(4):  # No extension has more parts than KEY.depth.npy.gz, and a long name may have many.
        if (head := head.rpartition(".")[0]) in anchors:
            return head
    return ""
