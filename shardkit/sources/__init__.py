"""One module an input format, each giving the same samples."""
