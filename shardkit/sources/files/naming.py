"""Takes relative paths apart, and tells what the names of folders, files and columns usually mean."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from shardkit.shards.splits import SPLITS, splits_in, without_splits

_SPLIT_FOLDER = re.compile(
    rf"(?:(?:seg|images?|imgs?)[_ -])?({'|'.join(SPLITS)})(?:[_ -]?(?:\d{{4}}|1|set|data|images?|imgs?))?"
)
_IMAGE_FOLDER = re.compile(r"(?:.*[_ -])?(?:jpeg|png)?(?:images?|imgs?)|leftimg8bit")
_MASK_FOLDER = re.compile(
    r"mask|label|annotation|seg|gt|gt(?:fine|coarse)|ground[_ -]?truth|segmentation(?:class|object)?(?:aug)?"
    r"|[a-z]+annot|(?:.*[_ -]|ped)?(?:masks|labels|annotations|segmentations|trimaps)"
)


def folder_of(path: str) -> str:
    """The folder of a relative path, with its closing slash; empty at the top."""
    return path[: path.rfind("/") + 1]


def folders_of(paths: Iterable[str]) -> set[str]:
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


class SplitNames:
    """Tells the splits among some folders. `cars_train` is one beside `cars_test`; `bullet_train` alone is not."""

    def __init__(self, folders: Iterable[str] = ()) -> None:
        alike: dict[str, dict[str, str]] = defaultdict(dict)
        for name in {name for folder in folders for name in folder.split("/")}:
            if len(words := splits_in(name)) == 1:
                alike[without_splits(name).lower()][name] = words[0]
        groups = (group for group in alike.values() if len(set(map(family, group.values()))) > 1)
        self._by_name = {name: split for group in groups for name, split in group.items()}
        self.of: Callable[[str], str | None] = functools.lru_cache(maxsize=4096)(self._of)

    def named(self, name: str) -> str | None:
        return split_named(name) or self._by_name.get(name)

    def _of(self, folder: str) -> str | None:
        """The first split along a relative path."""
        names = (
            re.sub(r"(?i)[_ -](?:masks|labels|annotations)$|annot$", "", name) for name in folder.split("/")
        )
        return next(filter(None, map(self.named, names)), None)


split_of_folder = SplitNames().of


def split_of_file(path: str) -> str | None:
    """The split in a file's own name: "val" for `instances_val2017.json`."""
    words = set(splits_in(stem_of(path)))
    return words.pop() if len(words) == 1 else None


def family(split: str | None) -> str | None:
    """One name for `val`, `valid` and `validation`, and so on."""
    return "train" if split == "trainval" else SPLITS.get(split or "", split)


def is_image_folder(name: str) -> bool:
    return bool(_IMAGE_FOLDER.fullmatch(name.lower()))


@functools.lru_cache(maxsize=4096)
def in_mask_folder(folder: str) -> bool:
    return any(_MASK_FOLDER.fullmatch(part) for part in folder.lower().split("/"))


def plain_key(key: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", key.lower())


def spelled(name: str, keys: Collection[str]) -> str:
    """The key that the user means by `name`: that very one, or else the only one that is spelled nearly so."""
    alike = [] if name in keys or not name else [key for key in keys if plain_key(key) == plain_key(name)]
    return alike[0] if len(alike) == 1 else name
