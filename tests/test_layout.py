"""Imports run one way: between the folders, and between the modules of the package."""

import ast
import graphlib
import re

from tests.helpers import ROOT
from tf_gelu import _library

# A folder may import only those after it.
FOLDERS = ["tests", "benchmarks", "examples", "verify", "tf_gelu", "tools", "build_support"]


def imports(path):
    """The dotted names that a file imports, also within its functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_folder_imports_one_above_it():
    for index, folder in enumerate(FOLDERS):
        for path in (ROOT / folder).rglob("*.py"):
            assert not {name.split(".")[0] for name in imports(path)} & set(FOLDERS[:index]), path


def test_no_modules_import_each_other():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in files}
    graph = {
        module: {
            m for name in imports(path) for m in (name, name.rpartition(".")[0]) if m in modules
        }
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules) > 30


def test_one_module_imports_tensorflows_private_names():
    private = re.compile(r"tensorflow\.(python|core)")
    files = [p.name for p in _library.FOLDER.glob("*.py") if any(map(private.match, imports(p)))]
    assert files == ["_tf_internals.py"]
