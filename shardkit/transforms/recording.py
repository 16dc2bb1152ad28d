"""What the recorders share: the sample that this thread is transforming, looks, and trails.

A program says how to make an image's pixels. A trail says what one step did to its image, whether or not that was
recorded, so that annotations can follow. Trails are kept only while a sample has annotations.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardkit.images.codecs import MOST_CHANNELS, Pixels
from shardkit.images.program import Program
from shardkit.images.view import Move, Warp

Function = Callable[..., Any]
MovesOf = Callable[..., Sequence[Move] | None]  # takes a call's arguments; None says that they are unknown
# The real function takes more, and has words for the rest.
UNRECORDED = (TypeError, ValueError, OverflowError)


class Change(NamedTuple):
    """One known operation on an image."""

    moves: Sequence[Move]
    again: Function  # does the same to another image
    colours: bool = False  # whether it changes what the image shows. Otherwise it moves or converts it.


Trail = tuple[Change, ...]  # It begins with its step's own `SampleRun.start`.


@dataclass(slots=True)
class SampleRun:
    """One sample's way through a transform."""

    source: Any = None  # of the sample's image
    lazy_tensors: bool = True
    idle_steps: Collection[int] = ()  # the ids of the `ToDtype` steps that must pass a Pillow image by
    step: str = ""
    given: Any = None  # to that step. Recording may start from its pixels, and from nobody else's image.
    # By step: seconds, and whether at the whole image.
    looks: dict[str, list[float]] = field(default_factory=dict)
    # These are set while annotations follow a step.
    start: Change | None = None
    array: tuple[Any, Any, Trail] | None = None  # one of known geometry, a copy of it, and its trail
    shown: tuple[Any, Trail] | None = None  # the pixels that NumPy was last given, and their trail
    hand_over: Function | None = None  # runs an Albumentations pipeline on the annotations too


class _Active(threading.local):
    run: SampleRun | None = None
    # The sample's seed, and the Albumentations pipelines that have been seeded for it. `sample_transform` has this too.
    seeding: tuple[int, list[Any]] | None = None


active = _Active()


@contextlib.contextmanager
def running(run: SampleRun | None) -> Iterator[None]:
    outer, active.run = active.run, run
    try:
        yield
    finally:
        active.run = outer


@contextlib.contextmanager
def untracked(run: SampleRun) -> Iterator[None]:
    start, run.start = run.start, None
    try:
        yield
    finally:
        run.start = start


def look(program: Program, *, asked: bool = True) -> Pixels:
    """Run a program now. Unless a step `asked` for the pixels, that is the recorder's own choice."""
    run, start = active.run, perf_counter()
    with running(None):
        pixels: Pixels = program.source.look(program)
    if run is not None and asked:
        cost = run.looks.setdefault(run.step, [0.0, False])
        cost[0] += perf_counter() - start
        cost[1] |= program.source is run.source and program.ops[0][2:4] == program.source.shape[:2]  # type: ignore[operator]
    return pixels


@functools.singledispatch
def trail_of(image: Any) -> Trail | None:
    """None if the image's geometry is unknown. Arrays cannot hold a trail, so the run keeps the latest one's."""
    run = active.run
    if run is None or run.array is None or image is not run.array[0]:
        return None
    return run.array[2] if np.array_equal(image, run.array[1], equal_nan=True) else None


@functools.singledispatch
def with_trail(image: Any, trail: Trail | None) -> Any:
    """The image, or a stand-in for it, with this trail."""
    if hasattr(image, "ndim") and (run := active.run) is not None:
        run.array = None if trail is None else (image, np.asarray(image).copy(), trail)
    return image


def size_of(image: Any) -> Any:
    """An image's (height, width), or the name of what it is instead."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, np.ndarray) and (image.ndim < 3 or is_channels_last(image)):
        return image.shape[:2]
    return tuple(image.shape[-2:]) if hasattr(image, "shape") else type(image).__name__


def is_channels_last(array: Any) -> bool:
    return array.ndim == 3 and not array.shape[0] <= MOST_CHANNELS < array.shape[2]


def still(*args: Any, **kwargs: Any) -> Sequence[Move]:
    """The moves of a function that has none."""
    return ()


def divert(
    real: Function, record: Function | None, moves_of: MovesOf = still, *, colours: bool = False
) -> Function:
    """A stand-in for a function of an image. Outside a transform it is that function.

    `record` takes the same arguments, and returns the result without making its pixels, or else None.
    """

    def recorded(*args: Any, **kwargs: Any) -> Any:
        if record is not None:
            try:
                if (result := record(*args, **kwargs)) is not None:
                    return result
            except UNRECORDED:
                pass
        return real(*args, **kwargs)

    @functools.wraps(real)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if (run := active.run) is None or not args:
            return real(*args, **kwargs)
        if run.start is None or (trail := trail_of(args[0])) is None:
            return recorded(*args, **kwargs)
        try:
            moves = moves_of(*args, **kwargs)
        except UNRECORDED:
            moves = None
        if moves is None:
            return recorded(*args, **kwargs)
        with untracked(run):
            result = recorded(*args, **kwargs)
        rest = args[1:]
        if moves and (size := size_of(result)) != (foreseen := (moves[-1].out_height, moves[-1].out_width)):
            # A rotation that expands may give a tensor a pixel more or less than it gives a Pillow image.
            down, across = ((old - new) / 2 for old, new in zip(foreseen, size))
            moves = [*moves, Warp(size[0], size[1], (1, 0, across, 0, 1, down))]

        def again(other: Any) -> Any:
            return other if (changed := hook(other, *rest, **kwargs)) is None else changed

        # A function that returns nothing has changed its image.
        marked = with_trail(args[0] if result is None else result, (*trail, Change(moves, again, colours)))
        return None if result is None else marked

    hook.__prepare_scriptable__ = lambda: real  # type: ignore[attr-defined]  # TorchScript compiles this in its place.
    return hook
