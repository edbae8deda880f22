"""The package is not on PyPI, so a command that installs it by name would fetch someone else's."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
BY_NAME = re.compile(r"\bfastconv\[\w|\b(?:pipx?|uv|conda|poetry) (?:install|add)\b[^`\n&#]*[ '\"]fastconv\b(?![/.])")


def test_nothing_says_to_install_the_package_by_name():
    folders = [ROOT / name for name in ("fastconv", "docs", "examples", "benchmarks", ".ci")]
    paths = [*ROOT.glob("*.md"), *(path for folder in folders for path in folder.rglob("*") if path.is_file())]
    texts = {path: path.read_text("utf-8") for path in paths if path.suffix in ("", ".py", ".pyx", ".md", ".sh")}
    assert ROOT / "README.md" in texts
    assert not {path: found for path, text in texts.items() if (found := BY_NAME.findall(text))}
