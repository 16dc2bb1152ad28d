"""Finds each image's pairs: in a folder, by name, or where a column says."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, counted, some
from shardkit.fields.kinds import Kind
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import list_folder
from shardkit.sources.files.naming import stem_of
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.keys import keys_in
from shardkit.sources.interpret.twins import core_name
from shardkit.sources.sample import Source


def separate_pairs(collected: Collected) -> dict[str, list[str]]:
    """The files of each pair that is given as a folder. They are no longer among the source's images."""
    listing, found = collected.matcher.listing, {}
    root = listing.root.resolve()
    for name, where in collected.options.paired.items():
        # A bare name is looked for at any depth, as in train/hr and val/hr.
        inside = {path for path in listing.images if f"/{Path(where).as_posix()}/" in f"/{path}"}
        if not inside and (folder := Path(where).expanduser()).is_dir():
            if (folder := folder.resolve()) == root:
                raise OptionError(f"--pair {name}: {where} is the source itself. Give the pairs' own folder.")
            if not folder.is_relative_to(root):
                found[name] = [os.path.join(folder, path) for path in list_folder(folder).images]
                collected.pair_folders.append(folder)
                continue
            start = f"{folder.relative_to(root).as_posix()}/"
            inside = {path for path in listing.images if path.startswith(start)}
        if inside:
            found[name] = listing.take_images(inside)
    return found


def attach_pairs(collected: Collected, folders: dict[str, list[str]]) -> None:
    keys = keys_in(annotation.extra for annotation in collected.annotations)
    for name, where in collected.options.paired.items():
        if where in keys:
            _from_column(collected, name, where)
        elif folders.get(name):
            _from_folder(collected, name, folders[name])
        else:
            raise OptionError(
                f"--pair {name}={where}: that is no folder of images, and no column"
                + (f". The columns are {some(keys, 20)}." if keys else ". Check the path.")
            )
        if collected.good() and not any(name in (a.pairs or ()) for a in collected.annotations):
            raise OptionError(
                f"--pair {name}={where}: nothing there goes with an image such as {collected.good()[0].image}. "
                "Give each pair its image's name."
            )


def name_pairs(source: Source, wanted: dict[str, str]) -> Source:
    """A dataset that shardkit wrote has its pairs already, so there the option only renames them."""
    if not (wanted := {name: at for name, at in wanted.items() if source.fields.get(name) is not Kind.PAIR}):
        return source
    found, names = [name for name, kind in source.fields.items() if kind is Kind.PAIR], {}
    for name, member in wanted.items():
        own = next((own for own in (member.lstrip("."), stem_of(member.lstrip("."))) if own in found), None)
        if own is None:
            raise OptionError(
                f"--pair {name}={member}: the samples' further images are {some(found) or 'none'}."
            )
        names[own] = name

    def renamed(values: dict[str, Any]) -> dict[str, Any]:
        return {names.get(name, name): value for name, value in values.items()}

    if len(fields := renamed(source.fields)) < len(source.fields):
        raise OptionError(
            f"--pair: the source has the fields {some(source.fields, 20)}. Choose another name."
        )
    splits = {
        split: [replace(s, values=renamed(s.values)) for s in samples]
        for split, samples in source.splits.items()
    }
    absent = {split: {names.get(name, name) for name in lacking} for split, lacking in source.absent.items()}
    return replace(source, fields=fields, splits={**splits}, absent=absent)


def _from_column(collected: Collected, name: str, key: str) -> None:
    for annotation in collected.annotations:
        with collected.checking(annotation):
            if stated := annotation.extra.pop(key, None):
                path = collected.matcher.find(str(stated).strip(), annotation.file)
                collected.accounted.add(path)
                _add(annotation, name, collected.matcher.path(path))


def _from_folder(collected: Collected, name: str, files: list[str]) -> None:
    by_stem, by_core, unused = defaultdict(list), defaultdict(list), set(files)
    for file in files:
        by_stem[stem_of(Path(file).name)].append(file)
        by_core[core_name(Path(file).name)].append(file)
    for annotation in collected.annotations:
        image = collected.matcher.path(annotation.image)
        with collected.checking(annotation):
            if named := by_stem.get(stem_of(annotation.image)) or by_core.get(core_name(annotation.image)):
                _add(annotation, name, file := _nearest(image, named))
                unused.discard(file)
    if unused:
        names = some(Path(file).name for file in sorted(unused))
        collected.note(
            f'Left out {counted(len(unused), "image")} of "{name}" that no sample is named like: {names}'
        )


def _nearest(image: str, named: list[str]) -> str:
    """Of files with one name, the one that lies in the most folders named as the image's are."""
    if len(named) == 1:
        return named[0]
    folders = set(Path(os.path.abspath(image)).parent.parts)
    shared = [len(folders.intersection(Path(os.path.abspath(file)).parent.parts)) for file in named]
    best = [file for file, count in zip(named, shared) if count == max(shared)]
    if len(best) > 1:
        raise Fault(f"both {best[0]} and {best[1]} could be its pair. Remove one, or name its own folder.")
    return best[0]


def _add(annotation: Annotation, name: str, path: str) -> None:
    annotation.pairs = {**(annotation.pairs or {}), name: path}
