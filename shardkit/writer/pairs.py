"""Stores a sample's further images upright, each at its multiple of the stored image's size."""

import re
from collections import Counter
from dataclasses import replace

from shardkit.errors import DamageError, counted
from shardkit.fields.move import Frame, fit_ids
from shardkit.fields.pairs import multiple_of, size_fault
from shardkit.images.codecs import NPY_MAGIC, decode, encode_npy, encode_png
from shardkit.images.jpeg import check_markers
from shardkit.images.pillow import open_image, to_array
from shardkit.writer.image import StoredImage, read_frame, store_image
from shardkit.writer.options import ImageOptions

_DEEP, _PLAIN = "16-bit pair ", "8-bit pair "  # Each starts an event, and the pair's name ends it.


def depth_event(name: str, pair: StoredImage) -> str:
    return (_DEEP if pair.sixteen_bit else _PLAIN) + name


def note_on_depths(events: Counter[str]) -> list[str]:
    notes = []
    for name in sorted(event.removeprefix(_DEEP) for event in events if event.startswith(_DEEP)):
        if plain := events[_PLAIN + name]:
            notes.append(
                f'"{name}" is 16-bit grey but in {counted(plain, "sample")}, and no batch can hold both. Save all alike'
            )
        else:
            notes.append(f'"{name}" is 16-bit grey, so it moves as a mask does and keeps its values')
    return notes


def pair_frame(
    name: str, data: bytes, image: Frame, options: ImageOptions, annotated_on: str | None
) -> Frame:
    """The pair's frame, with the turn that it needs. One that has no EXIF turn may need the image's."""
    try:
        own = read_frame(data, options)
    except DamageError as error:
        raise DamageError(f'its pair "{name}" cannot be read: {error}') from None
    frames = {"upright": own}
    if own.orientation == 1 and image.orientation != 1:
        frames["stored"] = own._replace(orientation=image.orientation)
    fitting = {key: frame for key, frame in frames.items() if _times(name, data, frame, image)}
    if not fitting:
        raise DamageError(size_fault(name, own.upright, image.upright))
    if len(fitting) > 1 and annotated_on not in fitting:
        raise DamageError(
            f'EXIF turns it and not its pair "{name}", and their sizes do not tell whether the pair needs that '
            "turn. If it does, pass --annotated-on stored, and if not, --annotated-on upright"
        )
    return fitting.get(annotated_on or "") or fitting.popitem()[1]


def _times(name: str, data: bytes, pair: Frame, image: Frame) -> int:
    """How many times the image's size a pair is stored at, or 0 if it cannot be.

    A depth sensor has fewer pixels than the camera, so a smaller map of the image's shape is enlarged.
    """
    if times := multiple_of(pair.upright, image.upright):
        return times
    (height, width), (high, wide) = pair.upright, image.upright
    if height > high or abs(height * wide - width * high) >= max(high, wide):  # Its sides may be rounded.
        return 0
    is_deep = (
        decode(data, None).itemsize == 2 if data.startswith(NPY_MAGIC) else open_image(data).mode[0] in "IF"
    )
    return int(is_deep or bool(re.search("(?i)depth|disp", name)))


def store_pair(
    name: str, data: bytes, image: StoredImage, options: ImageOptions, annotated_on: str | None
) -> StoredImage:
    frame = pair_frame(name, data, image.frame, options, annotated_on)
    times = _times(name, data, frame, image.frame)
    size = times * image.size[0], times * image.size[1]
    try:
        check_markers(data)
        opened = (
            None
            if data.startswith(NPY_MAGIC)
            else open_image(data, page=options.page, max_pixels=options.max_pixels)
        )
        if not (decode(data, None).itemsize == 2 if opened is None else opened.mode[0] in "IF"):
            return store_image(data, replace(options, resize=size), frame)
        # Values such as depth are neither blended nor compressed with loss.
        values = decode(data, None) if opened is None else to_array(opened, None)
    except DamageError as error:
        raise DamageError(f'its pair "{name}" cannot be read: {error}') from None
    values = fit_ids(values[:, :, 0], frame.orientation, size)[:, :, None]
    extension, data = (
        ("npy", encode_npy(values)) if options.encoding == "raw" else ("png", encode_png(values))
    )
    return StoredImage(extension, data, b"", frame, size, True, [])
