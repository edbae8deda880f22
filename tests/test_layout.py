"""Imports point one way: down the list of folders, and never round in a circle."""

import ast
import graphlib
from pathlib import Path

import fastconv

PACKAGE = Path(fastconv.__file__).parent
# From the bottom up, as in docs/architecture.md. The empty name is the package's own __init__.py.
ORDER = [
    *("_core", "_fft", "_pool", "_conv", "", "filters", "signal", "ndimage", "_patch", "_ops", "graph"),
    *("nn", "onnx", "models", "plot", "torch", "bench", "cli", "__main__"),
]
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "_core/*.pyi")
    for path in PACKAGE.rglob(pattern)
}


def imported(node):
    """The modules that this code imports when it runs, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports name their package"
        members = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (member if member in SOURCES else node.module for member in members)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


IMPORTS = {name: set(imported(ast.parse(path.read_bytes()))) & SOURCES.keys() for name, path in SOURCES.items()}


def level(module):
    return ORDER.index(f"{module}.".split(".")[1])


def test_no_folder_imports_one_above_it():
    assert not [(name, other) for name, others in IMPORTS.items() for other in others if level(other) > level(name)]


def test_no_modules_import_one_another():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # raises an error that lists a cycle
    assert order.index("fastconv._conv.fft_route") < order.index("fastconv._conv.functions")
