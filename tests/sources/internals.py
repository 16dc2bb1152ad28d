"""The one place where tests reach into `shardkit.sources`, so that a move there changes only this file."""

# ruff: noqa: F401

from shardkit.fields.kinds import Kind
from shardkit.fields.rle import from_runs, to_runs
from shardkit.sources.files.listing import find_images
from shardkit.sources.finish.arrange import arrange
from shardkit.sources.formats.detect import open_source
from shardkit.sources.formats.python import read_python
from shardkit.sources.formats.tars import is_tars
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.shapes import ObjectMasks, bounds, draw, parse_shape
