"""Finds the other tars of a collection, so that a class name has one number whichever of them are opened."""

from collections.abc import Sequence

from shardkit.errors import DamageError, ShardkitError, some
from shardkit.shards.foreign.contents import Choices, Labels
from shardkit.shards.foreign.index import build, open_index, parse
from shardkit.shards.foreign.tar import BrokenTarError, Tar, concurrency_of
from shardkit.shards.splits import SPLITS, collection_of, other_splits, splits_in
from shardkit.storage.parallel import in_parallel


def labels_beside(tars: Sequence[Tar], member: str, choices: Choices) -> Labels:
    """The labels in this member of the tars that are named as these are, but for numbers and splits."""

    def labels(tar: Tar) -> Labels:
        assert tar.entry is not None
        try:
            index = open_index(tar) if choices == Choices() else parse(tar, build(tar, tar.entry, choices))
        except BrokenTarError:  # Nothing trains on it either.
            return Labels()
        except DamageError:
            raise _unnumbered(tars, f"{tar.describe()} cannot be indexed") from None
        return index.contents.labels.get(member, Labels())

    opened, collections = {tar.describe() for tar in tars}, {collection_of(tar.name) for tar in tars}
    folders = {tar.folder.describe(): tar.folder for tar in tars}
    try:
        folders |= {x.describe(): x for folder in folders.values() for _, x in other_splits(folder)}
        others = [Tar(folder, entry.name, entry) for folder in folders.values() for entry in folder.entries()]
    except ShardkitError:  # A web server cannot be listed, and nor can some buckets.
        named = {SPLITS[word] for tar in tars for word in splits_in("/".join(tar.describe().split("/")[-2:]))}
        if named and not named & {"train", "trainval"}:
            raise _unnumbered(tars, "its folder cannot be listed") from None
        return Labels()
    others = [
        tar for tar in others if collection_of(tar.name) in collections and tar.describe() not in opened
    ]
    return Labels.joined(in_parallel(labels, others, concurrency_of(others) or 1, "Finding classes"))


def _unnumbered(tars: Sequence[Tar], cause: str) -> ShardkitError:
    return ShardkitError(
        f"The labels of {some((tar.describe() for tar in tars), 1)} are names, and may be numbered otherwise in the "
        f"tars beside it: {cause}. Repack them all with one `shardkit write`, or these with --classes FILE."
    )
