"""One reader for each input format, and the detection that picks among them."""
