"""Finds the image that an annotation means, by the name that it gives or by its file's own name."""

import functools
import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import unquote

from shardkit.sources.files import naming
from shardkit.sources.files.listing import IMAGE_ENDINGS, Listing, ending, image_sizes, list_folder
from shardkit.sources.files.naming import family, folder_of, name_of, split_of_folder, stem_of
from shardkit.sources.files.text import Fault, shown

_FEW = 8  # Up to this many images of one name are compared directly, and more through an index.


class ImageMatcher:
    """The images under a folder. Paths are relative to it, with forward slashes.

    With `anywhere`, a path that leads to a file is taken as it is, and the folder is only listed for one
    that does not. Otherwise an annotation can never bring in a file from outside the folder.
    """

    def __init__(self, root: Path, *, anywhere: bool = False, listing: Listing | None = None) -> None:
        self.root, self.anywhere, self.listed = root, anywhere, listing
        self.top = os.path.join(root, "")  # with a closing separator
        self._closest: dict[str, set[str]] = {}
        self._contexts: dict[str, tuple[str, str | None]] = {}

    @property
    def listing(self) -> Listing:
        if self.listed is None:
            self.listed = list_folder(self.root)
        return self.listed

    def path(self, relative: str) -> str:
        return relative if self.anywhere and os.path.isabs(relative) else self.top + relative

    def relative(self, path: str) -> str:
        if path.startswith(self.top) and not path.startswith(self.top + ".."):
            return path[len(self.top) :].replace(os.sep, "/")
        try:
            return os.path.relpath(path, self.root).replace(os.sep, "/")
        except ValueError:  # another drive
            return name_of(path.replace(os.sep, "/"))

    def sizes(self, image: str) -> list[tuple[int, int]]:
        """The (height, width) that annotations of this image may refer to, the upright one first."""
        return image_sizes(self.path(image))

    def find(self, stated: str, file: str, *, mask: bool = False) -> str:
        """The image that `stated` names in the annotation file `file`."""
        if self.listed and not self.anywhere and (path := self._by_name.single.get(stated)):
            split = (self._contexts.get(file) or self._context(file))[1]
            if split is None or _may_be_in(split, path):
                return path
        found = self.matches(stated, file, mask=mask)
        if len(found) == 1:
            return found[0]
        if found:
            raise Fault(f"{shown(stated)} could be {' or '.join(found[:3])}. Name its folder and extension.")
        nearest = self._by_loose_name.get(_loose_name(name_of(stated.replace("\\", "/"))))
        hint = f" (the nearest is {shown(nearest)})" if nearest else ""
        raise Fault(f"no {'mask' if mask else 'image'} {shown(stated)} under {self.top}{hint}. Fix the name.")

    def matches(self, stated: str, file: str, *, mask: bool = False) -> list[str]:
        """The images that fit best: none, one, or several that cannot be told apart."""
        here, split = self._contexts.get(file) or self._context(file)
        name = stated.replace("\\", "/")
        if "./" in name or "//" in name:
            name = posixpath.normpath(name)
        if self.anywhere and ending(name) not in ("json", "xml", "txt"):
            for path in (name,) if os.path.isabs(name) else (posixpath.normpath(here + name), name):
                if os.path.isfile(self.path(path)):
                    inside = self.relative(path) if os.path.isabs(path) else path
                    return [path if inside.startswith("../") else inside]
        beside = posixpath.normpath(here + name) if name.startswith("../") else here + name
        if beside in self._all:
            return [beside]
        if "/" in name and name in self._all:
            return [name]
        key = name if name.isascii() and "/" not in name else _nfc(name_of(name))
        found = self._by_name.get(key) or self._by_stem.get(key) or self._by_name.get(unquote(key))
        if len(found) > _FEW or "/" in name:
            found = self._closest_paths(folder_of(name), found, key)
        if split and split in self._splits and not split_of_folder(folder_of(name)):
            found = [path for path in found if _may_be_in(split, path)]
        if len(found) > 1:
            origin = here if split is None or split_of_folder(here) else f"{here}{split}/"
            scores = [
                (naming.in_mask_folder(folder) == mask, naming.closeness(origin, folder)[:2], folder == here)
                for folder in map(folder_of, found)
            ]
            best = max(scores)
            found = [path for path, score in zip(found, scores) if score == best]
        return found

    def beside(self, file: str, stem: str | None = None, mask_name: str = "") -> list[str]:
        """The images that share the name of the annotation file: `a.jpg` for `a.json` or `a.jpg.json`."""
        relative = self.relative(file)
        folder, key = folder_of(relative), _nfc(stem or stem_of(relative))
        found = self._by_stem.get(key) or self._by_name.get(key)
        if len(found) > _FEW:
            if folder not in self._closest:
                self._closest[folder] = _nearest(folder, list(self._image_folders))
            found = [
                path
                for candidate in self._closest[folder]
                for path in self._by_folder_and_stem.get(candidate + key)
            ] or found
        mask_folders = set()
        if mask_name and (others := [path for path in found if name_of(path) != mask_name]):
            mask_folders, found = naming.folders_of(set(found) - set(others)), others
        if split := family(split_of_folder(folder)):
            found = [path for path in found if _may_be_in(split, path)]
        if len(found) > 1:
            best = _nearest(folder, list(map(folder_of, found)))
            found = [path for path in found if folder_of(path) in best]
        if len(found) == 1 and self._better_folders(folder, folder_of(found[0])) - mask_folders:
            return []
        return found

    def find_beside(self, file: str, mask_name: str = "") -> str:
        found = self.beside(file, mask_name=mask_name)
        if len(found) == 1:
            return found[0]
        if found:
            raise Fault(f"it could belong to {' or '.join(found[:3])}. Rename one of them.")
        stem = stem_of(self.relative(file))
        raise Fault(f"no image named {shown(stem)} for it under {self.top}. Add it, or remove this file.")

    def _better_folders(self, ours: str, theirs: str) -> set[str]:
        """Image folders like `theirs` but with a name from `ours`, so that `cats/1.json` skips `dogs/1.jpg`."""
        own, parts = set(ours.split("/")), theirs.split("/")
        others = {
            "/".join([*parts[:at], name, *parts[at + 1 :]])
            for at, part in enumerate(parts)
            if part not in own and not naming.is_image_folder(part)
            for name in own.difference(parts)
        }
        return {folder for folder in others & self._image_folders if not naming.in_mask_folder(folder)}

    def _context(self, file: str) -> tuple[str, str | None]:
        """The folder of an annotation file, and the split that its name or its folder suggests."""
        relative = self.relative(file)
        here = folder_of(relative)
        self._contexts[file] = here, family(naming.split_of_file(relative) or split_of_folder(here))
        return self._contexts[file]

    def _closest_paths(self, stated: str, found: list[str], key: str) -> list[str]:
        """Those of `found` whose folders end most like the stated one."""
        ours = [part for part in _nfc(stated).split("/") if part not in ("", ".", "..")]
        if ours and len(found) > _FEW:
            for start in range(len(ours)):
                path = "/".join([*ours[start:], key])
                if exact := self._all & {path, self._common + path}:
                    return sorted(exact)
            found = self._by_parent_and_name.get(f"{ours[-1]}/{key}") or found
        by_length = defaultdict(list)
        for path in found:
            theirs = _nfc(path).split("/")[:-1]
            length = 0
            while length < min(len(ours), len(theirs)) and ours[-1 - length] == theirs[-1 - length]:
                length += 1
            if length < min(len(ours), len(theirs)):
                # A path from another machine may start differently, but `cats/1.jpg` is never `dogs/1.jpg`.
                parted = "/".join(path.split("/")[: len(theirs) - length]) + "/"
                if self._has_siblings(parted) and not split_of_folder(name_of(parted[:-1])):
                    continue
                if (split := family(split_of_folder(stated))) and not _may_be_in(split, parted):
                    continue
            by_length[length].append(path)
        return by_length[max(by_length)] if by_length else []

    def _has_siblings(self, folder: str) -> bool:
        """Whether the folder is one of several beside each other, as class folders are."""
        plain = folder and not naming.is_image_folder(name_of(folder[:-1]))
        return bool(plain) and self._children[folder_of(folder[:-1])] > 1

    @functools.cached_property
    def _all(self) -> set[str]:
        return set(self.listing.images)

    @functools.cached_property
    def _image_folders(self) -> set[str]:
        return naming.folders_of(self.listing.images)

    @functools.cached_property
    def _common(self) -> str:
        return naming.common_folder(self._image_folders)

    @functools.cached_property
    def _folders(self) -> set[str]:
        """Every folder with an image somewhere below it."""
        return {folder[: at + 1] for folder in self._image_folders for at, c in enumerate(folder) if c == "/"}

    @functools.cached_property
    def _children(self) -> Counter[str]:
        return Counter(
            folder_of(folder[:-1]) for folder in self._folders if not naming.in_mask_folder(folder)
        )

    @functools.cached_property
    def _splits(self) -> set[str | None]:
        return {family(split_of_folder(folder)) for folder in self._folders}

    @functools.cached_property
    def _by_name(self) -> "_Index":
        return _Index([path.rpartition("/")[2] for path in self.listing.images], self.listing.images)

    @functools.cached_property
    def _by_stem(self) -> "_Index":
        return _Index([name.rpartition(".")[0] or name for name in self._by_name.keys], self._by_name.paths)

    @functools.cached_property
    def _by_folder_and_stem(self) -> "_Index":
        return _Index([folder_of(p) + stem_of(p) for p in self.listing.images], self.listing.images)

    @functools.cached_property
    def _by_parent_and_name(self) -> "_Index":
        """By keys such as `cats/1.jpg` and `cats/1`, so that a name in each of many folders is quick to find."""
        pairs = [(name, path) for path in self.listing.images for name in {name_of(path), stem_of(path)}]
        return _Index([f"{name_of(folder_of(p)[:-1])}/{name}" for name, p in pairs], [p for _, p in pairs])

    @functools.cached_property
    def _by_loose_name(self) -> dict[str, str]:
        return {_loose_name(name_of(path)): path for path in reversed(self.listing.images)}


class _Index:
    """Paths by key. Nearly every key has one path, and a million lists of one would be slow to make."""

    def __init__(self, keys: list[str], paths: list[str]) -> None:
        self.keys = keys if "".join(keys).isascii() else list(map(_nfc, keys))
        self.paths = paths
        self.single = dict(zip(self.keys, paths))
        self._shared: dict[str, list[str]] = {}
        if len(self.single) < len(paths):
            self._shared = {key: [] for key, count in Counter(self.keys).items() if count > 1}
            for key, path in zip(self.keys, paths):
                if key in self._shared:
                    self._shared[key].append(path)
                    self.single.pop(key, None)

    def get(self, key: str) -> list[str]:
        return [self.single[key]] if key in self.single else self._shared.get(key, [])


def _may_be_in(split: str, path: str) -> bool:
    return family(split_of_folder(folder_of(path))) in (split, None)


def _nearest(folder: str, candidates: list[str]) -> set[str]:
    """The folders most likely to hold the images for annotations in `folder`."""
    scores = [
        (not naming.in_mask_folder(candidate), naming.closeness(folder, candidate))
        for candidate in candidates
    ]
    best = max(scores)
    return {candidate for candidate, score in zip(candidates, scores) if score == best}


def _nfc(name: str) -> str:
    """One spelling for accents: macOS stores them apart from their letters, and other systems do not."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _loose_name(name: str) -> str:
    """A name without its case, ending or leading zeros, to suggest the image that was meant."""
    stem = stem_of(name) if ending(name) in IMAGE_ENDINGS else name
    return _nfc(stem).strip().casefold().lstrip("0")
