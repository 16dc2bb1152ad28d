"""The class list and the splits, for a source of any format."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from shardkit.errors import OptionError, some
from shardkit.fields.kinds import Kind
from shardkit.sources.files.naming import family
from shardkit.sources.files.text import shown
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.sources.values.classes import are_numbers, class_name, given_classes
from shardkit.sources.values.columns import is_missing

_FOLDER_NAME = re.compile(r"[\w-](?:[\w .+=@-]{0,98}[\w-])?")
_MOST_FOLDS = 1000


def arrange(
    source: Source,
    *,
    classes: Any = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    seed: int = 0,
) -> Source:
    if classes is not None:
        source = _renumber(source, given_classes(classes, None))
    if (split or split_by is not None) and any(source.splits.values()):
        source = _divide(source, split, split_by, seed)
    return source


def _renumber(source: Source, names: list[str]) -> Source:
    """Labels are matched by name. Those that have only numbers are positions in the list."""
    notes = list(source.notes)
    position = {class_name(name): number for number, name in enumerate(names)}
    position |= {name: number for number, name in enumerate(names)}
    if are_numbers(source.classes) and not any(are_numbers([name]) for name in names):
        position = {str(number): number for number in range(len(names))}
        if source.classes:
            notes.append("The labels are numbers: 0 is the first name of --classes")
    new = [position.get(name, position.get(class_name(name))) for name in source.classes]
    if len(new) <= len(names) and new == list(range(len(new))):
        return replace(source, classes=names, notes=notes)
    if "mask" in source.fields:
        notes.append("--classes renumbered the labels; masks keep their ids")
    problems = list(source.problems)
    splits: dict[str, Sequence[Sample]] = {}
    for split, samples in source.splits.items():
        splits[split] = kept = list[Sample]()
        for sample in samples:
            values = dict(sample.values)
            old = [*values.get("labels", ()), *([values["label"]] if "label" in values else [])]
            if unknown := [source.classes[number] for number in old if new[number] is None]:
                cause = (
                    f"its class {shown(unknown[0])} is not among the {len(names)} of --classes. Add it there."
                )
                problems.append(
                    Problem(sample.image if isinstance(sample.image, str) else sample.filename, cause)
                )
                continue
            if "label" in values:
                values["label"] = new[values["label"]]
            if "labels" in values:
                values["labels"] = [new[number] for number in values["labels"]]
            kept.append(replace(sample, values=values))
    return replace(source, splits=splits, classes=names, notes=notes, problems=problems)


def _divide(source: Source, shares: Mapping[str, float] | None, column: str | None, seed: int) -> Source:
    """Divide the training split, or the only one, and leave the others as they are."""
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
        parts = _draw(samples, groups, _checked(shares), whole or "train", seed)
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
    usable = (Kind.CLASS, Kind.TEXT, Kind.INT, Kind.FLOAT, Kind.BOOL, Kind.VALUE)
    fields = [name for name, kind in source.fields_of(split).items() if kind in usable and name != "filename"]
    name = next((name for name in (column, column + "_") if name in fields), None)
    if name is None:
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
    """Shuffle each class, then take every nth: each class and the whole are within one of their share."""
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
        # The last of a class stays behind to be trained on, where the others can make up the share.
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
