"""Which split each annotated image is in, and what becomes of the images that have no annotation."""

from collections import defaultdict

from shardkit.errors import ShardkitError, counted, some
from shardkit.sources.collected import Draft, Entry
from shardkit.sources.files import naming as names
from shardkit.sources.files.naming import family, folder_of, split_of_folder


def place_splits(draft: Draft) -> None:
    if draft.entries and any(entry.split is None for entry in draft.entries):
        _infer(draft)
    _refuse_rivals(draft)
    if draft.finder.listed:
        _add_unannotated(draft)
    splits = {entry.split for entry in draft.entries}
    if len(splits) == 1 and splits != {""} and not _keeps_its_name(draft):
        for entry in draft.entries:
            entry.split = ""


def _infer(draft: Draft) -> None:
    """A folder called `train` is a split only if every image is in some split."""
    files = {file: draft.finder.relative(file) for file in {entry.file for entry in draft.entries}}
    by_name = {file: names.split_of_file(path) for file, path in files.items()}
    by_home = {file: split_of_folder(folder_of(path)) for file, path in files.items()}
    folders = names.folders_of(entry.image for entry in draft.entries)
    top = names.common_folder(folders)
    by_folder = {folder: split_of_folder(folder[len(top) :]) for folder in folders}
    # `test_01.json` describes the image `test_01.jpg`; `test.csv` describes a split.
    lists_many = any(entry.place for entry in draft.entries)

    def divides(splits: dict[str, str | None]) -> bool:
        return None not in splits.values() and len(set(splits.values())) > 1

    if lists_many and divides(by_name):
        by_file = by_name
    elif divides(by_folder):
        for entry in draft.entries:
            entry.split = by_folder[folder_of(entry.image)]
        return
    elif divides(by_home):
        by_file = by_home
    else:
        named = set(by_name.values()) if lists_many else set()
        by_file = dict.fromkeys(files, split_of_folder(top) or (len(named) == 1 and named.pop()) or "")
    for entry in draft.entries:
        entry.split = by_file[entry.file]


def _refuse_rivals(draft: Draft) -> None:
    """Two files that each describe the same image are two readings of the source."""
    if len({entry.file for entry in draft.entries}) < 2:
        return
    seen: dict[tuple[str | None, str], Entry] = {}
    for entry in draft.entries:
        first = seen.setdefault((entry.split, entry.image), entry)
        if first.file == entry.file:
            continue
        if not entry.place and folder_of(first.file) == folder_of(entry.file):
            draft.reject(
                entry, f"{first.file} describes {entry.image} too. Remove one, or fix its file name."
            )
            continue
        raise ShardkitError(
            f"{first.file} and {entry.file} both describe {entry.image}. Pass --annotations with the "
            f"{'one' if entry.place else 'folder'} to read."
        )


def _add_unannotated(draft: Draft) -> None:
    """A test or validation folder with no annotations is still wanted. Stray images are not."""
    known = draft.accounted.union(entry.image for entry in draft.entries)
    annotated = set(map(family, {entry.split for entry in draft.entries}))
    annotated |= {family(split_of_folder(folder)) for folder in names.folders_of(known)} - {None}
    by_split = defaultdict(list)
    for image in draft.finder.listing.images:
        if image not in known:
            folder = folder_of(image)
            split = None if names.in_mask_folder(folder) else split_of_folder(folder)
            wanted = family(split) not in {*annotated, "train"} and "" not in annotated
            by_split[
                split if wanted and draft.entries and not draft.options.has_annotations else None
            ].append(image)
    if stray := by_split.pop(None, None):
        note = f"Left out {counted(len(stray), 'image')} with no annotation: {some(stray)}"
        if masks := next(
            (folder_of(image) for image in stray if names.in_mask_folder(folder_of(image))), None
        ):
            note += f" (if {masks} holds masks, pass it as --masks)"
        draft.notes.append(note)
    for split, images in by_split.items():
        draft.entries += [Entry(image, split=split) for image in images]
        draft.notes.append(f"{split}: {counted(len(images), 'image')} with no annotation, written without")


def _keeps_its_name(draft: Draft) -> bool:
    """A lone `test/` becomes DEST/test, and a lone `train2017/` or `train.csv` becomes DEST."""
    if draft.options.has_annotations:
        return False
    top = names.common_folder(names.folders_of(entry.image for entry in draft.entries))
    return draft.entries[0].split in top.lower().split("/")
