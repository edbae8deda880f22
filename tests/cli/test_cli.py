import subprocess
import sys

import pytest

from fastconv import cli
from fastconv._core import runtime
from fastconv.cli.commands import info


def test_info_runs_as_a_module(tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "fastconv", "info"], cwd=tmp_path, text=True)
    assert f"instruction set: {runtime.instruction_set()}\n" in printed


def test_parsing_imports_no_optional_package(tmp_path):
    script = "import sys, fastconv.cli; fastconv.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert "fastconv.cli.commands.bench" in modules
    assert not {"torch", "scipy", "PIL", "matplotlib", "onnx", "huggingface_hub", "tqdm"} & set(modules)


@pytest.mark.parametrize(("argv", "status"), [(["--help"], 0), (["bench", "--help"], 0), ([], 2), (["nonsense"], 2)])
def test_usage(argv, status, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main(argv)
    assert exit.value.code == status
    assert capsys.readouterr()[bool(status)].startswith("usage: fastconv")


def fail_with(error, monkeypatch):
    def run(arguments):
        raise error

    monkeypatch.setattr(info, "run", run)
    return cli.main(["info"])


@pytest.mark.parametrize("kind", [ValueError, TypeError, OSError, ImportError, OverflowError, MemoryError])
def test_a_users_error_is_one_line(kind, monkeypatch, capsys):
    assert fail_with(kind("two\nlines"), monkeypatch) == 1
    assert capsys.readouterr() == ("", "fastconv info: error: two lines\n")


def test_an_error_without_a_message_is_named(monkeypatch, capsys):
    assert fail_with(MemoryError(), monkeypatch) == 1
    assert "MemoryError" in capsys.readouterr().err


def test_ctrl_c_is_quiet(monkeypatch, capsys):
    assert fail_with(KeyboardInterrupt(), monkeypatch) == 130
    assert capsys.readouterr() == ("", "")


def test_our_own_faults_keep_their_traceback(monkeypatch):
    with pytest.raises(KeyError):
        fail_with(KeyError("fault"), monkeypatch)
