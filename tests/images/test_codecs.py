import io

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from shardkit.errors import DamageError
from shardkit.images.codecs import encode_npy, encode_png
from shardkit.images.jpeg import encode_jpeg


@pytest.mark.parametrize(("channels", "dtype"), [(3, "u1"), (1, "u1"), (1, "<u2"), (1, ">u2")])
def test_lossless_encodings_give_the_pixels_back_from_any_layout(channels, dtype):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (9, 7, channels))
    pixels = values.astype(dtype).swapaxes(0, 1)[::-1]
    assert np.array_equal(Image.open(io.BytesIO(encode_png(pixels))), pixels.squeeze())
    assert np.array_equal(np.load(io.BytesIO(encode_npy(pixels))), pixels.squeeze())


@pytest.mark.parametrize(("quality", "sampling"), [(90, 0), (89, 2)])
def test_chroma_is_halved_only_below_quality_90(quality, sampling):
    image = Image.open(io.BytesIO(encode_jpeg(np.zeros((16, 16, 3), np.uint8), quality)))
    assert JpegImagePlugin.get_sampling(image) == sampling


def test_an_image_too_long_for_jpeg_is_refused():
    with pytest.raises(DamageError, match="--encoding png"):
        encode_jpeg(np.zeros((1, 70_000, 1), np.uint8), 95)
