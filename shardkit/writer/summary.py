"""The `Summary` that a write returns, and the error that lists a source's bad samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardkit.errors import ShardkitError, counted, printable
from shardkit.sources.sample import Problem

_SHOWN = 20
# For each key of Summary.counts: the noun that is counted, and the rest of its line in the report.
COUNTS = {
    "indexed": ("JPEG", "with a seek index"),
    "resized": ("image", "resized"),
    "encoded": ("image", "encoded anew"),
    "rotated": ("image", "turned upright by EXIF orientation"),
    "turned_annotations": ("image", "annotated before that turn, so boxes and masks were turned too"),
    "sixteen_bit": ("image", "in 16-bit grey, with their values kept"),
    "reduced": ("image", "in 16-bit colour, which Pillow reduces to 8 bits"),
    "transparent": ("image", "with transparency, which is dropped: the colours under it show"),
    "extra_bands": ("TIFF", "with further bands, such as infrared, which are dropped"),
    "multi_page": ("TIFF", "with several pages, of which one was taken (see --page)"),
    "no_objects": ("image", "with no annotated objects"),
    "no_mask": ("image", "with no mask, given one of all 255"),
    "outside_masks": ("mask", "left all 0, because its polygons cover no pixel of the image"),
    "clipped_boxes": ("box", "clipped to the image"),
    "dropped_boxes": ("box", "dropped for having no area in the image"),
    "hidden_keypoints": ("keypoint", "given visibility 0 for lying outside the image"),
}


@dataclass(frozen=True, repr=False)
class Summary:
    """What `write` did. Print it for a report.

    Attributes:
        destination: The folder or URL that was written.
        source: A description of the source, with the format that was found.
        samples: The samples written, over all splits.
        shards: The tar files written.
        bytes: Their total size.
        splits: The samples in each split's subfolder. Empty if the dataset has no splits.
        classes: The class names, in the order of their numbers.
        fields: The kind of each field, by its name.
        counts: How often each thing happened, such as "resized" or "clipped_boxes".
        notes: Things about the source that are worth checking.
        skipped: The samples that on_error="skip" left out, each with `where` and `cause`.
        continued: The shards that an earlier, interrupted run had finished.
    """

    destination: str
    source: str
    samples: int
    shards: int
    bytes: int
    splits: dict[str, int]
    classes: list[str]
    fields: dict[str, str]
    counts: dict[str, int]  # every key of COUNTS
    notes: list[str]
    skipped: list[Problem]
    continued: int

    def __repr__(self) -> str:
        lines = [
            f"Wrote {counted(self.samples, 'sample')} in {counted(self.shards, 'shard')} "
            f"({self.bytes / 1e6:,.1f} MB) to {self.destination}",
            f"  source   {self.source}",
            f"  fields   {', '.join(f'{name} ({kind})' for name, kind in self.fields.items())}",
        ]
        if self.classes:
            more = ", ..." if len(self.classes) > 8 else ""
            lines.append(f"  classes  {len(self.classes):,}: {', '.join(self.classes[:8])}{more}")
        if self.splits:
            lines.append(
                f"  splits   {', '.join(f'{name} {count:,}' for name, count in self.splits.items())}"
            )
        if self.continued:
            lines.append(
                f"  Continued after {counted(self.continued, 'shard')} that an earlier run finished."
            )
        for key, (noun, what) in COUNTS.items():
            if self.counts[key]:
                lines.append(f"  {counted(self.counts[key], noun)} {what}")
        lines += [f"  {note}" for note in self.notes]
        if self.skipped:
            lines.append(f"Skipped {len(self.skipped):,}:")
            lines += [f"  {_line(problem)}" for problem in self.skipped]
        return "\n".join(map(printable, lines))


class BadSourceError(ShardkitError):
    """Samples that cannot be written."""


def refusal(problems: Sequence[Problem], *, can_skip: bool = True) -> BadSourceError:
    """The error that lists these problems. `can_skip` says whether --on-error skip would help."""
    lines = [printable(_line(problem)) for problem in problems[:_SHOWN]]
    if len(problems) > _SHOWN:
        lines.append(f"... and {len(problems) - _SHOWN:,} more.")
    if not can_skip:
        return BadSourceError("\n".join(["No sample could be written.", *lines]))
    if len(problems) > 1:
        lines.insert(0, f"The source has {len(problems):,} problems.")
    them = "them" if len(problems) > 1 else "it"
    return BadSourceError(
        "\n".join([*lines, f"Fix or remove {them}, or pass --on-error skip to write the rest."])
    )


def _line(problem: Problem) -> str:
    return f"{problem.where}: {problem.cause.rstrip('.')}."
