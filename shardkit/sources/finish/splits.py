"""Puts each image in a split: the one that its folder or file names, or the one that --split draws."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from shardkit.errors import OptionError, ShardkitError, some
from shardkit.fields.kinds import Kind
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files import naming
from shardkit.sources.files.naming import family, folder_of, spelled
from shardkit.sources.files.text import shown
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.classes import class_name
from shardkit.sources.values.columns import is_missing

_FOLDER_NAME = re.compile(r"[\w-](?:[\w .+=@-]{0,98}[\w-])?")
_MOST_FOLDS = 1000


def find_splits(collected: Collected) -> None:
    images = [annotation.image for annotation in collected.annotations]
    listed = collected.matcher.listed
    split_of = naming.SplitNames(naming.folders_of(images).union(listed.folders if listed else ())).of
    if any(annotation.split is None for annotation in collected.annotations):
        _infer_splits(collected, split_of)
    _refuse_double_annotations(collected)
    if collected.matcher.listed:
        _add_unannotated(collected, split_of)
    splits = {annotation.split for annotation in collected.annotations}
    if len(splits) == 1 and splits != {""} and not _keeps_its_name(collected):
        for annotation in collected.annotations:
            annotation.split = ""


def _infer_splits(collected: Collected, split_of: Callable[[str], str | None]) -> None:
    """Take splits from the names of files or folders, but only if that puts every image in one."""
    files = {file: collected.matcher.relative(file) for file in {a.file for a in collected.annotations}}
    by_file_name = {file: naming.split_of_file(path) for file, path in files.items()}
    by_file_folder = {file: split_of(folder_of(path)) for file, path in files.items()}
    folders = naming.folders_of(annotation.image for annotation in collected.annotations)
    top = naming.common_folder(folders)
    by_image_folder = {folder: split_of(folder[len(top) :]) for folder in folders}
    # `test_01.json` describes the image `test_01.jpg`; `test.csv` describes a split.
    lists_many = any(annotation.where for annotation in collected.annotations)

    def divides(splits: dict[str, str | None]) -> bool:
        return None not in splits.values() and len(set(splits.values())) > 1

    if lists_many and divides(by_file_name):
        by_file = by_file_name
    elif divides(by_image_folder):
        for annotation in collected.annotations:
            annotation.split = by_image_folder[folder_of(annotation.image)]
        return
    elif divides(by_file_folder):
        by_file = by_file_folder
    else:
        for splits in (by_image_folder, by_file_name if lists_many else {}, by_file_folder):
            if len(set(map(family, splits.values())) - {None}) > 1 and not collected.only_annotated:
                bare = sorted(path or "the top folder" for path, split in splits.items() if split is None)
                raise ShardkitError(
                    f"in {collected.matcher.top}, {some(sorted(filter(splits.get, splits)))} are splits, and "
                    f"{some(bare)} is in none. Move it into one or away, or pass --annotations with one file."
                )
        named = set(by_file_name.values()) if lists_many else set()
        by_file = dict.fromkeys(files, split_of(top) or (len(named) == 1 and named.pop()) or "")
    for annotation in collected.annotations:
        annotation.split = by_file[annotation.file]


def _refuse_double_annotations(collected: Collected) -> None:
    """Refuse two files that describe one image, since either could be the one that is meant."""
    if len({annotation.file for annotation in collected.annotations}) < 2:
        return
    seen: dict[tuple[str | None, str], Annotation] = {}
    for annotation in collected.annotations:
        first = seen.setdefault((annotation.split, annotation.image), annotation)
        if first.file == annotation.file:
            continue
        if not annotation.where and folder_of(first.file) == folder_of(annotation.file):
            collected.reject(
                annotation,
                f"{first.file} describes {annotation.image} too. Remove one, or fix its file name.",
            )
            continue
        raise ShardkitError(
            f"{first.file} and {annotation.file} both describe {annotation.image}. Pass --annotations with the "
            f"{'one' if annotation.where else 'folder'} to read."
        )


def _add_unannotated(collected: Collected, split_of: Callable[[str], str | None]) -> None:
    """Add a test or validation folder that has no annotations, and leave other such images out."""
    known = collected.known_images()
    annotated = set(map(family, {annotation.split for annotation in collected.annotations}))
    annotated |= {family(split_of(folder)) for folder in naming.folders_of(known)} - {None}
    may_add = collected.annotations and "" not in annotated and not collected.only_annotated
    by_split = defaultdict(list)
    for image in collected.matcher.listing.images:
        if image not in known:
            split = None if naming.in_mask_folder(folder_of(image)) else split_of(folder_of(image))
            by_split[split if may_add and family(split) not in {*annotated, "train"} else None].append(image)
    stray = by_split.pop(None, [])
    masks = next(filter(naming.in_mask_folder, map(folder_of, stray)), None)
    collected.leave_out(
        stray, "with no annotation", f" (if {masks} holds masks, pass it as --masks)" if masks else ""
    )
    for split, images in by_split.items():
        collected.add_unannotated(images, str(split))


def _keeps_its_name(collected: Collected) -> bool:
    """Whether the only split gets a folder: `test/` becomes DEST/test, but `train2017/` becomes DEST."""
    if collected.only_annotated:
        return False
    top = naming.common_folder(naming.folders_of(annotation.image for annotation in collected.annotations))
    return collected.annotations[0].split in top.lower().split("/")


def divide(source: Source, options: SourceOptions) -> Source:
    """Divide the training split, or the only one, and leave the others as they are."""
    shares, column = options.split, options.split_by
    whole = next(iter(source.splits)) if len(source.splits) == 1 else None
    whole = next((name for name in source.splits if family(name) == "train"), whole)
    if whole is None:
        raise OptionError(
            f"the source has the splits {some(source.splits)} and no train split to divide. "
            "Give the folder of the one to divide as the source."
        )
    samples = list(source.splits[whole])
    groups = None if column is None else _groups(source, whole, samples, column)
    if shares:
        parts = _draw(samples, groups, _checked(shares), whole or "train", options.seed)
    else:
        parts = _folds(samples, groups or [], column)
    others = {name: samples for name, samples in source.splits.items() if name != whole}
    if taken := [name for name in parts if name.lower() in others]:
        raise OptionError(f"the source already has a {taken[0]} split. Choose another name, or drop --split.")
    absent = {name: source.absent.get(name, set()) for name in others}
    absent |= {name: source.absent.get(whole, set()) for name in parts}
    return replace(source, splits={**parts, **others}, absent=absent)


def _checked(shares: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(shares, Mapping):
        raise OptionError(f'split must be a mapping such as {{"val": 0.1}}, not {shown(shares)}.')
    for name, share in shares.items():
        if not isinstance(name, str) or not _FOLDER_NAME.fullmatch(name):
            raise OptionError(f"--split: {shown(name)} cannot be a folder's name. Use one such as val.")
        if not isinstance(share, int | float) or not 0 < share < 1:
            raise OptionError(
                f"--split {name}={share}: the share must lie between 0 and 1, as in {name}=0.1."
            )
    total = sum(shares.values())
    if "train" in shares and not math.isclose(total, 1):
        raise OptionError(
            f"--split: the shares add up to {total:g}, not 1. Leave train out: it gets the rest."
        )
    if "train" not in shares and total > 1 - 1e-9:
        raise OptionError(f"--split: the shares add up to {total:g} and leave nothing for train. Lower them.")
    return {name: share for name, share in sorted(shares.items()) if name != "train"}


def _groups(source: Source, split: str, samples: list[Sample], column: str) -> list[str]:
    """Each sample's value in the column of --split-by, as text."""
    usable = (Kind.CLASS, Kind.TEXT, Kind.INT, Kind.FLOAT, Kind.BOOL, Kind.VALUE)
    fields = [name for name, kind in source.fields_of(split).items() if kind in usable and name != "filename"]
    if (name := spelled(column, fields)) not in fields:
        raise OptionError(f"--split-by {column}: no such column. There are: {some(fields, 20) or 'none'}.")
    values: list[Any] = [sample.values.get(name) for sample in samples]
    for sample, value in zip(samples, values):
        if is_missing(value):
            raise OptionError(f"--split-by {column}: {sample.filename} has no value there. Fill it in.")
    return [source.classes[value] if name == "label" else class_name(value) for value in values]


def _folds(samples: list[Sample], groups: list[str], column: str | None) -> dict[str, Sequence[Sample]]:
    folds = defaultdict(list)
    for sample, group in zip(samples, groups):
        folds[group].append(sample)
    if len(folds) > _MOST_FOLDS:
        raise OptionError(
            f"--split-by {column} would make {len(folds):,} folds, and the limit is {_MOST_FOLDS:,}. "
            "Add --split val=0.1 to make two splits that share no value."
        )
    spellings = Counter(name.casefold() for name in folds)
    for name in folds:
        if not _FOLDER_NAME.fullmatch(name) or spellings[name.casefold()] > 1:
            raise OptionError(
                f"--split-by {column}: the value {shown(name)} cannot name a folder of its own. Change it."
            )
    return dict(sorted(folds.items()))


def _draw(
    samples: list[Sample], groups: list[str] | None, shares: dict[str, float], rest: str, seed: int
) -> dict[str, Sequence[Sample]]:
    """Shuffle each class and take every nth, so that each class and the whole are within one of their share."""
    if rest in shares:
        rest = "train"
    units: dict[Hashable, list[int]] = defaultdict(list)  # samples that must stay together
    for at, sample in enumerate(samples):
        units[groups[at] if groups else sample.image if isinstance(sample.image, str) else at].append(at)
    frequency = Counter(label for sample in samples for label in sample.values.get("labels", ()))

    def order(members: list[int]) -> tuple[int, int]:
        first = samples[members[0]]
        rarest = min(first.values.get("labels", ()), key=lambda label: (frequency[label], label), default=-1)
        name = groups[members[0]] if groups else first.filename or members[0]
        draw = xxhash.xxh3_64_intdigest(f"{seed}/split/{name}".encode(errors="replace"))
        return first.values.get("label", rarest), draw

    pool = sorted((order(members), members) for members in units.values())
    sizes = Counter(stratum for (stratum, _), _ in pool)
    chosen = [rest] * len(samples)
    for name, share in shares.items():
        # Leave a class's last sample in the training split, if the other classes can fill the share.
        wanted = max(1, round(share * len(units)))
        open_to = [unit for unit in pool if sizes[unit[0][0]] > 1]
        open_to = open_to if len(open_to) >= 2 * wanted else pool
        if wanted >= len(pool):
            what = "values of --split-by" if groups else "images"
            raise OptionError(f"--split {name}={share}: {len(units)} {what} are too few to divide.")
        for step in range(wanted):
            (stratum, _), members = open_to[(2 * step + 1) * len(open_to) // (2 * wanted)]
            sizes[stratum] -= 1
            for at in members:
                chosen[at] = name
        pool = [unit for unit in pool if chosen[unit[1][0]] == rest]
    return {name: [s for s, to in zip(samples, chosen) if to == name] for name in (rest, *shares)}
