"""Turns each sample into its tar members. This runs in a thread, a process or on another machine."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import PIL

import shardkit
from shardkit import native
from shardkit.errors import DamageError, ShardkitError
from shardkit.fields.kinds import Kind
from shardkit.fields.legend import Flip
from shardkit.fields.move import Frame
from shardkit.images.jpeg import JPEG_LIBRARY, unrotated_size
from shardkit.images.settings import PillowSettings
from shardkit.shards.format.columns import ORIGINS, to_cell, to_cells
from shardkit.shards.format.kept import with_kept
from shardkit.shards.format.record import MAX_MEMBER, pair_members, to_members
from shardkit.sources.files.tar_masks import TarMask
from shardkit.sources.sample import FileRange, Problem, Sample, StoredMask, read_image
from shardkit.writer.annotations import draw_masks, fit_annotations
from shardkit.writer.image import StoredImage, read_frame, store_image
from shardkit.writer.options import ImageOptions
from shardkit.writer.pairs import depth_event, pair_frame, store_pair

Result = TypeVar("Result")
_HEAD_BYTES = 32 << 10


class Prepared(NamedTuple):
    members: dict[str, bytes]  # by extension, the image first
    size: tuple[int, int]
    classes: list[int]  # the image's, or else its objects'
    events: Counter[str]
    cells: dict[str, bytes]  # its entry in each column
    brightest: int  # of its 16-bit values


class Item(NamedTuple):
    sample: Sample
    length: int | None  # of the image when the write began; None if it could not be found


def encoders() -> str:
    """The software that the stored bytes depend on, besides the source and the options."""
    built = "with" if native.BUILT else "without"
    return (
        f"shardkit {shardkit.__version__} {built} its C extension, Pillow {PIL.__version__}, {JPEG_LIBRARY}"
    )


@dataclass(frozen=True)
class Preparer:
    options: ImageOptions
    fields: Mapping[str, Kind]
    encoders: str
    annotated_on: str | None = None  # the frame, for images whose sizes do not show it
    flip: Flip = None
    pillow: PillowSettings = field(default_factory=PillowSettings)

    def prepare(self, items: list[Item]) -> list[Prepared | Problem]:
        if encoders() != self.encoders:
            raise ShardkitError(
                f"A worker has {encoders()}, and the writer has {self.encoders}. They would write different "
                "bytes: install the same versions everywhere."
            )
        return [_attempt(self._prepared, item) for item in items]

    def check_annotations(self, items: list[Item]) -> list[Problem | str | None]:
        """Check that each sample's masks and stated size fit the size in its image's header.

        A sample that fits gives the frame that its sizes show, if they show one.
        """
        return list(map(self._check, items))

    def dry_run(self, items: list[Item]) -> list[Problem | None]:
        return [result if isinstance(result, Problem) else None for result in self.prepare(items)]

    def _check(self, item: Item) -> Problem | str | None:
        sample, pairs = item.sample, pair_members(self.fields)
        if sample.redrawn or _is_written(sample.image):
            return None
        if sample.stated_size is not None or sample.relative_boxes:
            # Checking the stated size is enough: polygons fit any size, and run lengths fit the stated one.
            sample = replace(sample, values={**sample.values, "masks": None})
        has_masks = any(sample.values.get(name) is not None for name in ("mask", "masks"))
        if not (sample.stated_size or has_masks or pairs):
            return None

        def fit(sample: Sample, frame: Frame) -> str | None:
            for name in pairs:  # Which frame they lie in is settled later, and either will do here.
                pair_frame(name, _read_pair(sample, name), frame, self.options, "upright")
            return draw_masks(sample, frame)[1]

        with contextlib.suppress(OSError, ShardkitError):  # The full read below says what is wrong.
            if size := unrotated_size(read_image(sample.image, _HEAD_BYTES)):
                return fit(sample, Frame(*size, 1))
        return _attempt(lambda s, data: fit(s, read_frame(data, self.options)), item._replace(sample=sample))

    def _prepared(self, sample: Sample, data: bytes) -> Prepared:
        stored = store_image(data, self.options, seek=_read_seek(sample.image))
        events = Counter(stored.events)
        if stored.sixteen_bit:
            events["sixteen_bit"] = 1
        is_unmoved = stored.frame == (*stored.size, 1)
        mask = sample.values.get("mask")
        copied = {"mask.png": mask.png} if is_unmoved and isinstance(mask, StoredMask) else {}
        fields = {name: kind for name, kind in self.fields.items() if not (copied and name == "mask")}
        values = self._fitted(sample, fields, stored, events)
        pairs = {}
        for name, start in pair_members(self.fields).items():
            given = _read_pair(sample, name)
            if is_unmoved and _is_written(sample.values[name]) and self.options.encoding == "keep":
                whole = replace(self.options, resize=None)
                pairs[start] = store_image(given, whole, seek=_read_seek(sample.values[name]))
            else:
                pairs[start] = store_pair(name, given, stored, self.options, self.annotated_on)
            events[depth_event(name, pairs[start])] += 1
        if any(len(image.data) > MAX_MEMBER for image in (stored, *pairs.values())):
            raise DamageError(
                f"it takes more than the {MAX_MEMBER:,} bytes that a tar member holds. Use --resize"
            )
        members = {stored.extension: stored.data}
        values = {**values, "filename": _as_text(sample.filename)}
        try:
            members |= to_members(fields, values) | copied
        except (OverflowError, UnicodeError, TypeError, ValueError) as error:
            raise DamageError(f"one of its values cannot be stored ({error}). Change the value") from None
        if self.options.holds_jpegs:
            members["seek"] = stored.seek
        for start, pair in pairs.items():
            members[f"{start}.{pair.extension}"] = pair.data
            if self.options.holds_jpegs:
                members[f"{start}.seek"] = pair.seek
        if sample.members is not None:
            redrawn = () if isinstance(mask, StoredMask | TarMask) else ("mask",)
            changed = redrawn if is_unmoved else self.fields
            members = with_kept(members, sample.members, sample.member_names or {}, self.fields, changed)
        classes = [values["label"]] if "label" in self.fields else values.get("labels") or []
        cells = to_cells(fields, values, stored.size)
        cells[ORIGINS] = to_cell(sample.origin or (None if is_unmoved else stored.frame))
        return Prepared(members, stored.size, classes, events, cells, stored.brightest)

    def _fitted(
        self, sample: Sample, fields: Mapping[str, Kind], stored: StoredImage, events: Counter[str]
    ) -> dict[str, Any]:
        """The sample's values, with its boxes and masks moved onto the stored image."""
        parts = [(sample, fields, stored.frame, self.annotated_on)]
        if sample.redrawn:
            names, frame = sample.redrawn
            new = replace(sample, values={name: sample.values[name] for name in names}, stated_size=frame[:2])
            old = {name: value for name, value in sample.values.items() if name not in names}
            rest = {name: kind for name, kind in fields.items() if name not in names}
            parts = [
                (replace(sample, values=old, relative_boxes=False), rest, stored.frame, None),
                (new, {name: fields[name] for name in names}, frame, "stored"),
            ]
        values = dict(sample.values)
        for part, kinds, frame, annotated_on in parts:
            if "boxes" in kinds or "mask" in kinds:
                if "mask" not in kinds:
                    part = replace(part, values=part.values | {"mask": None})
                fitted = fit_annotations(part, kinds, frame, stored.size, events, annotated_on, self.flip)
                values |= {name: fitted[name] for name in kinds if name in fitted}
        return values


def _is_written(image: Any) -> bool:
    return isinstance(image, FileRange) and image.seek is not None


def _read_seek(image: Any) -> bytes | None:
    return read_image(FileRange(image.path, *image.seek)) if _is_written(image) else None


def _read_pair(sample: Sample, name: str) -> bytes:
    try:
        return read_image(sample.values[name])
    except OSError as error:
        raise DamageError(f'its pair "{name}", {error.filename}, cannot be read ({error.strerror})') from None


def _attempt(step: Callable[[Sample, bytes], Result], item: Item) -> Result | Problem:
    data = _read(item)
    if isinstance(data, Problem):
        return data
    try:
        return step(item.sample, data)
    except ShardkitError as error:
        return Problem(_where(item.sample), str(error))
    except MemoryError:
        raise ShardkitError(f"Ran out of memory on {_where(item.sample)}. Try fewer --workers.") from None


def _read(item: Item) -> bytes | Problem:
    """The image's bytes. A file that has changed since the write began is an error, never a skip."""
    where = _where(item.sample)
    try:
        data = read_image(item.sample.image)
    except OSError as error:
        if item.length is None or isinstance(error, PermissionError | IsADirectoryError):
            return Problem(where, f"it cannot be read ({error.strerror})")
        raise ShardkitError(
            f"Cannot read {where}: {error.strerror}. The source must stay as it is during a write, and "
            "workers on other machines must find it at the same path."
        ) from None
    if len(data) != item.length:
        raise ShardkitError(f"{where} changed during the write. Write again once the source is still.")
    return data


def _where(sample: Sample) -> str:
    return sample.image if isinstance(sample.image, str) else sample.filename


def _as_text(name: str) -> str:
    """A name that is not UTF-8 on disk keeps its odd bytes as escapes."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")
