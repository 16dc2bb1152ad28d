"""Takes relative paths apart, and tells what the names of folders and files usually mean."""

import functools
import re
from collections.abc import Iterable

_WORDS = "trainval|training|train|validation|valid|val|testing|test"
_SPLIT_FOLDER = re.compile(
    rf"(?:(?:seg|images?|imgs?)[_ -])?({_WORDS})(?:[_ -]?(?:\d{{4}}|set|data|images?|imgs?))?"
)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])")
_IMAGE_FOLDER = re.compile(r"(?:.*[_ -])?(?:jpeg|png)?(?:images?|imgs?)|leftimg8bit")
_MASK_FOLDER = re.compile(
    r"mask|label|annotation|seg|gt|gtfine|ground[_ -]?truth|segmentation(?:class|object)?(?:aug)?"
    r"|(?:.*[_ -]|ped)?(?:masks|labels|annotations|segmentations|trimaps)"
)


def folder_of(path: str) -> str:
    """The folder of a relative path, with its closing slash; empty at the top."""
    return path[: path.rfind("/") + 1]


def folders_of(paths: Iterable[str]) -> set[str]:
    paths = list(paths)
    first = folder_of(min(paths, default=""))
    # Usually all are in one folder. Counting slashes shows that without a Python loop.
    if paths and max(paths).startswith(first) and "".join(paths).count("/") == first.count("/") * len(paths):
        return {first}
    return {path[: path.rfind("/") + 1] for path in paths}


def name_of(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def stem_of(path: str) -> str:
    name = name_of(path)
    return name.rpartition(".")[0] or name


def common_folder(folders: Iterable[str]) -> str:
    """The deepest folder that holds all of these, in the form of `folder_of`."""
    shared = ""
    for parts in zip(*(folder.split("/")[:-1] for folder in set(folders))):
        if len(set(parts)) > 1:
            break
        shared += parts[0] + "/"
    return shared


def split_named(name: str) -> str | None:
    """The split that a folder of this name holds: "train" for `Train`, `train2017` and `train_images`."""
    match = _SPLIT_FOLDER.fullmatch(name.lower())
    return match[1] if match else None


@functools.lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """The first split along a relative path."""
    parts = (re.sub(r"[_ -](?:masks|labels|annotations)$", "", part) for part in folder.lower().split("/"))
    return next(filter(None, map(split_named, parts)), None)


def split_of_file(path: str) -> str | None:
    """The split in a file's own name: "val" for `instances_val2017.json`."""
    words = set(_SPLIT_WORD.findall(stem_of(path).lower()))
    return words.pop() if len(words) == 1 else None


@functools.cache
def family(split: str | None) -> str | None:
    """One name for `val`, `valid` and `validation`, and so on."""
    return split and next((name for name in ("train", "val", "test") if split.startswith(name)), split)


def is_image_folder(name: str) -> bool:
    return bool(_IMAGE_FOLDER.fullmatch(name.lower()))


@functools.lru_cache(maxsize=4096)
def in_mask_folder(folder: str) -> bool:
    return any(_MASK_FOLDER.fullmatch(part) for part in folder.lower().split("/"))


def closeness(one: str, other: str) -> tuple[bool, int, int]:
    """How likely files in these two folders are to belong together; greater is likelier."""
    ours, theirs = one.split("/")[:-1], other.split("/")[:-1]
    same_split = family(split_of_folder(one)) == family(split_of_folder(other))
    return same_split, len(set(ours) & set(theirs)), -len(set(theirs) - set(ours))
