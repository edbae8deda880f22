import shutil
import subprocess
import sys

import fastconv


def test_importing_the_unbuilt_source_says_what_to_do(tmp_path):
    shutil.copytree(fastconv.__path__[0], tmp_path / "fastconv", ignore=shutil.ignore_patterns("*.so", "_targets"))
    # Without the site folder, an editable install cannot lend its built modules.
    command = [sys.executable, "-S", "-E", "-c", "import fastconv"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: fastconv was imported from the source folder" in result.stderr
    assert "pip install -e ." in result.stderr
