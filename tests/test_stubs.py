"""Every compiled module has a type stub with the same names."""

import ast
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import fastconv
from fastconv._core import runtime

PACKAGE = Path(fastconv.__file__).parent


def is_public(name):
    return not name.startswith("_") or name in ("__init__", "__call__")


def declared(body):
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name == "Module":
            yield from declared(node.body)
        elif isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{member}" for member in declared(node.body))
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and not ast.unparse(node.annotation).startswith("type["):
            yield node.target.id
        elif isinstance(node, ast.Assign) and ast.unparse(node.value) == "...":  # a member of an enum
            yield node.targets[0].id


def built(owner):
    """A class counts by its members, so one that Python cannot use needs no stub."""
    for name, value in vars(owner).items():
        if is_public(name):
            yield from (f"{name}.{member}" for member in built(value)) if isinstance(value, type) else [name]


def imported(source):
    """The names that a Cython file's lines of Python imports bind."""
    lines = re.findall(r"^(?:from \S+ )?import [^(\n]*$", source.read_text(), re.MULTILINE)
    return {alias.asname or alias.name for line in lines for alias in ast.parse(line).body[0].names}


@pytest.mark.parametrize(
    "path", sorted({path.with_suffix(".pyi") for path in PACKAGE.rglob("*.py[ix]")}), ids=lambda path: path.stem
)
def test_the_stub_has_the_names_of_the_built_module(path):
    name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    is_per_target = name.endswith("_kernels")
    module = runtime.kernels(np.float32, path.stem) if is_per_target else importlib.import_module(name)
    stub = ast.parse(path.read_text())
    others = imported(path.with_suffix(".pyx"))
    names = {name for name in built(module) if name.partition(".")[0] not in others}
    if "def __getattr__" in path.read_text():  # which stands for the constants
        names -= {name for name in names if name.isupper() and type(getattr(module, name)) is int}
    assert set(filter(is_public, declared(stub.body))) == names
