"""A sample on its way through a worker, and the groups in which samples take each stage together.

A decode drives the interpreter from the processor's caches. So Python runs for many samples, and then the decoder does.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardkit.errors import DamageError, OptionError
from shardkit.images.render import Piece
from shardkit.images.source import Original
from shardkit.images.view import Moves
from shardkit.shards.format.record import Layout, Record


@dataclass(slots=True)
class InFlight:
    """One sample while it is checked, parsed, spliced and decoded. Each of those fills in more."""

    data: memoryview
    layout: Layout
    checksum: int | None
    draws: list[float]
    seed: int
    number: int  # in the catalog, with its occurrence in the high bits
    part: int
    record: Record = field(init=False)
    size: tuple[int, int] | None = None  # of a plain JPEG; others tell theirs when they are decoded
    is_jpeg: bool = False
    moves: Moves = field(default_factory=list)
    sample: dict[str, Any] = field(init=False)
    source: Original = field(init=False)  # where its programs start
    piece: Piece | None = None  # what is left to decode of a plain JPEG
    # Not the error itself, whose traceback would hold the batch's slot in a cycle.
    refusal: tuple[type[Exception], str] | None = None

    def stored_bytes(self) -> int:
        return len(self.data)

    def pixels(self) -> int:
        return self.size[0] * self.size[1] if self.size else 0

    def take(self) -> dict[str, Any]:
        """Its sample, or the error that it met. The item lasts as long as its group, and must not keep the image."""
        if self.refusal:
            raise self.refusal[0](self.refusal[1])
        sample, self.sample, self.source = self.sample, {}, None  # type: ignore[assignment]
        return sample


def groups(
    items: Iterable[InFlight], size_of: Callable[[InFlight], int], limit: int
) -> Iterator[list[InFlight]]:
    """Each group ends with the item that brings it to the limit."""
    group, held = [], 0
    for item in items:
        group.append(item)
        if (held := held + size_of(item)) >= limit:
            yield group
            group, held = [], 0
    yield group


def each(items: Iterable[InFlight], stage: Callable[[InFlight], None], *, parses: bool = False) -> None:
    """An item that a stage refuses keeps the error for its turn, and skips the later stages."""
    for item in items:
        if item.refusal is None:
            try:
                stage(item)
            except (DamageError, OptionError) as error:
                item.refusal = type(error), str(error)
            except Exception as error:
                if not parses or isinstance(error, MemoryError):
                    raise
                # A library's parser may fail in any way, on this sample alone.
                item.refusal = DamageError, f"it cannot be read ({error!r})"
