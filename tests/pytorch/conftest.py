import pytest


@pytest.fixture
def no_size_limits(monkeypatch):
    """For a test that needs tiny tensors, which users' limits would leave to PyTorch."""
    monkeypatch.setattr("fastconv.torch._operators.FEWEST_ELEMENTS_WITH_GRADIENT", 0)
