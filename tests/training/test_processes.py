"""Two gloo processes on loopback. One pair runs all the cases, because starting it takes longer than they do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_two_processes(tmp_path):
    from tests.training.processes import CASES

    command = [sys.executable, "-m", "tests.training.processes", (tmp_path / "store").as_uri()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    settings = {"cwd": ROOT, "env": os.environ | loopback, "stdout": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen([*command, str(rank)], **settings) for rank in range(2)]
    try:
        for process in pair:
            passed = process.communicate(timeout=300)[0].splitlines()
            assert [line for line in passed if line.isidentifier()] == [case.__name__ for case in CASES]
            assert process.returncode == 0
    finally:
        for process in pair:
            process.kill()
