"""Reads class folders for `train` beside splits whose labels come from a file, as ImageNet is laid out."""

import re
from collections import defaultdict

from shardkit.errors import ShardkitError, counted
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.naming import family, folders_of, split_of_file, split_of_folder
from shardkit.sources.values.classes import are_numbers, class_name


def add_class_folders(collected: Collected) -> None:
    """Add the training images, if the labels that were read are all of other splits and name their folders."""
    labelled = [annotation for annotation in collected.annotations if annotation.file and annotation.label]
    splits = {family(split_of_folder(folder)) for folder in folders_of(a.image for a in labelled)}
    if not labelled or not collected.matcher.listed or splits & {"train", None}:
        return
    has_own_list = any(family(split_of_file(path)) == "train" for path in collected.matcher.listing.others)
    if collected.only_annotated and (has_own_list or not collected.joins_folders):
        return
    known, members = collected.known_images(), defaultdict(list)
    for image in collected.matcher.listing.images:
        match = re.search(r"(?i)(?:^|/)train[^/]*/(?:images/)?(([^/]+)/.*)", image)
        if match and image not in known:
            members[class_name(match[2])].append(
                Annotation(image, label=class_name(match[2]), filename=match[1])
            )
    classes, labels = sorted(members), {str(annotation.label) for annotation in labelled}
    if classes and are_numbers(labels) and not labels <= members.keys():
        if not all(0 <= int(label) < len(classes) for label in labels):
            raise ShardkitError(
                f"{labelled[0].file}: its labels run from {min(map(int, labels))} to {max(map(int, labels))}, and "
                f"the {len(classes):,} class folders of train count from 0. Put the folders' names in it."
            )
        for annotation in labelled:
            annotation.label = classes[int(str(annotation.label))]
        collected.note(
            f"The labels are numbers: 0 is {classes[0]}, the first of train's folders in sorted order"
        )
    elif labels.isdisjoint(classes):
        return
    collected.annotations += [annotation for name in classes for annotation in members[name]]
    collected.classes = sorted({*classes, *(str(annotation.label) for annotation in labelled)})
    collected.description += f", with {counted(len(classes), 'class folder')} for train"
