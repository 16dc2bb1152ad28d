"""The package's layers: imports point down, and the light commands never load torch."""

import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import shardkit as sk

PACKAGE = Path(sk.__file__).parent
LAYERS = [
    "cli",
    "stats",
    "loader",
    "transforms",
    "device",
    "writer",
    "sources",
    "shards",
    "fields",
    "images",
    "storage",
    "native",
]
HEAVY = {"torch", "torchvision", "triton"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def layer(name):
    """The subpackage of a module, or None for the modules at the top, which lie below all."""
    part = name.split(".")[1]
    return part if part in LAYERS else None


def depth(name):
    return LAYERS.index(layer(name)) if layer(name) else len(LAYERS)


def imports(name):
    """Every name of ours that a module imports, inside functions too."""
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                public = base == "shardkit" and alias.name in sk._HOMES
                yield f"{base}.{sk._HOMES[alias.name] if public else alias.name}"


@pytest.fixture(scope="module")
def edges():
    inner = [name for name in MODULES if name not in ("shardkit", "shardkit.__main__")]
    found = [(name, target) for name in inner for target in imports(name) if target.startswith("shardkit.")]
    assert found
    return found


def heavy_imports(code):
    script = f"import json, sys\ntry:\n    {code}\nfinally:\n    print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stderr
    return HEAVY.intersection(json.loads(done.stdout.splitlines()[-1]))


def test_every_subpackage_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_imports_point_down(edges):
    assert [(name, target) for name, target in edges if depth(target) < depth(name)] == []


def test_writer_and_loader_never_import_each_other(edges):
    assert [edge for edge in edges if set(map(layer, edge)) == {"writer", "loader"}] == []


def test_nothing_from_the_writer_down_loads_torch():
    low = [n for n in MODULES if "." in n and n != "shardkit.__main__" and depth(n) >= LAYERS.index("writer")]
    assert heavy_imports(f"import {', '.join(low)}") == set()


def test_the_light_commands_do_not_load_torch(tmp_path):
    source, shards = tmp_path / "photos", tmp_path / "shards"
    source.mkdir()
    Image.new("RGB", (40, 30), "red").save(source / "a.jpg")
    for arguments in (["--help"], ["write", str(source), str(shards)], ["info", str(shards)]):
        assert heavy_imports(f"from shardkit.cli import main; sys.exit(main({arguments!r}))") == set()
