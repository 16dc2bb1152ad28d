"""Chooses a source's class list, and renumbers its labels for the list that the user gives."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import OptionError, some
from shardkit.fields.kinds import NO_CLASS, Kind
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.text import Fault, shown
from shardkit.sources.interpret.multi_label import MULTI_HOT, UNCERTAIN, label_set
from shardkit.sources.sample import MaskMaker, Sample, Source
from shardkit.sources.values.classes import (
    are_numbers,
    by_position,
    class_name,
    infer_classes,
    read_class_file,
    renames,
)

_BACKGROUND = re.compile(r"(?i)_*(?:background|bg|void|unlabell?ed|none|n/a)_*")
_NUMBER_THEM = 'Put each class\'s number before its name, as in "1 cat".'


def choose_classes(collected: Collected) -> tuple[list[str], dict[str, int]]:
    """The classes and each label's number: from the reader, from a class file, or from the labels."""
    good, classes, numbers = collected.good(), collected.classes, collected.numbers
    used = [[*filter(None, [a.label]), *(a.labels or ()), *label_set(collected, a)] for a in good]
    labels = set[str]().union(*used)
    if any(a.labels and a.label and set(a.labels) != {a.label} for a in good):
        collected.note("The images' labels and the objects' labels share one class list")
    if classes is None:
        has_ids = any(annotation.mask for annotation in good) and not collected.numbered_colours
        if listed := _from_class_file(collected, labels, has_ids):
            (classes, numbers), collected.names_masks = listed, has_ids
        else:
            classes = infer_classes(labels, collected.notes)
    elif numbers is None:
        if repeated := [name for name, count in Counter(classes).items() if count > 1]:
            collected.note(f"Classes that share a name are now one: {some(repeated)}")
        classes = list(dict.fromkeys(classes))
    numbers = numbers or {name: at for at, name in enumerate(classes)}
    for annotation, own in zip(good, used) if not labels <= numbers.keys() else ():
        if unknown := [label for label in own if label not in numbers]:
            collected.reject(
                annotation, f"{shown(unknown[0])} is not one of the {len(classes)} classes. Fix it."
            )
    return classes, numbers


def _from_class_file(
    collected: Collected, labels: set[str], has_ids: bool
) -> tuple[list[str], dict[str, int]] | None:
    given = collected.options.classes
    for path in collected.class_files() if labels or has_ids else ():
        listed = read_class_file(path)
        names = list(listed.values())
        # A labels.txt may also list images, or give one label for each image.
        if (
            not names
            or len(set(names)) < len(names)
            or any(ending(n.split()[0]) in IMAGE_ENDINGS for n in names)
        ):
            continue
        if renames(given, names):
            continue
        if labels <= set(names):
            classes = by_position(listed) if has_ids else names
            numbers = {name: at for at, name in enumerate(classes)}
        elif are_numbers(labels) and not are_numbers(names):
            used, from_one = set(map(int, labels)), dict(enumerate(names, 1))
            if 0 in listed and used == from_one.keys():
                listed = from_one
            elif (
                0 in listed
                and used <= from_one.keys()
                and given is None
                and not _BACKGROUND.fullmatch(names[0])
            ):
                raise OptionError(
                    f"No label is 0, so they may count the classes of {path} from 0 or from 1. {_NUMBER_THEM} "
                    "If they count from 0, you can also pass that file as --classes."
                )
            if not used <= listed.keys():
                continue
            classes, numbers = by_position(listed), {str(number): number for number in listed}
        else:
            continue
        collected.note(f"Classes from {collected.matcher.relative(path)}")
        return classes, numbers
    return None


@dataclass(frozen=True, slots=True)
class _RenumberedMask:
    mask: MaskMaker
    ids: tuple[int | None, ...]  # the new one for each old one

    def __call__(self, height: int, width: int) -> Any:
        old = self.mask(height, width)
        for number in np.unique(old).tolist():
            if number != NO_CLASS and (number >= len(self.ids) or self.ids[number] is None):
                raise Fault(f"its mask has the id {number}, whose class is not in --classes. Add it there")
        table = np.full(max(len(self.ids), NO_CLASS + 1), NO_CLASS, np.uint16)
        table[: len(self.ids)] = [NO_CLASS if number is None else number for number in self.ids]
        return table.astype(np.uint8 if table.max() <= NO_CLASS else np.uint16)[old]


def renumber(source: Source, names: list[str]) -> Source:
    """Number the labels by `names`. They are matched by name, or by position if they are all numbers."""
    if names == source.classes:
        return source
    notes, new = list(source.notes), _new_numbers(source.classes, names)
    if source.classes and are_numbers(source.classes) and not are_numbers(names):
        notes.append("The labels are numbers: 0 is the first name of --classes")
    vectors = [name for name in (MULTI_HOT, UNCERTAIN) if source.fields.get(name) is Kind.TENSOR]
    if new == list(range(len(new))) and (len(new) == len(names) or not vectors):
        return replace(source, classes=names, notes=notes)
    moves_masks = "mask" in source.fields and new != list(range(len(new))) and _names_masks(source)
    if "mask" in source.fields:
        notes.append(
            f"--classes renumbered the labels; masks {'follow' if moves_masks else 'keep their ids'}"
        )

    def number(old: int) -> int:
        if (found := new[old]) is None:
            name = shown(source.classes[old])
            raise Fault(f"its class {name} is not among the {len(names)} of --classes. Add it there.")
        return found

    def renumbered(sample: Sample) -> dict[str, Any]:
        old, values = sample.values, dict[str, Any]()
        if "label" in old:
            values["label"] = number(old["label"])
        if "labels" in old:
            values["labels"] = list(map(number, old["labels"]))
        for name in old.keys() & vectors:
            values[name], present = np.zeros(len(names), "<f4"), np.flatnonzero(old[name]).tolist()
            values[name][list(map(number, present))] = old[name][present]
        if moves_masks and old.get("mask"):
            values["mask"] = _RenumberedMask(old["mask"], tuple(new))
        return values

    changed = replace(
        source, splits=dict(source.splits), classes=names, notes=notes, problems=source.problems[:]
    )
    for split in source.splits:
        changed.change_values(split, renumbered)
    return changed


def _new_numbers(classes: list[str], names: list[str]) -> list[int | None]:
    position = {class_name(name): number for number, name in enumerate(names)}
    position |= {name: number for number, name in enumerate(names)}
    if are_numbers(classes) and all(
        name == str(at) or not are_numbers([name]) for at, name in enumerate(names)
    ):
        position = {str(number): number for number in range(len(names))}
        if classes[-1:] == [str(len(names))] and not are_numbers(names):
            raise OptionError(
                f"The labels run to {len(names)}, and the {len(names)} names of --classes count from 0. "
                f"{_NUMBER_THEM} Or add the class that is missing."
            )
    new = [position.get(name, position.get(class_name(name))) for name in classes]
    for name, count in Counter(names).items():
        # A dataset's list may repeat a name, as ImageNet's does, if it still tells these labels apart.
        if count > 1 and (name in classes or set(new) == {None}):
            raise OptionError(f"--classes names {shown(name)} {count} times. Give each class once.")
    return new


def _names_masks(source: Source) -> bool:
    """Written shards do not record it, so it is known only where the classes can have no other use."""
    if source.names_masks is None and "labels" in source.fields and not are_numbers(source.classes):
        raise OptionError(
            f"--classes would renumber {some(source.classes)}, and the shards do not say whether the masks' ids "
            "stand for those. Write the dataset from its source with --classes."
        )
    return "label" not in source.fields if source.names_masks is None else source.names_masks
