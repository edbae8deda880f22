"""The examples in the manual and in docstrings run as they stand."""

import contextlib
import doctest
import importlib
import re
from pathlib import Path

import pytest

import fastconv
from fastconv._core import runtime

ROOT, PACKAGE = Path(__file__).parents[1], Path(fastconv.__file__).parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = {"PIL", "dask", "huggingface_hub", "matplotlib", "onnx", "scipy", "skimage", "threadpoolctl", "torch"}


def blocks(page):
    """Each is moved down to its line in the page, so that a traceback points there."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in BLOCK.finditer(text)]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page)]
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if b">>> " in path.read_bytes()
]


@contextlib.contextmanager
def skipping_without_extras():
    try:
        yield
    except (ImportError, OSError) as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
                pytest.skip(f"needs {cause.name}")
            # A hub that answers "no such model" raises another error, which must fail.
            if type(cause).__name__ == "LocalEntryNotFoundError":
                pytest.skip("the model hub cannot be reached")
        raise


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "_chosen_threads", runtime._chosen_threads)  # undoes a page's set_num_threads
    namespace = {"__name__": "__main__"}
    with skipping_without_extras():
        for block in blocks(page):
            exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings(name):
    with skipping_without_extras():
        module = importlib.import_module(name)
    result = doctest.testmod(module, verbose=False)
    assert result.attempted
    assert not result.failed
