import sys

import pytest


@pytest.fixture(autouse=True)
def no_call_is_too_small(monkeypatch):
    """The tests' tensors are tiny, and would otherwise all go to PyTorch."""
    if operators := sys.modules.get("fastconv._torch_operators"):
        monkeypatch.setattr(operators, "FEWEST_CELLS_WITH_GRADIENT", 0)
