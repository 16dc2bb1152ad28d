"""Which split each annotated image is in, and what becomes of the images that have no annotation."""

from collections import defaultdict

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files import naming
from shardkit.sources.files.naming import family, folder_of, split_of_folder


def find_splits(collected: Collected) -> None:
    if collected.annotations and any(annotation.split is None for annotation in collected.annotations):
        _infer(collected)
    _refuse_rivals(collected)
    if collected.matcher.listed:
        _add_unannotated(collected)
    splits = {annotation.split for annotation in collected.annotations}
    if len(splits) == 1 and splits != {""} and not _keeps_its_name(collected):
        for annotation in collected.annotations:
            annotation.split = ""


def _infer(collected: Collected) -> None:
    """A folder called `train` is a split only if every image is in some split."""
    files = {
        file: collected.matcher.relative(file)
        for file in {annotation.file for annotation in collected.annotations}
    }
    by_name = {file: naming.split_of_file(path) for file, path in files.items()}
    by_home = {file: split_of_folder(folder_of(path)) for file, path in files.items()}
    folders = naming.folders_of(annotation.image for annotation in collected.annotations)
    top = naming.common_folder(folders)
    by_folder = {folder: split_of_folder(folder[len(top) :]) for folder in folders}
    # `test_01.json` describes the image `test_01.jpg`; `test.csv` describes a split.
    lists_many = any(annotation.where for annotation in collected.annotations)

    def divides(splits: dict[str, str | None]) -> bool:
        return None not in splits.values() and len(set(splits.values())) > 1

    if lists_many and divides(by_name):
        by_file = by_name
    elif divides(by_folder):
        for annotation in collected.annotations:
            annotation.split = by_folder[folder_of(annotation.image)]
        return
    elif divides(by_home):
        by_file = by_home
    else:
        named = set(by_name.values()) if lists_many else set()
        by_file = dict.fromkeys(files, split_of_folder(top) or (len(named) == 1 and named.pop()) or "")
    for annotation in collected.annotations:
        annotation.split = by_file[annotation.file]


def _refuse_rivals(collected: Collected) -> None:
    """Two files that each describe the same image are two readings of the source."""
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


def _add_unannotated(collected: Collected) -> None:
    """A test or validation folder with no annotations is still wanted. Stray images are not."""
    known = collected.accounted.union(annotation.image for annotation in collected.annotations)
    annotated = set(map(family, {annotation.split for annotation in collected.annotations}))
    annotated |= {family(split_of_folder(folder)) for folder in naming.folders_of(known)} - {None}
    by_split = defaultdict(list)
    for image in collected.matcher.listing.images:
        if image not in known:
            folder = folder_of(image)
            split = None if naming.in_mask_folder(folder) else split_of_folder(folder)
            wanted = family(split) not in {*annotated, "train"} and "" not in annotated
            by_split[
                split if wanted and collected.annotations and not collected.options.has_annotations else None
            ].append(image)
    if stray := by_split.pop(None, None):
        note = f"Left out {counted(len(stray), 'image')} with no annotation: {some(stray)}"
        if masks := next(
            (folder_of(image) for image in stray if naming.in_mask_folder(folder_of(image))), None
        ):
            note += f" (if {masks} holds masks, pass it as --masks)"
        collected.notes.append(note)
    for split, images in by_split.items():
        collected.annotations += [Annotation(image, split=split) for image in images]
        collected.notes.append(
            f"{split}: {counted(len(images), 'image')} with no annotation, written without"
        )


def _keeps_its_name(collected: Collected) -> bool:
    """A lone `test/` becomes DEST/test, and a lone `train2017/` or `train.csv` becomes DEST."""
    if collected.options.has_annotations:
        return False
    top = naming.common_folder(naming.folders_of(annotation.image for annotation in collected.annotations))
    return collected.annotations[0].split in top.lower().split("/")
