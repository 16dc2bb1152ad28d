"""The table of formats, and the command line that takes its choices from it."""

import subprocess
import sys

import pytest

from shardkit.cli import main
from tests.sources.exports import make
from tests.sources.internals import FORMATS, open_source


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_has_a_reader_and_is_in_the_help(name, capsys):
    assert callable(FORMATS[name].load().read)
    with pytest.raises(SystemExit):
        main(["write", "--help"])
    assert name in capsys.readouterr().out.rpartition("--format NAME")[2].partition("--classes")[0]


def test_a_table_may_be_named_by_its_ending(tmp_path):
    root = make(tmp_path, "a.jpg", {"t.csv": "file,label\na.jpg,oak\n"})
    assert open_source(root, format="CSV").classes == ["oak"]


def test_an_unknown_format_gets_the_list(tmp_path, capsys):
    assert main(["write", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "kitti"]) == 1
    assert ", ".join(FORMATS) in capsys.readouterr().err


def test_listing_the_formats_loads_no_reader():
    code = "import sys, shardkit.cli as cli; cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "sources.formats." not in loaded and "numpy" not in loaded
