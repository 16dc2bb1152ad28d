"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import argparse
import inspect
import re
import shlex
from pathlib import Path

import pytest

import shardkit as sk
from shardkit import cli
from tests.loader.conftest import jpeg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        (path := tmp_path / "photos" / "ab"[number % 2] / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(jpeg(number, 260 + number, 300))
    assert sk.write("photos", "shards").samples == 12
    names = {}
    for skipped, code in re.findall(r"(<!-- no-run -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL):
        compiled = compile(code, str(page), "exec")
        if not skipped:
            exec(compiled, names)


@each_page
def test_the_commands_parse(page):
    for line in re.findall(r"^\$ shardkit (.*)", page.read_text(), re.MULTILINE):
        assert isinstance(cli.make_parser().parse_args(shlex.split(line, comments=True)), argparse.Namespace)


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                anchor
            )


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    for name in sk.__all__:
        public = getattr(sk, name)
        words = [name]
        if name != "ShardkitError":
            words += inspect.signature(public).parameters
            words += [member for member in vars(public) if not member.startswith("_")]
        assert [word for word in words if not re.search(rf"\b{word}\b", text)] == []
