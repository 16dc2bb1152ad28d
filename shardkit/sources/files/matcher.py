"""Finds the image that an annotation means, by the name that it gives or by its file's own name."""

import functools
import os
import posixpath
import unicodedata
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

from shardkit.sources.files import naming
from shardkit.sources.files.listing import IMAGE_ENDINGS, Listing, ending, image_sizes, list_folder
from shardkit.sources.files.naming import family, folder_of, name_of, stem_of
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
        self._indexes: dict[tuple[int, bool], dict[str, list[str]]] = {}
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
        name = posixpath.normpath(stated.replace("\\", "/"))
        beside = posixpath.normpath(here + name) if name.startswith("../") else here + name
        if self.anywhere and ending(name) not in ("json", "xml", "txt"):
            for path in (name,) if os.path.isabs(name) else (beside, name):
                if os.path.isfile(self.path(path)):
                    inside = self.relative(path) if os.path.isabs(path) else path
                    return [path if inside.startswith("../") else inside]
        for path in (beside, self._common + name):
            if path in self._all:
                return [path]
        found = self._closest_paths(name) or self._closest_paths(unquote(name))
        if split in self._splits and not self.splits.of(folder_of(name)):
            found = [path for path in found if self._may_be_in(split, path)]
        if len(found) > 1:
            best = self._nearest(here, naming.folders_of(found), split, mask)
            if len(best) > 1 and here in best:
                best = {here}
            found = [path for path in found if folder_of(path) in best]
        return found

    def beside(self, file: str, stem: str | None = None, mask_name: str = "") -> list[str]:
        """The images that share the name of the annotation file: `a.jpg` for `a.json` or `a.jpg.json`."""
        relative = self.relative(file)
        folder, key = folder_of(relative), _nfc(stem or stem_of(relative))
        found, split = self._ending_in(key), family(self.splits.of(folder))
        if len(found) > _FEW:
            if folder not in self._closest:
                self._closest[folder] = self._nearest(folder, self._folders, split)
            found = [path for own in self._closest[folder] for path in self._ending_in(own + key)] or found
        mask_folders = set()
        if mask_name and (others := [path for path in found if name_of(path) != mask_name]):
            mask_folders, found = naming.folders_of(set(found) - set(others)), others
        found = [path for path in found if self._may_be_in(split, path)]
        if len(found) > 1:
            best = self._nearest(folder, naming.folders_of(found), split)
            best = {own for own in best if own.count("/") == min(other.count("/") for other in best)}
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
        return {folder for folder in others & self._folders if not naming.in_mask_folder(folder)}

    def _context(self, file: str) -> tuple[str, str | None]:
        """The folder of an annotation file, and the split that its name or its folder suggests."""
        relative = self.relative(file)
        here = folder_of(relative)
        split_of = self.splits.of if self.listed else naming.split_of_folder
        self._contexts[file] = here, family(naming.split_of_file(relative) or split_of(here))
        return self._contexts[file]

    def _closest_paths(self, stated: str) -> list[str]:
        """The images whose paths share the longest end with this one, which may be from another machine."""
        parts = [part for part in _nfc(stated).split("/") if part not in ("", "..")]
        for depth in range(min(len(parts), self._depth), 0, -1):
            if (found := self._ending_in("/".join(parts[-depth:]))) and depth == len(parts):
                return found
            if found:  # `cats/1.jpg` is never `dogs/1.jpg`, and `train/1.jpg` is never `test/1.jpg`.
                split = family(self.splits.of(folder_of(stated)))
                starts = {path: "/".join([*path.split("/")[:-depth], ""]) for path in found}
                return [
                    p for p in found if starts[p] not in self._classes and self._may_be_in(split, starts[p])
                ]
        return []

    def _ending_in(self, end: str) -> list[str]:
        """The images whose paths end in these folders and this name, which may lack its extension."""
        depth = end.count("/") + 1
        for bare in (False, True):
            if (index := self._indexes.get((depth, bare))) is None:
                index = self._indexes[depth, bare] = {}
                for path in self.listing.images:
                    key = folder_of(path) + stem_of(path) if bare else path
                    index.setdefault(_nfc("/".join(key.split("/")[-depth:])), []).append(path)
            if end in index:
                return index[end]
        return []

    def _may_be_in(self, split: str | None, path: str) -> bool:
        return not split or family(self.splits.of(folder_of(path))) in (split, None)

    def _nearest(self, folder: str, candidates: set[str], split: str | None, mask: bool = False) -> set[str]:
        """The folders most likely to hold the images, or the masks, for annotations in `folder`."""
        ours = set(folder.split("/"))
        scores = {
            own: (
                naming.in_mask_folder(own) == mask,
                family(self.splits.of(own)) == split,
                len(ours.intersection(own.split("/"))),
            )
            for own in candidates
        }
        best = max(scores.values())
        return {own for own, score in scores.items() if score == best}

    @functools.cached_property
    def splits(self) -> naming.SplitNames:
        return naming.SplitNames(self._folders)

    @functools.cached_property
    def _all(self) -> set[str]:
        return set(self.listing.images)

    @functools.cached_property
    def _folders(self) -> set[str]:
        return naming.folders_of(self.listing.images)

    @functools.cached_property
    def _common(self) -> str:
        return naming.common_folder(self._folders)

    @functools.cached_property
    def _depth(self) -> int:
        return max((folder.count("/") for folder in self._folders), default=0) + 1

    @functools.cached_property
    def _splits(self) -> set[str | None]:
        return {family(self.splits.of(folder)) for folder in self._folders}

    @functools.cached_property
    def _classes(self) -> set[str]:
        """The folders that stand beside others, as class folders do."""
        above = {folder[: at + 1] for folder in self._folders for at, c in enumerate(folder) if c == "/"}
        children = Counter(folder_of(folder[:-1]) for folder in above if not naming.in_mask_folder(folder))
        names = {folder: name_of(folder[:-1]) for folder in above if children[folder_of(folder[:-1])] > 1}
        return {
            f for f, name in names.items() if not naming.is_image_folder(name) and not self.splits.named(name)
        }

    @functools.cached_property
    def _by_loose_name(self) -> dict[str, str]:
        return {_loose_name(name_of(path)): path for path in reversed(self.listing.images)}


def _nfc(name: str) -> str:
    """One spelling for accents: macOS stores them apart from their letters, and other systems do not."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _loose_name(name: str) -> str:
    """A name without its case, ending or leading zeros, to suggest the image that was meant."""
    stem = stem_of(name) if ending(name) in IMAGE_ENDINGS else name
    return _nfc(stem).strip().casefold().lstrip("0")
