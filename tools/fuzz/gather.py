"""Fuzz targets for the copies through lookups, and the scan of raw samples that feeds them.

Each returns whether its input was accepted, and raises on a finding.
"""

import numpy as np

from shardkit import native
from shardkit.fields.kinds import Kind
from shardkit.shards.format.record import NativeLayout, pack
from tools.fuzz.mutate import integer

_REFUSALS = (ValueError, TypeError, OverflowError, MemoryError)


def targets():
    return {"gather": _gather, "runs": _runs, "scan": _scan} if native.BUILT else {}


def _gather(rng):
    count, height, width, pixel = (rng.randint(1, most) for most in (3, 9, 40, 6))
    size = height * width * pixel
    source, fill = (np.frombuffer(rng.randbytes(n), np.uint8).copy() for n in (size + 9, pixel))
    starts = np.array([_odd(rng, rng.randrange(10)) for _ in range(count)], np.int64)
    rows, columns = _lookups(rng, count, height), _lookups(rng, count, width)
    out = np.empty((count, rows.shape[1], columns.shape[1], pixel), np.uint8)
    arguments = [source, starts, (_odd(rng, height), _odd(rng, width)), rows, columns, fill, out]
    if not _accepts(rng, native.gather, arguments):
        return False
    if arguments[2] == (height, width):
        for start, ys, xs, result in zip(starts, rows, columns, out):
            image = source[start : start + size].reshape(height, width, pixel)
            assert np.array_equal(result, _expected(image, ys, xs, fill)), "wrong pixels"
    return True


def _runs(rng):
    height, width, fill = rng.randint(1, 30), rng.randint(1, 30), rng.randrange(256)
    ends = sorted(rng.randint(0, height * width) for _ in range(rng.choice((0, 1, 5, 300))))
    runs = np.diff([0, *ends, height * width])
    at = rng.randrange(len(runs))
    runs[at] = _odd(rng, int(runs[at]), odds=0.2)
    (rows,), (columns,) = _lookups(rng, 1, height), _lookups(rng, 1, width)
    out = np.empty((len(rows), len(columns)), np.uint8)
    arguments = [runs, (_odd(rng, height, 1 << 20), _odd(rng, width, 1 << 20)), rows, columns, fill, out]
    if not _accepts(rng, native.render_runs, arguments):
        return False
    mask = np.repeat(np.arange(len(runs)) % 2, runs).reshape(arguments[1][::-1]).T
    assert np.array_equal(out, _expected(mask, rows, columns, fill)), "wrong pixels"
    return True


def _scan(rng):
    """Whatever the scan accepts, the parser of single samples must read the same."""
    header, size = rng.randbytes(rng.randint(1, 20)), rng.choice((0, 1, 492, 600))
    label = rng.choice((b"7", b"0", b"", b"-3", b"1_0", b"9" * 18, b"9" * 19, b"%d" % rng.randrange(1000)))
    members = {"npy": header + rng.randbytes(size), "cls": label, rng.choice(("mp", "txt", "cls1")): b"12"}
    data = bytearray(pack("0" * rng.choice((0, 9, 9, 9, 28, 31, 40)), members))
    for _ in range(rng.choice((0, 1, 1, 3))):
        at = rng.randrange(0, len(data), 512) + rng.choice((rng.randrange(34), rng.randrange(122, 137)))
        data[at] = rng.choice(b"\0 .0178_x\xff")
    data = np.frombuffer(data[: rng.choice((None, None, None, rng.randrange(len(data))))], np.uint8).copy()
    ranges, out = np.array([_odd(rng, 0), _odd(rng, len(data))], np.int64), np.empty(2, np.int64)
    arguments = [data, ranges, np.frombuffer(header, np.uint8), _odd(rng, len(header) + size), out]
    if not _accepts(rng, native.scan_raw, arguments):
        return False
    (offset, length), (start, label) = ranges.tolist(), out.tolist()
    layout = NativeLayout({"image": Kind.IMAGE, "label": Kind.CLASS})
    record = layout.parse(data.data[offset : offset + length], ["label"] * (label >= 0))
    assert record.image == header + data[start : start + arguments[3] - len(header)].tobytes(), "wrong pixels"
    assert record.values.get("label", -1) == label, "wrong label"
    return True


def _accepts(rng, function, arguments):
    """Sometimes tries a call with one buffer spoiled, which may do anything but leave its buffers."""
    spoils = rng.random() < 0.2
    if spoils:
        arrays = [i for i, value in enumerate(arguments) if isinstance(value, np.ndarray)]
        at = rng.choice(arrays)
        data = arguments[at].ravel().view(np.uint8)
        arguments[at] = rng.choice((data[1:], data[:0], data[:-4].copy(), arguments[rng.choice(arrays)]))
    try:
        function(*arguments)
    except _REFUSALS:
        return False
    return not spoils


def _expected(image, rows, columns, fill):
    out = image[rows][:, columns]
    out[rows < 0], out[:, columns < 0] = fill, fill
    return out


def _lookups(rng, sets, length):
    count = rng.randint(1, 50)
    lookups = np.array([[rng.randrange(-1, length) for _ in range(count)] for _ in range(sets)], np.int32)
    if rng.random() < 0.5:
        lookups[:] = np.clip(np.arange(count) * rng.choice((1, -1)) + rng.randint(-5, length), -1, length - 1)
    if rng.random() < 0.05:
        lookups[-1, -1] = rng.choice((-2, length, 2**31 - 1, -(2**31)))
    return lookups


def _odd(rng, value, most=2**63 - 1, odds=0.03):
    return max(-most, min(integer(rng, value, odds=odds), most))
