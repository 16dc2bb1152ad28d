"""Expands a user's `data` (paths, URLs and patterns) into shardkit datasets and foreign tars."""

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from shardkit.errors import MissingFileError, OptionError, ShardkitError, some
from shardkit.shards.foreign.keys import IMAGES, ending
from shardkit.shards.foreign.tar import Tar
from shardkit.shards.format.index import BLOCKS_NAME
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.names import JOB_NAME
from shardkit.shards.splits import split_of_each
from shardkit.storage import open_folder
from shardkit.storage.folder import Folder
from shardkit.storage.local import LocalFolder
from shardkit.storage.parallel import in_parallel
from shardkit.storage.urls import is_web, local_path, redact, scheme_of, split_hub_url, split_query

Location = str | os.PathLike[str]
Data = Location | Sequence[Location]
Found = tuple[list[Folder], list[Tar]]  # the folders with a manifest, and the foreign tars

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_FEW_IMAGES = 3  # A dataset's README may have a few. With more, a folder counts as images, not tars.
_MOST_NAMES = 1_000_000
_FILES_LOOKED_AT = 1000  # in each subfolder
_FOLDERS_LOOKED_IN = 24


class NoShardsError(ShardkitError):
    """A folder holds neither a manifest nor tars. It may still be a folder of images."""

    def __init__(self, finding: str, advice: str = "") -> None:
        super().__init__(f"{finding}. {advice}" if advice else finding)
        self.finding = finding


class SplitsError(ShardkitError):
    """A folder or a wildcard holds several datasets, which must not be read as one."""

    splits: Mapping[str, Sequence[Folder | Tar]]  # A folder is yet to be looked in.


def find(data: Data, storage_options: Mapping[str, Any] | None) -> Found:
    """The datasets and the tars that `data` names, each in the order given."""
    locations = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(locations, Sequence) or not all(isinstance(x, str | os.PathLike) for x in locations):
        raise OptionError(
            f"data must be a folder, a URL, a pattern of tars or a list of those, not {type(data).__name__}. "
            "To load a torch dataset, first turn it into shards with shardkit.write."
        )
    if not locations or not all(map(os.fspath, locations)):
        raise OptionError("data is empty. Give at least one folder, URL or pattern of tars.")
    expander = _Expander(storage_options)
    texts = [text for given in locations for text in unjoined(os.fspath(given))]
    found = [location for text in texts for location in expander.expand(text)]
    seen = set()
    for location in found:
        name = location.describe()
        if (real := name if "://" in name else os.path.realpath(name)) in seen:
            raise OptionError(
                f"{name} is given twice, so its samples would come twice an epoch. Give it once."
            )
        seen.add(real)
    return _by_kind(found)


def open_splits(data: Data, storage_options: Mapping[str, Any] | None) -> dict[str, Found]:
    """Like `find`, under the name "". One folder that holds several splits gives each under its own name."""
    try:
        return {"": find(data, storage_options)}
    except SplitsError as error:
        text = os.fspath(data) if isinstance(data, str | os.PathLike) else None
        if text is None or (names_several(text) and re.search("{|::", text)):
            raise
        return {
            name: _by_kind([y for x in found for y in ([x] if isinstance(x, Tar) else _contents(x))])
            for name, found in error.splits.items()
        }


def is_tar_name(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]|\{.*(,|\.\.).*\}", text))


def names_several(text: str) -> bool:
    """Whether this is a pattern or a joined list, and not the name of one file or folder."""
    path = local_path(text)
    rest = split_query(text)[0] if path is None else _existing_start(os.path.expanduser(path))[1]
    return is_pattern(rest) or len(unjoined(text)) > 1


def unjoined(text: str) -> list[str]:
    """The pieces of webdataset's `a.tar::b.tar`. Two colons after anything but a tar are part of a name."""
    pieces, start = [], 0
    for join in re.finditer("::", text):
        piece, path = text[start : join.start()], local_path(text[start:])
        # The colons may also lie inside the name of a file or folder that exists.
        literal = (
            path is not None and len(_existing_start(os.path.expanduser(path))[1]) < len(text) - join.start()
        )
        if is_tar_name(split_query(piece)[0]) and not literal:
            pieces.append(piece)
            start = join.end()
    return [*pieces, text[start:]] if text[start:] else pieces


def _existing_start(path: str) -> tuple[str, str]:
    """The longest start of a path that exists, which is taken literally, and the rest."""
    start = path
    while start and not os.path.exists(start):
        start, last = os.path.split(start)[0], start
        if start == last:  # a drive that does not exist
            return "", path
    return start, path[len(start) :]


def _by_kind(found: Sequence[Folder | Tar]) -> Found:
    return [x for x in found if not isinstance(x, Tar)], [x for x in found if isinstance(x, Tar)]


class _Expander:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = storage_options
        self._opened: dict[str, Folder] = {}

    def expand(self, text: str) -> Iterator[Folder | Tar]:
        if os.path.exists(text):
            yield from self._local(os.path.abspath(text) if text.startswith("~") else text)
            return
        if text.startswith("pipe:"):
            named = re.search(r"[^\s'\"]*(?:://|\.tar)[^\s'\"]*", text.removeprefix("pipe:"))
            native = redact(named[0]) if named else "s3://bucket/train-{000..099}.tar"
            raise OptionError(f"shardkit runs no commands, so it takes no pipe: URL. Give {native} itself.")
        if (path := local_path(text)) is None:
            head, query = split_query(text)
            for name in _without_braces(head):
                yield from self._remote(name, query)
            return
        start, rest = _existing_start(os.path.expanduser(path))
        for name in _without_braces(rest):
            literal, pattern = _existing_start(start + name)
            if is_pattern(pattern):
                yield from self._local_glob(literal, pattern)
            else:
                yield from self._local(start + name)

    def _local(self, path: str) -> Sequence[Folder | Tar]:
        if os.path.isdir(path):
            return _contents(LocalFolder(path))
        if not os.path.exists(path):
            raise ShardkitError(f"{LocalFolder(path).describe()} does not exist. Check the path.")
        parent, name = os.path.split(path)
        return [LocalFolder(parent)] if name == MANIFEST_NAME else [Tar(LocalFolder(parent), name)]

    def _local_glob(self, literal: str, pattern: str) -> Sequence[Folder | Tar]:
        paths = sorted(glob.glob(glob.escape(literal) + pattern, recursive=True))
        paths = [path for path in paths if is_tar_name(path)] or [
            path for path in paths if os.path.isdir(path)
        ]
        if not paths:
            raise ShardkitError(f"No tar or folder matches {literal}{pattern}. Check the pattern.")
        return _one_split(literal + pattern, [location for path in paths for location in self._local(path)])

    def _remote(self, url: str, query: str) -> Sequence[Folder | Tar]:
        if scheme_of(url) == "hf":
            split_hub_url(url)  # This refuses a wildcard in the dataset's name.
        steps = url.rstrip("/").split("/")
        if not is_web(url) and (wild := [at for at, step in enumerate(steps) if at > 2 and is_pattern(step)]):
            if found := _matches(self._open("/".join(steps[: wild[0]])), steps[wild[0] :]):
                return _one_split(redact(url), found)
            if "*" in url:  # Brackets and question marks may be part of a plain key.
                raise ShardkitError(f"No tar or dataset matches {redact(url)}. Check the pattern.")
        if len(steps) > 3 and (is_tar_name(steps[-1]) or steps[-1] == MANIFEST_NAME):
            folder, name = self._open("/".join(steps[:-1]) + query), steps[-1]
            return [folder if name == MANIFEST_NAME else Tar(folder, unquote(name) if is_web(url) else name)]
        folder = self._open(url + query)
        if is_web(url) and not _is_dataset(folder):
            raise ShardkitError(
                f"{folder.describe(MANIFEST_NAME)} does not exist. Check the URL. A web server cannot be "
                "listed, so name tars with braces, as in train-{000..099}.tar."
            )
        return _contents(folder)

    def _open(self, url: str) -> Folder:
        if scheme_of(url) == "hf" and (split := split_hub_url(url))[1]:
            return self._open(split[0]).child(split[1])  # All its folders are then read at one commit.
        if url not in self._opened:
            self._opened[url] = open_folder(url, self._options)
        return self._opened[url]


def _contents(folder: Folder) -> Sequence[Folder | Tar]:
    """The dataset that a folder is, or its tars, or an error that says what it holds instead."""
    if _is_dataset(folder):
        return [folder]
    where, entries, images = folder.describe(), {}, 0
    for entry in folder.entries():
        entries[entry.name] = entry
        if (images := images + _is_image(entry.name)) > _FEW_IMAGES:
            break  # There may be millions more.
    if JOB_NAME in entries:
        raise ShardkitError(
            f"{where} holds a write that has not finished. If it is no longer running, run the same "
            "`shardkit write` again: it goes on from the finished shards."
        )
    if any(re.fullmatch(r"(shard-\d{6,}|blocks)\.index", name) for name in entries):
        raise ShardkitError(
            f"{where} holds shards and no {MANIFEST_NAME}, so it may not be whole. Copy or write it again."
        )
    tars = [Tar(folder, name, entries[name]) for name in sorted(entries) if _is_visible_tar(name)]
    children = (
        [] if images > _FEW_IMAGES else [name for name in sorted(folder.folders()) if _is_visible(name)]
    )
    inside = (name for child in children[:_FOLDERS_LOOKED_IN] for name in _some_files(folder.child(child)))
    images += len(list(itertools.islice(filter(_is_image, inside), _FEW_IMAGES + 1)))
    if images <= _FEW_IMAGES:
        if tars:
            return _one_split(where, tars)
        found = in_parallel(_has_shards, list(map(folder.child, children)), folder.concurrency)
        if splits := list(itertools.compress(children, list(found))):
            if len(children) == 1:
                return _contents(folder.child(children[0]))
            raise _splits_error(where, {name: [folder.child(name)] for name in splits})
    if images:
        also = f" (for the tars that it also holds, give {folder.describe('*.tar')})" if tars else ""
        raise NoShardsError(f"{where} holds images, not shards{also}", f"Run: shardkit write {where} DEST")
    if not (entries or children or isinstance(folder, LocalFolder)):
        raise ShardkitError(f"There is nothing under {where}. Check the URL.")
    finding = f"holds no {MANIFEST_NAME} and no tars" if entries or children else "is empty"
    raise NoShardsError(f"{where} {finding}", "Check the path, or make shards with `shardkit write`.")


def _one_split(where: str, found: Sequence[Folder | Tar]) -> Sequence[Folder | Tar]:
    """Refuses what a listing found, if its names show that it would join validation with training."""
    if (names := split_of_each([location.describe() for location in found])) is None:
        return found
    splits = {name: [x for x, own in zip(found, names) if own == name] for name in sorted(set(names))}
    raise _splits_error(where, splits)


def _splits_error(where: str, splits: Mapping[str, Sequence[Folder | Tar]]) -> SplitsError:
    one, *rest = splits.get("train") or next(iter(splits.values()))
    example = one._replace(name=re.sub(r"\d+", "*", one.name)) if rest and isinstance(one, Tar) else one
    error = SplitsError(
        f"{where} is not one dataset: it holds {some(splits, 12)}. Give one of them, such as "
        f"{example.describe()}, or a list of them."
    )
    error.splits = splits
    return error


def _some_files(folder: Folder) -> Iterator[str]:
    return (entry.name for entry in itertools.islice(folder.entries(recursive=True), _FILES_LOOKED_AT))


def _has_shards(folder: Folder) -> bool:
    """A dataset that has lost some files is still a split, and opening it says what is wrong."""
    return any(name in (MANIFEST_NAME, BLOCKS_NAME) or _is_visible_tar(name) for name in _some_files(folder))


def _is_visible(path: str) -> bool:
    return "/." not in f"/{path}" and path != "lost+found"


def _is_image(path: str) -> bool:
    return ending(path.lower()) in IMAGES and _is_visible(path)


def _is_visible_tar(path: str) -> bool:
    return is_tar_name(path) and _is_visible(path)


def _is_dataset(folder: Folder) -> bool:
    try:
        folder.stat(MANIFEST_NAME)
    except MissingFileError:
        return False
    return True


def _without_braces(text: str) -> list[str]:
    if "{" not in text:
        return [text]
    from braceexpand import braceexpand

    try:
        spans = (abs(int(b) - int(a)) for a, b in re.findall(r"\{(-?\d{1,99})\.\.(-?\d{1,99})", text))
        if max(spans, default=0) < _MOST_NAMES:  # braceexpand would build a range whole.
            names = list(itertools.islice(braceexpand(text, escape=False), _MOST_NAMES + 1))
            if len(names) <= _MOST_NAMES:
                return names
    except ValueError:
        raise OptionError(f"The braces in {redact(text)} do not match.") from None
    raise OptionError(f"{redact(text)} names more than {_MOST_NAMES:,} files. Check the pattern.")


def _matches(folder: Folder, pattern: list[str]) -> list[Folder | Tar]:
    """The tars that match, as a shell would have it, or else the datasets."""
    entries = sorted(folder.entries(recursive=pattern != pattern[:1] or not is_tar_name(pattern[0])))
    tars: list[Folder | Tar] = []
    datasets: list[Folder | Tar] = []
    for entry in entries:
        *parents, name = steps = entry.name.split("/")
        if is_tar_name(name) and _fits(steps, pattern):
            tars.append(Tar(folder.child("/".join(parents)), name, entry._replace(name=name)))
        elif name == MANIFEST_NAME and _fits(parents, pattern):
            datasets.append(folder.child("/".join(parents)))
    return tars or datasets


def _fits(steps: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_fits(steps[skip:], pattern[1:]) for skip in range(len(steps) + 1))
    if not steps or not pattern:
        return steps == pattern
    hidden = steps[0].startswith(".") and not pattern[0].startswith(".")
    return not hidden and fnmatch.fnmatchcase(steps[0], pattern[0]) and _fits(steps[1:], pattern[1:])
