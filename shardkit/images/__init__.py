"""The JPEG seek index, decoding, resizing and encoding."""
