import numpy as np
import pytest

from shardkit import native

pytestmark = pytest.mark.usefixtures("either_build")
SHAPES = [(0, 4, 5), (2, 0, 5), (1, 1, 1), (3, 5, 7), (2, 33, 70), (5, 224, 225)]


def assert_looks_up(table, planar):
    rng, channels = np.random.default_rng(0), len(table)
    for shape in SHAPES:
        pixels = rng.integers(0, 256, (*shape, channels), np.uint8)
        wanted = table[np.arange(channels), pixels]
        wanted = wanted.transpose(0, 3, 1, 2) if planar else wanted
        memory = np.zeros(wanted.size + 2, table.dtype)
        native.lookup(pixels, table, memory[1:-1].reshape(wanted.shape), planar)
        assert memory.tobytes() == bytes(table.itemsize) + wanted.tobytes() + bytes(table.itemsize)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.float16, np.int16, np.float32, np.float64])
def test_any_bits_are_copied(dtype, channels, planar):
    bits = np.random.default_rng(0).bytes(channels * 256 * np.dtype(dtype).itemsize)
    assert_looks_up(np.frombuffer(bits, dtype).reshape(channels, 256), planar)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p, t, o: (p[0], t, o[0], False), "4 axes"),
        (lambda p, t, o: (p.view(np.int8), t, o, False), "uint8"),
        (lambda p, t, o: (p[:, ::2], t, o[:, :2].copy(), False), "contiguous"),
        (lambda p, t, o: (p, t[:1], o, False), "table"),
        (lambda p, t, o: (p, t.astype(np.uint8), o.astype(np.uint8), False), "table"),
        (lambda p, t, o: (p, t, o.astype(np.float64), False), "items"),
        (lambda p, t, o: (p, t, o[:1], False), "shape"),
        (lambda p, t, o: (p, t, o, True), "shape"),
        (lambda p, t, o: (p, t, t.ravel()[: o.size].reshape(o.shape), False), "overlaps"),
    ],
)
def test_bad_arrays_are_refused(change, words):
    pixels = np.zeros((2, 4, 5, 3), np.uint8)
    with pytest.raises(ValueError, match=words):
        native.lookup(*change(pixels, np.zeros((3, 256), np.float32), np.zeros(pixels.shape, np.float32)))
