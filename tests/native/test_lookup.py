import numpy as np
import pytest

from shardkit import native

pytestmark = pytest.mark.usefixtures("either_build")
SHAPES = [(0, 4, 5), (2, 0, 5), (1, 1, 1), (3, 5, 7), (2, 33, 70), (11, 223, 225)]


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.float16, np.int16, np.float32, np.float64])
def test_any_bits_are_copied(dtype, channels, planar):
    rng = np.random.default_rng(0)
    bits = rng.bytes(channels * 256 * np.dtype(dtype).itemsize)
    table = np.frombuffer(bits, dtype).reshape(channels, 256)
    for shape in SHAPES:
        pixels = rng.integers(0, 256, (*shape, channels), np.uint8)
        wanted = table[np.arange(channels), pixels].transpose((0, 3, 1, 2) if planar else range(4))
        for margin in (1, 8):  # A large result that is aligned is written past the caches.
            memory, untouched = np.zeros(wanted.size + 2 * margin, dtype), bytes(margin * table.itemsize)
            native.lookup(pixels, table, memory[margin:-margin].reshape(wanted.shape), planar)
            assert memory.tobytes() == untouched + wanted.tobytes() + untouched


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
