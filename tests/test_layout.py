"""The package's design: imports point down, everything is documented, and light code never loads torch."""

import ast
import dataclasses
import graphlib
import importlib.util
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import shardkit as sk
from shardkit.loader.report import Report
from shardkit.writer.summary import Summary

PACKAGE = Path(sk.__file__).parent
# What each package holds, from the top down. A name may import only from those after it.
ORDER = {
    "shardkit": "cli stats loader transforms device writer sources shards fields images storage processes native "
    "nested finalisers executors cores draws options errors",
    "shardkit.loader": "trial webloader lightning epoch accelerate ordering samplers weights prefetch route makers "
    "coordinator tasks read_ahead reader advice config report workers order",
    "shardkit.sources": "open finish formats interpret collected options values files sample",
    "shardkit.shards": "subsets dataset depth columns verify catalog join cache locate foreign scans splits format",
    "shardkit.storage": "remote reopening scratch parallel lock local folder options urls cancel",
}
HEAVY = {"torch", "torchvision", "triton"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}
TREES = {name: ast.parse(path.read_bytes()) for name, path in MODULES.items()}


def child(package, name):
    """The module or subpackage directly in `package` that holds `name`, if there is one."""
    return name.removeprefix(f"{package}.").partition(".")[0] if name.startswith(f"{package}.") else None


def layer(name):
    return child("shardkit", name)


def imports(name):
    """Every dotted name that a module imports, inside functions too."""
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                public = base == "shardkit" and alias.name in sk._HOMES
                yield f"{base}.{sk._HOMES[alias.name] if public else alias.name}"


def home(name):
    """The module that a dotted name lies in."""
    return name if name in MODULES else home(name.rpartition(".")[0])


@pytest.fixture(scope="module")
def edges():
    """Each (module, module that it imports). The top package is left out: it only hands out public names."""
    inner = [name for name in MODULES if name not in ("shardkit", "shardkit.__main__")]
    found = {(name, home(target)) for name in inner for target in imports(name) if layer(target)}
    assert found
    return sorted(edge for edge in found if edge[0] != edge[1])


def public_objects():
    """Every public function, class, method and property, with those of what `write` returns."""
    for value in [*(getattr(sk, name) for name in sk.__all__), Summary, Report]:
        yield pytest.param(value, id=value.__name__)
        for name, member in vars(value).items() if isinstance(value, type) else ():
            is_code = inspect.isroutine(member) or isinstance(member, property)
            if is_code and not name.startswith("_"):
                yield pytest.param(getattr(value, name), id=f"{value.__name__}.{name}")


def heavy_imports(code):
    script = f"import json, sys\ntry:\n    {code}\nfinally:\n    print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stderr
    return HEAVY.intersection(json.loads(done.stdout.splitlines()[-1]))


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_down(edges, package):
    order = ORDER[package].split()
    assert {child(package, name) for name in MODULES} - {None, "__main__"} == set(order)
    inside = [edge for edge in edges if all(child(package, name) for name in edge)]
    assert [
        (a, b) for a, b in inside if order.index(child(package, b)) < order.index(child(package, a))
    ] == []


def test_there_is_no_import_circle(edges):
    graph = graphlib.TopologicalSorter()
    for name, target in edges:
        graph.add(name, target)
    graph.prepare()  # This raises CycleError, with the circle.


def test_writer_and_loader_never_import_each_other(edges):
    assert [edge for edge in edges if set(map(layer, edge)) == {"writer", "loader"}] == []


def test_only_the_loaders_class_imports_webdataset():
    users = [name for name in MODULES if any(x.partition(".")[0] == "webdataset" for x in imports(name))]
    assert users == ["shardkit.loader.webloader"]


def test_no_format_imports_another(edges):
    package = "shardkit.sources.formats"
    formats = {child(package, name) for name in MODULES} - {None, "detect"}
    assert {"coco", "voc", "yolo"} <= formats
    users = [edge for edge in edges if child(package, edge[0]) not in (None, "detect")]
    assert [edge for edge in users if child(package, edge[1]) in formats] == []


def test_stats_and_cli_touch_nothing_private_to_the_loader():
    def nodes(*layers):
        return [(name, node) for name in MODULES if layer(name) in layers for node in ast.walk(TREES[name])]

    def on_self(node):
        return isinstance(node.value, ast.Name) and node.value.id == "self"

    def private(*layers):
        names = {node.name for _, node in nodes(*layers) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        names |= {
            node.attr for _, node in nodes(*layers) if isinstance(node, ast.Attribute) and on_self(node)
        }
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    theirs, own = private("loader"), private("stats", "cli")
    assert theirs
    touched = [
        (name, ast.unparse(node))
        for name, node in nodes("stats", "cli")
        if isinstance(node, ast.Attribute) and node.attr in theirs and not on_self(node)
        if node.attr not in own or "loader" in ast.unparse(node.value)  # Both sides may use one name.
    ]
    imported = [
        (name, target) for name in MODULES if layer(name) in ("stats", "cli") for target in imports(name)
    ]
    assert touched + [edge for edge in imported if layer(edge[1]) == "loader" and "._" in edge[1]] == []


def test_every_module_has_a_docstring():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


@pytest.mark.parametrize("value", list(public_objects()))
def test_a_public_docstring_names_each_argument(value):
    assert value.__doc__
    if dataclasses.is_dataclass(value):
        assert not value.__doc__.startswith(f"{value.__name__}(")  # the text that dataclass makes up
    if callable(value) and value is not sk.ShardkitError:
        arguments = [name for name in inspect.signature(value).parameters if name != "self"]
        assert [name for name in arguments if not re.search(rf"\b{name}\b", value.__doc__)] == []


def test_nothing_from_the_writer_down_loads_torch():
    order = ORDER["shardkit"].split()
    low = [name for name in MODULES if layer(name) in order[order.index("writer") :]]
    assert heavy_imports(f"import {', '.join(low)}") == set()


def test_a_workers_modules_do_not_load_torch():
    for_users_functions = (".collator", ".shape", ".init")
    workers = [name for name in MODULES if child("shardkit.loader", name) == "workers"]
    workers = [name for name in workers if not name.endswith(for_users_functions)]
    assert "shardkit.loader.workers.process" in workers
    assert heavy_imports(f"import {', '.join(workers)}, shardkit.transforms.crops") == set()


def test_the_coordinators_modules_do_not_load_torch():
    assert heavy_imports("import shardkit.loader.coordinator, shardkit.loader.order.places") == set()


def test_the_light_commands_do_not_load_torch(tmp_path):
    source, shards = tmp_path / "photos", tmp_path / "shards"
    source.mkdir()
    Image.new("RGB", (40, 30), "red").save(source / "a.jpg")
    for arguments in (["--help"], ["write", str(source), str(shards)], ["info", str(shards)]):
        assert heavy_imports(f"from shardkit.cli import main; sys.exit(main({arguments!r}))") == set()
