"""Chooses a source's class list, and renumbers its labels for the list that the user gives."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from shardkit.errors import OptionError, some
from shardkit.sources.collected import Collected
from shardkit.sources.files.listing import IMAGE_ENDINGS, ending
from shardkit.sources.files.text import shown
from shardkit.sources.interpret.multi_label import MULTI_HOT
from shardkit.sources.sample import Problem, Sample, Source
from shardkit.sources.values.classes import (
    Label,
    are_numbers,
    class_name,
    class_numbers,
    infer_classes,
    read_class_file,
)


def choose_classes(collected: Collected) -> tuple[list[str], dict[Label, int]]:
    """The classes and each label's number: from the reader, from a class file, or from the labels."""
    good, notes = collected.good(), collected.notes
    labels: set[Label] = {annotation.label for annotation in good if annotation.label is not None}
    labels.update(chain.from_iterable(annotation.labels for annotation in good if annotation.labels))
    if any(a.labels and a.label and set(a.labels) != {a.label} for a in good):
        notes.append("The images' labels and the objects' labels share one class list")
    if collected.classes is not None:
        counts = Counter(collected.classes)
        if repeated := [name for name, count in counts.items() if count > 1]:
            notes.append(f"Classes that share a name are now one: {some(repeated)}")
        return list(counts), class_numbers(labels, list(counts))
    if labels or any(annotation.mask for annotation in good):
        for path in collected.class_files():
            listed = read_class_file(path)
            # A labels.txt may also list images, or give one label for each image.
            if len(set(listed)) < len(listed) or any(ending(n.split()[0]) in IMAGE_ENDINGS for n in listed):
                continue
            numbers = class_numbers(labels, listed)
            if listed and labels <= numbers.keys() and collected.options.classes in (None, listed):
                notes.append(f"Classes from {collected.matcher.relative(path)}")
                return listed, numbers
    return infer_classes(labels, collected.dialect, notes)


def renumber(source: Source, names: list[str]) -> Source:
    """Number the labels by `names`. They are matched by name, or by position if they are all numbers."""
    if names == source.classes:
        return source
    notes = list(source.notes)
    position = {class_name(name): number for number, name in enumerate(names)}
    position |= {name: number for number, name in enumerate(names)}
    if are_numbers(source.classes) and not any(are_numbers([name]) for name in names):
        position = {str(number): number for number in range(len(names))}
        if source.classes:
            notes.append("The labels are numbers: 0 is the first name of --classes")
    new = [position.get(name, position.get(class_name(name))) for name in source.classes]
    for name, count in Counter(names).items():
        # A dataset's list may repeat a name, as ImageNet's does, if it still tells these labels apart.
        if count > 1 and (name in source.classes or set(new) == {None}):
            raise OptionError(f"--classes names {shown(name)} {count} times. Give each class once.")
    if len(new) <= len(names) and new == list(range(len(new))):
        return replace(source, classes=names, notes=notes)
    if MULTI_HOT in source.fields:
        raise OptionError(f'--classes cannot reorder "{MULTI_HOT}". Write the dataset from its source again.')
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
