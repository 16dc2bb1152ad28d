import io
import sys

from shardkit.cli import main
from tests.writer.samples import make_photos


def test_commands_escape_what_the_terminal_cannot_show(tmp_path, monkeypatch):
    photos, shards = make_photos(tmp_path / "photos", 4, ("dog", "猫")), tmp_path / "猫"
    for command in (
        ["write", photos, shards],
        ["info", shards],
        ["show", shards, "-o", tmp_path / "猫.png"],
    ):
        monkeypatch.setattr(
            sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        )
        assert main(list(map(str, command))) == 0
        assert rb"\u732b" in terminal.buffer.getvalue()
