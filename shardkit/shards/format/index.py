"""The fixed-width rows that say where samples and blocks lie."""

import numpy as np
import xxhash
from numpy.typing import NDArray

# A sample's range covers its tar headers too; the checksum is XXH3-64 of that range.
SAMPLE_ROW = np.dtype([("offset", "<u8"), ("length", "<u8"), ("checksum", "<u8")])
# A block's checksum is of its sample rows, so the manifest's fingerprint covers every byte.
BLOCK_ROW = np.dtype(
    [("shard", "<u4"), ("count", "<u4"), ("offset", "<u8"), ("length", "<u8"), ("checksum", "<u8")]
)
BLOCK_BYTES = 4 << 20
BLOCKS_NAME = "blocks.index"

Rows = NDArray[np.void]
checksum = xxhash.xxh3_64_intdigest


def index_name(shard_name: str) -> str:
    return shard_name.removesuffix(".tar") + ".index"


def rows_of(block: np.void, data: bytes | bytearray) -> Rows | None:
    """A block's sample rows, if they have its checksum and run in order from its start to its end."""
    _, _, offset, length, expected = block.item()
    rows = np.frombuffer(data, SAMPLE_ROW)
    if checksum(data) != expected or max(rows["offset"].max(), rows["length"].max()) > offset + length:
        return None
    edges = np.stack([rows["offset"], rows["offset"] + rows["length"]], 1).ravel().astype(np.int64)
    return (
        rows if edges[0] == offset and edges[-1] == offset + length and (np.diff(edges) >= 0).all() else None
    )


def cut_blocks(rows: Rows, shard: int) -> Rows:
    """Group one shard's samples into runs of about BLOCK_BYTES."""
    starts, ends = rows["offset"], rows["offset"] + rows["length"]
    blocks, first = [], 0
    while first < len(rows):
        stop = max(first + 1, int(np.searchsorted(ends, starts[first] + np.uint64(BLOCK_BYTES), "right")))
        span = int(ends[stop - 1] - starts[first])
        blocks.append((shard, stop - first, starts[first], span, checksum(rows[first:stop].tobytes())))
        first = stop
    return np.array(blocks, dtype=BLOCK_ROW)
