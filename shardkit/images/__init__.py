"""Decodes, crops, resizes and encodes one image at a time, as NumPy arrays."""
