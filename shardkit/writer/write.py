"""`shardkit.write`: a source to shards."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardkit.errors import OptionError, SkippedWarning, counted, warn
from shardkit.images.pillow import MAX_PIXELS
from shardkit.native import warn_if_missing
from shardkit.options import one_of, parse_bytes, whole_number
from shardkit.sources.open import read_source
from shardkit.storage import open_folder
from shardkit.writer.destination import Destination
from shardkit.writer.job import survey
from shardkit.writer.options import make_recipe
from shardkit.writer.prepare import encoders
from shardkit.writer.run import Run
from shardkit.writer.summary import Summary
from shardkit.writer.tasks import hire


def write(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    annotations: Any = None,
    format: str | None = None,
    classes: Any = None,
    box_format: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    field_types: Mapping[str, str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    seed: int = 0,
    resize: int | tuple[int, int] | None = None,
    draft: bool = False,
    encoding: str = "keep",
    quality: int | None = None,
    page: int = 0,
    max_pixels: int = MAX_PIXELS,
    shard_size: int | str = "256MB",
    on_error: str = "raise",
    overwrite: bool = False,
    workers: int | None = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Shuffle a source's samples into shards in the folder or URL `dest`, and return a summary.

    The same source and options give the same bytes, and a call that was cut short continues when it is
    made again.

    Args:
        source: A folder of images, a pattern of tars, a DataFrame, a torch dataset or an iterable of dicts.
        annotations: The annotation file, folder or DataFrame, where it is not found by itself.
        format: The annotations' format, where it is not told by itself.
        classes: The class list: names, a text file, or another dataset.
        box_format: "xyxy", "xywh" or "cxcywh", for sources that do not say.
        image_column: The column or key that holds the image.
        label_column: The column or key that holds the class.
        field_types: Types by column or key, such as {"extent": "float"}.
        masks: A folder of mask PNGs.
        split: Shares to set aside, such as {"val": 0.1}. The rest is "train".
        split_by: A column whose values name the splits.
        seed: Decides the order of the samples, and `split`.
        resize: The short side, which never enlarges, or an exact (height, width).
        draft: Let `resize` decode JPEGs at a half, a quarter or an eighth: faster, and nearly the same.
        encoding: "keep", "jpeg", "png", or "raw" for decoded pixels.
        quality: Of the JPEGs that are encoded; 95 unless given.
        page: The page to take from TIFFs; -1 is the last.
        max_pixels: Larger images are refused before they are decoded.
        shard_size: The most bytes in a shard, as a number or as text such as "256MB".
        on_error: "raise", or "skip" to leave bad samples out and list them in the summary.
        overwrite: Replace a dataset that shardkit wrote in `dest`, once the source has been checked.
        workers: Threads; one a core unless given, and 0 for none.
        executor: A `concurrent.futures.Executor` or a Dask client to use in place of threads.
        storage_options: For object stores.
    """
    recipe = make_recipe(resize, encoding, quality, page, draft, max_pixels)
    shard_size, seed = parse_bytes("shard_size", shard_size), whole_number("seed", seed)
    one_of("on_error", on_error, ("raise", "skip"))
    if not isinstance(dest, str | os.PathLike) or not os.fspath(dest):
        raise OptionError(f"dest must be a folder or a URL, not {dest!r}.")
    destination = Destination(open_folder(dest, storage_options), overwrite=overwrite)
    with hire(workers, executor) as crew, tempfile.TemporaryDirectory(prefix="shardkit-") as scratch:
        destination.refuse_if_taken()
        spool = Path(scratch)
        found = read_source(
            source,
            spool,
            destination.folder,
            storage_options,
            annotations=annotations,
            format=format,
            classes=classes,
            box_format=box_format,
            image_column=image_column,
            label_column=label_column,
            field_types=field_types,
            masks=masks,
            split=split,
            split_by=split_by,
            seed=seed,
        )
        destination.refuse_if_inside(found.roots, found.splits)
        if recipe.holds_jpegs:
            warn_if_missing()
        options = {**asdict(recipe), "seed": seed, "shard_size": shard_size, "software": encoders()}
        job = survey(found, options, seed, spool)
        summary = Run(found, job, recipe, crew, destination, shard_size, on_error == "skip").complete()
    if summary.skipped:
        warn(
            f"Skipped {counted(len(summary.skipped), 'bad sample')}; the summary lists them.", SkippedWarning
        )
    return summary
