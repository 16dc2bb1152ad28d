"""Packs a batch's programs for the GPU, in place of running them. What the kernels do not cover runs here."""

from typing import Any

import numpy as np

from shardkit.device.jpeg import pack
from shardkit.images.program import Program
from shardkit.images.source import JpegOriginal, Original, waiting
from shardkit.images.unconverted import Packed, Planned, Unconverted
from shardkit.images.view import View
from shardkit.loader.workers.messages import ON_GPU, PackedView, Placed, Slot
from shardkit.nested import leaves

_LOOKED = "a step needs the pixels"


def pack_sample(image: Any, stored: Original) -> str:
    """Replace the programs of a sample's views. Returns ON_GPU, or why the CPU has to decode or run some."""
    views = waiting(image)
    is_whole = list(views) == [stored] and len(views[stored]) == sum(map(_is_image, leaves(image)))
    route = ON_GPU if is_whole and not stored.was_looked_at else _LOOKED
    for source, group in views.items():
        programs: list[Program] = [view.images for view in group]
        try:
            if isinstance(source, JpegOriginal) and not source.is_decoded:
                photo = pack.pack_jpeg(source.jpeg, source.seek, [program.ops for program in programs])
            else:
                route = "not a baseline JPEG" if route == ON_GPU else route
                if not any(program.is_costly for program in programs):
                    continue
                photo = pack.pack_pixels(source.pixels, [program.ops for program in programs])
        except pack.UncoveredError as error:
            route = str(error) if route == ON_GPU else route
            continue
        for number, view in enumerate(group):
            view.images = PackedView(photo, number, programs[number][2:])
    return route


def _is_image(leaf: Any) -> bool:
    return type(leaf) is Unconverted or getattr(leaf, "ndim", 0) >= 2


def join(images: Any, slot: Slot) -> None:
    """Put the one buffer that the GPU reads in the slot, for a batch's views that are still lists of rows."""
    planned = [
        leaf.images for leaf in leaves(images) if type(leaf) is Unconverted and type(leaf.images) is Planned
    ]
    if not planned:
        return
    packed = Packed(None, None)

    def take(size: int) -> Any:
        where, memory = slot.take(size)
        packed.data = Placed(where, (size,), "uint8", False)
        return memory

    packed.plan = pack.join([[_row(row) for row in view.rows] for view in planned], take)
    for number, view in enumerate(planned):
        view.packed, view.number, view.rows = packed, number, []


def _row(row: Any) -> tuple[Any, int]:
    if type(row) is PackedView:
        return row.photo, row.number
    return pack.pack_pixels(np.ascontiguousarray(row), [(View.whole(*row.shape[:2]),)]), 0
