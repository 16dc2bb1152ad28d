"""The masks of foreign tars, which are kept compressed until a worker needs them. Colours are numbered."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, some
from shardkit.images.codecs import image_size
from shardkit.shards.foreign.members import as_stored_ids, bands_of, decoded_map

_MOST_COLOURS = 255


class TarMask(NamedTuple):
    extension: str
    body: bytes
    size: tuple[int, int] | None
    colours: list[int]  # those of all the masks, by id; empty if they are all greys

    def __call__(self, height: int, width: int) -> NDArray[Any]:
        values = decoded_map(self.extension, self.body)
        if self.colours:
            return np.searchsorted(self.colours, _packed(values)).astype(np.uint8)
        return values if values.dtype == np.uint8 else as_stored_ids(self.extension, values)


class Palette:
    """Black is 0, and the other colours follow in order."""

    def __init__(self) -> None:
        self._colours: list[int] = []
        self._seen, self._has_colour = {0}, False

    def mask(self, extension: str, body: bytes) -> TarMask:
        size = image_size(body, upright=True)
        is_array = extension.endswith("npy")
        if is_array or (size and bands_of(body) == "colour"):
            values = decoded_map(extension, body)
            self._has_colour |= values.ndim == 3
            self._seen.update(np.unique(_packed(values)).tolist())
            return TarMask(extension, body, size, self._colours)
        return TarMask(extension, body, size, [])

    def finish(self) -> list[str]:
        """Call it once every mask has been made. Returns the notes for the summary."""
        if not self._has_colour:
            return []
        if len(self._seen) > _MOST_COLOURS:
            raise ShardkitError(
                f"The masks have {len(self._seen):,} colours, which is too many for class ids. Save them with a "
                "palette and no smoothing, or move them as pictures with --pair NAME=ROLE."
            )
        self._colours += sorted(self._seen)
        listed = (f"{number} is #{colour:06x}" for number, colour in enumerate(self._colours))
        return [f"The masks' colours are numbered: {some(listed, 30)}"]


def _packed(values: NDArray[Any]) -> NDArray[np.int64]:
    wide = values.astype(np.int64)
    return wide * 0x010101 if wide.ndim == 2 else wide @ np.array([1 << 16, 1 << 8, 1])
