"""The table of formats, and the command line that takes its choices from it."""

import subprocess
import sys

import pytest

from shardkit.cli import make_parser
from tests.sources.internals import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_has_a_reader_and_is_a_choice(name):
    assert callable(FORMATS[name].load().read)
    assert make_parser().parse_args(["write", "a", "b", "--format", name.upper()]).format == name


def test_an_unknown_format_gets_the_list(capsys):
    assert make_parser().parse_args(["write", "a", "b", "--format", "csv"]).format == "table"
    with pytest.raises(SystemExit):
        make_parser().parse_args(["write", "a", "b", "--format", "kitti"])
    assert "labelme" in capsys.readouterr().err


def test_listing_the_formats_loads_no_reader():
    code = "import sys, shardkit.cli as cli; cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "sources.formats." not in loaded and "numpy" not in loaded
