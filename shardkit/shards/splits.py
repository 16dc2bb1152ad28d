"""Tells from their names which tars or datasets belong to different splits, and which to one collection."""

import re
from collections.abc import Iterator, Sequence

from shardkit.storage.folder import Folder

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_AFTER_SPLIT = re.compile(r"(set|data|images)$")
_NUMBERING = re.compile(r"[\W_]*\d+([\W_]+of[\W_]+\d+)?")


def splits_in(name: str) -> list[str]:
    """The words of a name that stand for splits, in lower case: "val" for `carsValset-0.tar`."""
    words = (_AFTER_SPLIT.sub("", word.lower()) for word in _WORD.findall(name))
    return [word for word in words if word in SPLITS]


def split_of_each(paths: Sequence[str]) -> list[str] | None:
    """The split of each path, by what tells it from the others. None if they can all be trained on together."""
    steps = [re.split(r"[/\\]", path) for path in paths]
    shared = next((at for at, own in enumerate(zip(*steps)) if len(set(own)) > 1), 0)
    names = ["/".join(own[shared:]) for own in steps]
    words = list(map(splits_in, names))
    in_all = set(words[0]).intersection(*words)
    splits = [next((word for word in own if word not in in_all), "") for own in words]
    if {SPLITS.get(split) for split in splits} <= {"train", None}:
        return None
    return [split or _stem(name) for split, name in zip(splits, names)]


def other_splits(folder: Folder) -> Iterator[tuple[str, Folder]]:
    """The folders beside this one that are named for other splits, as `pets_train` is for `pets_val`."""
    if ours := splits_in(own := re.split(r"[/\\]", folder.describe())[-1]):
        for name in sorted(folder.parent().folders()):
            if without_splits(name) == without_splits(own) and (theirs := set(splits_in(name)) - set(ours)):
                yield SPLITS[min(theirs)], folder.parent().child(name)


def without_splits(name: str) -> str:
    """The name, with a star for each word that stands for a split."""
    return _WORD.sub(lambda word: "*" if splits_in(word[0]) else word[0], name)


def collection_of(name: str) -> str:
    """What `pets-train-000.tar` and `pets-val-07.tar` have in common."""
    return " ".join(re.findall(r"[^\W_]+", without_splits(_NUMBERING.sub(" ", name))))


def _stem(name: str) -> str:
    """The word `extra` for `extra-000.tar`."""
    return _NUMBERING.sub("", re.split(r"[./]", name)[0]) or "other"
