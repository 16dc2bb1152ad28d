"""The JPEG seek index, which lets a crop be decoded without the rest of the image."""

import simplejpeg

from shardkit import native


def build_index(jpeg: bytes) -> bytes:
    """The index of a JPEG, or nothing for one that must be decoded whole.

    An index also proves that the entropy-coded data is complete and that simplejpeg takes the header.
    """
    if not native.BUILT:
        return b""
    try:
        index: bytes = native.build_index(jpeg)
        simplejpeg.decode_jpeg_header(jpeg)
        # Some faults, such as a missing quantisation table, show only in a decode.
        simplejpeg.decode_jpeg(native.splice(jpeg, index, 0, 0, 1, 1)[0])
    except (ValueError, KeyError):
        return b""
    return index
