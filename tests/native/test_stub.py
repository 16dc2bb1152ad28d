import ast
from pathlib import Path

from shardkit import native


def test_the_stub_lists_every_function_of_the_extension():
    stub = ast.parse(Path(native.__file__).with_name("_native.pyi").read_text())
    listed = {node.name for node in stub.body if isinstance(node, ast.FunctionDef)}
    assert listed == {name for name in dir(native._native) if not name.startswith("_")}
