import subprocess
import sys

import pytest

from fusewright import devices
from fusewright.devices.cpu import CpuDevice
from fusewright.report.cli import main
from tests.conftest import CPU

SCRIPT = """
import sys
import torch
import neighbour

result = torch.compile(lambda x: x.sin() + neighbour.ONE)(torch.zeros(9))
print(__name__, sys.argv[1:], result.sum().item(), sys.modules["fusewright"].stats().kernel_launches)
open("missing file")
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_doctor_fills_the_cache_and_clear_empties_only_ours(cache, capsys):
    (cache / "notes.txt").write_text("mine")
    assert main(["cache", "info"]) == 0 and " 0 files" in capsys.readouterr().out
    assert main(["doctor"]) == 0 and "a trial kernel compiled" in capsys.readouterr().out
    assert main(["cache", "INFO"]) == 0 and " 0 files" not in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_doctor_names_each_fault(cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", __file__)
    with devices.override(CPU, CpuDevice()):
        assert main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failed) == 2 and __file__ in failed[0] and "no-such-compiler" in failed[1]


def test_bench_times_generated_kernels(capsys):
    assert main(["bench", "--rows", "2"]) == 0
    assert sum("×" in line and "B/s" in line for line in capsys.readouterr().out.splitlines()[2:]) == 5


@pytest.mark.parametrize("words", [["run", "absent.py"], ["bench", "--rows", "0"]])
def test_an_error_is_one_line(words, capsys):
    assert main(words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fusewright: ") and words[-1] in line


def test_run_leaves_a_script_as_python_would(tmp_path):
    (script := tmp_path / "my script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("ONE = 1")
    words = ["--help", "--", "two words"]
    done = subprocess.run([sys.executable, "-m", "fusewright", "run", script, *words], capture_output=True, text=True)
    assert done.stdout == f"__main__ {words} 9.0 1\n"
    assert done.returncode == 1 and 'my script.py", line 8' in done.stderr
