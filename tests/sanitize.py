"""Runs the tests of every CUDA scheduler and template under compute-sanitizer: `python -m tests.sanitize`.

It needs a GPU. In the processes that it starts, this module is a pytest plug-in.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fusewright.devices.cuda.card import Card
from fusewright.devices.cuda.device import CudaDevice
from fusewright.devices.protocol import BoundLaunch
from tests.emulation.handwritten import kernel_source

ROOT = Path(__file__).parents[1]
TESTS = ("tests/devices/cuda", "tests/devices/test_scans.py", "tests/ops/test_paged.py", "tests/ops/test_simple.py")
# These launch hand-written kernels, fail on purpose, or are too large.
SKIPPED = ("test_card", "primitives", "test_without_a_card", "test_faults", "other_cards", "other_architectures")
# A fault that each tool must find, or its silence about the rest means nothing.
PLANTED = {"memcheck": "x[i + 1] = 1;", "racecheck": "__shared__ volatile int s[64]; s[t] = t; x[i] = s[63 - t];"}
_schedulers = set()


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, default=(0, 1))


def pytest_collection_modifyitems(config, items):
    def launches_on_the_card(item):
        parameters = getattr(item, "callspec", None) and item.callspec.params or {}
        on_cpu = "cpu" in (parameters.get("target"), parameters.get("device"))
        return not on_cpu and not any(word in item.nodeid for word in SKIPPED)

    first, step = config.getoption("share")
    items[:] = list(filter(launches_on_the_card, items))[first::step]


@pytest.fixture(autouse=True)
def _separate_allocations(monkeypatch):
    """The sanitizer sees no overrun from one part of an arena into the next."""
    create, load = CudaDevice.__init__, Card.__init__

    def without_arena(device, card):
        create(device, card)
        device.uses_arena, device.graphs = False, None

    def noting_schedulers(card, index):
        load(card, index)
        toolchain_load = card.toolchain.load
        card.toolchain.load = lambda binary, name: _schedulers.add(name.split("_")[1]) or toolchain_load(binary, name)

    monkeypatch.setattr(CudaDevice, "__init__", without_arena)
    monkeypatch.setattr(Card, "__init__", noting_schedulers)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"schedulers: {' '.join(sorted(_schedulers))}")


def plant(tool):
    card, x = Card(0), torch.zeros(64, dtype=torch.int32, device="cuda")
    source = kernel_source(PLANTED[tool], {"x": x}).replace("void test", "void fw_planted")
    function = card.toolchain.load(card.toolchain.compile(source, "fw_planted"), "fw_planted")
    card.launcher([BoundLaunch(function, ((0, 0),), (), (1, 64, 1, 0), first=True)])(x.data_ptr())
    torch.cuda.synchronize()


def sanitized(tool, share, shares, seconds):
    """Runs one share of the tests, or with None the planted fault. Gives whether the outcome is as it should be."""
    options = f"--tool {tool} --kernel-name kns=fw_ --report-api-errors no --target-processes application-only"
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "tests.sanitize", "-p", "no:benchmark", *TESTS, "--share"]
    work = ["-c", f"from tests.sanitize import plant; plant({tool!r})"] if share is None else [*tests, share, shares]
    command = ["timeout", seconds, "compute-sanitizer", *options.split(), "--print-limit", 5, sys.executable, *work]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(map(str, command), cwd=ROOT, env=environment, capture_output=True, text=True)
    summary = re.search(r"SUMMARY: (\d+) (error|hazard).*", done.stdout)
    if share is None:
        good = bool(summary) and summary[1] != "0" and "fw_planted" in done.stdout
    else:
        good = bool(summary) and summary[1] == "0" and done.returncode == 0
    lines = [line for line in done.stdout.splitlines() if re.search("SUMMARY|^schedulers| passed", line)]
    details = " | ".join(lines) if good else f"FAILED\n{done.stdout[-6000:]}{done.stderr[-1000:]}"
    print(f"{tool}, {'planted fault' if share is None else f'share {share}'}: {details}", flush=True)
    return good


def main():
    parser = argparse.ArgumentParser("python -m tests.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=PLANTED, default=list(PLANTED), type=str.lower)
    parser.add_argument("--jobs", type=int, default=4, help="processes for each tool")
    parser.add_argument("--seconds", type=int, default=1200, help="after which a process is stopped, and fails")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    runs = [(tool, share) for share in (*range(args.jobs), None) for tool in args.tools]
    with ThreadPoolExecutor(args.jobs * len(args.tools)) as pool:
        return int(not all(list(pool.map(lambda run: sanitized(*run, args.jobs, args.seconds), runs))))


if __name__ == "__main__":
    sys.exit(main())
