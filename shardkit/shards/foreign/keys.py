"""Tells from their names which members of a tar make one sample, and which of those is its image.

By WebDataset's convention a key ends at the first dot of a name. In `KEY.depth.png`, `depth` is a role.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence

from shardkit.errors import DamageError, ShardkitError

# Where a sample has several, the first of these is its image.
_USUAL = ("jpg", "jpeg", "jfif", "image", "img")
IMAGES = (*_USUAL, "png", "webp", "avif", "jp2", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "pbm")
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


def require_one_image(images: Collection[str], further: Collection[str], where: str) -> None:
    """Refuses tars whose names do not say which member is the image. These are extensions."""
    roles = sorted({role(x): x for x in sorted(images)}.values())
    if roles and role(roles[0]) not in ("", *INPUTS):
        rivals = (x for x in further if ending(x) in IMAGES and not holds_ids(x))
        roles += (x for x in rivals if role(x) not in (*_TARGETS, role(roles[0])))
    if len(roles) > 1:
        raise ShardkitError(
            f"In {where}, either KEY.{roles[0]} or KEY.{roles[1]} may be a sample's image. Repack it with "
            "`shardkit write`: --image-column names the image, and --format flat, captions or json makes "
            "each image a sample."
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
    groups: dict[str, list[int]] = defaultdict(list)
    for at, (key, _) in enumerate(splits):
        groups[key].append(at)
    holders = Counter(name for _, name in {(key, ending(role(extension))) for key, extension in splits})
    common = {name for name, keys in holders.items() if 2 * keys > len(groups)}
    roles = KNOWN_ROLES.union(filter(is_word, common), stated, map(role, stated)) - {""}
    for places in groups.values():
        tails = [_key_tail(splits[at][1], roles) for at in places]
        if not any(tails):
            continue
        rests = [splits[at][1].removeprefix(f"{tail}.") for at, tail in zip(places, tails)]
        if not _are_samples(tails, rests):
            continue
        if len(tails) == len(set(tails)) == 2 and common.issuperset(tails):
            raise DamageError(
                f"{names[places[0]]} and {names[places[1]]} may be two samples, or two images of one, since a "
                "key ends at the first dot of a name. Repack it with `shardkit write`: --format flat takes "
                f"them as two, and --image-column {min(filter(None, tails))} as one"
            )
        for at, rest in zip(places, rests):  # The key keeps its case, which the extension has lost.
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


def _key_tail(extension: str, roles: frozenset[str]) -> str:
    """The part of a name between its first and its last dot, less any role."""
    head, _, last = (middle := role(extension)).rpartition(".")
    if middle in roles or (last in roles and is_word(head)):
        return ""
    return head if last in roles else middle


def _are_samples(tails: list[str], rests: list[str]) -> bool:
    """Whether these longer keys would each have an image, and the same other members."""
    members: dict[str, set[str]] = defaultdict(set)
    for tail, rest in zip(tails, rests):
        members[tail].add(f"{role(rest)}.jpg" if ending(rest) in IMAGES else rest)
    first, *others = members.values()
    return any(map(is_map, first)) and all(other == first for other in others)
