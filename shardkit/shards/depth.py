"""The value that is white in a part's 16-bit images."""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping

import numpy as np

from shardkit.errors import DamageError
from shardkit.images.depth import SAMPLE_SIZE, measure_white
from shardkit.images.pillow import WHITE
from shardkit.shards.catalog import Catalog, read_block
from shardkit.shards.format.part import Part

_MEASURED: MutableMapping[Part, int] = weakref.WeakKeyDictionary()


def white_of(part: Part) -> int:
    """As its manifest records it, or else by a sample of its images, which is the same in every process."""
    if part.images.white or (part.images.encodings and not part.images.sixteen_bit):
        return part.images.white or WHITE
    if part not in _MEASURED:
        _MEASURED[part] = measure_white(_spread(part), part.name)
    return _MEASURED[part]


def _spread(part: Part) -> Iterator[memoryview]:
    alone = Catalog([part])
    for sample in range(0, alone.samples, alone.samples // SAMPLE_SIZE + 1):
        _, block, member = alone.locate(sample)
        with contextlib.suppress(DamageError):
            ((data, _),) = read_block(part, block, np.array([member]))
            yield part.layout.parse(data, ()).image
