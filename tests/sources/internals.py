"""The one place where tests reach into `shardkit.sources`, so that a move there changes only this file."""

# ruff: noqa: F401

from pathlib import Path

from shardkit.fields.kinds import Kind
from shardkit.fields.rle import from_runs, to_runs
from shardkit.sources import open as door
from shardkit.sources.files.listing import find_images
from shardkit.sources.files.text import parse_cell
from shardkit.sources.formats import FORMATS
from shardkit.sources.formats.tars import is_tars
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Sample, Source
from shardkit.sources.values.shapes import ObjectMasks, bounds, draw, parse_shape


def open_source(source, scratch=None, **options):
    """Only Python sources and tars need the folder `scratch`."""
    return door.open_source(source, SourceOptions(**options), scratch, "")


def arrange(source, **options):
    """Apply `classes`, `split` and `split_by` to a source that is already read."""
    return door._finish(source, door.checked(SourceOptions(**options)))
