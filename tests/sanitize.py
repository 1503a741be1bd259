"""Runs the tests of every CUDA scheduler and template under compute-sanitizer: `python -m tests.sanitize`.

It needs a GPU. In the processes that it starts, this module is a pytest plug-in. Each of them ends with a planted
fault, which must be the only one reported: otherwise the tool's silence about the rest would mean nothing.
"""

import argparse
import faulthandler
import inspect
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fusewright import compat, devices
from fusewright.devices.bound import BoundLaunch
from fusewright.fusion.geometry import Grid
from fusewright.runtime.caches import kernel_cache
from tests.emulation import toolchain
from tests.emulation.handwritten import kernel_source

ROOT = Path(__file__).parents[1]
TESTS = ["tests/devices/cuda", "tests/devices/test_scans.py", "tests/ops/test_paged.py", "tests/ops/test_simple.py"]
TESTS += ["tests/devices/test_quantized.py", "tests/lower/test_groups.py"]
# These launch hand-written kernels, fail on purpose, or do not use the card.
SKIPPED = "test_card|primitives|without_a_card|test_faults|test_packed|other_cards|other_arch|range_traps|compiles_"
SKIPPED += "|on_the_cpu|expert_that_does_not_exist|memory_of_a_packed_launch|jit_serves"
# This needs `jit`, which runs a call eagerly under the dispatch mode below.
SKIPPED += "|a_report_counts"
# A test that takes longer is taken to hang.
TEST_SECONDS = 40
PLANTED = {"memcheck": "x[i + 1] = 1;", "racecheck": "__shared__ volatile int s[64]; s[t] = t; x[i] = s[63 - t];"}


class ProductsOnTheHost(compat.DispatchMode):
    """Racecheck crashes in some kernels of cuBLAS and cuDNN, even unwatched, so eager's products run on the CPU."""

    OPS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_scaled_mm", "_grouped_mm", "convolution"}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name not in self.OPS:
            return op(*args, **kwargs)
        home, widest = args[0], torch.float32 if name == "_grouped_mm" else torch.float64
        wide = tree_map_only(torch.Tensor, lambda x: x.to("cpu", widest if x.is_floating_point() else x.dtype), args)
        if name != "_scaled_mm":
            return op(*wide, **kwargs).to(home)
        a, b, a_scale, b_scale, bias, _, dtype = (*wide, None, None, None)[:7]
        return (a @ b * a_scale * b_scale + (0 if bias is None else bias)).to(dtype or home.dtype).to(home.device)


def _device():
    return devices.device_for(torch.device("cuda", 0))


def pytest_addoption(parser):
    parser.addoption("--tool", choices=PLANTED)
    parser.addoption("--share", nargs=2, type=int, default=(0, 1))
    parser.addoption("--deadline", type=float, default=float("inf"))


def pytest_collection_modifyitems(config, items):
    """The first case of every test comes first, so a run that is cut short has still been everywhere."""
    cases, ranked = Counter(), []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_cpu = "cpu" in (parameters.get("target"), parameters.get("device"))
        # A graph cannot be captured without the caching allocator.
        unfit = "fresh_dynamo" in item.fixturenames or "cuda.graph" in inspect.getsource(item.function)
        if not (on_cpu or unfit or re.search(SKIPPED, item.nodeid)):
            cases[item.function] += 1
            ranked.append((cases[item.function], len(ranked), item))
    toolchain.machine = lambda: None  # the emulator is slow to build, and is not used
    first, step = config.getoption("share")
    items[:] = [item for *_, item in sorted(ranked)][first::step]


@pytest.fixture(autouse=True)
def _separate_allocations(request):
    """The sanitizer sees no overrun from one part of an arena into the next."""
    if time.time() > request.config.getoption("deadline"):
        pytest.skip("out of time")
    _device().uses_arena, _device().graphs = False, None
    faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=sys.__stderr__)
    has_products = request.path.stem in ("test_products", "test_tiled", "test_quantized", "test_groups")
    with ProductsOnTheHost() if has_products and request.config.getoption("tool") != "memcheck" else nullcontext():
        yield
    faulthandler.cancel_dump_traceback_later()


def pytest_terminal_summary(terminalreporter, config):
    sources = [source.text for source in kernel_cache.load([]) if source.device is _device()]
    headers = {header for text in sources for header in re.findall(r'#include "(\w+)\.cuh"', text)}
    counts = {kind: len(terminalreporter.stats.get(kind, ())) for kind in ("passed", "failed", "error", "skipped")}
    # Memcheck ends the process at the planted fault, before pytest's own count.
    terminalreporter.write_line(f"Tests: {counts}. {len(sources)} kernels from {', '.join(sorted(headers))}.")
    terminalreporter.flush()
    if tool := config.getoption("tool"):
        card, x = _device().card, torch.zeros(64, dtype=torch.int32, device="cuda")
        source = kernel_source(PLANTED[tool], {"x": x}).replace("void test", "void fw_planted")
        function = card.toolchain.load(card.toolchain.compile(source, "fw_planted"), "fw_planted")
        card.launcher([BoundLaunch(function, ((0, 0),), (), Grid(1, 64), first=True)])(x.data_ptr())
        with suppress(RuntimeError):
            torch.cuda.synchronize()


def is_clean(tool, share, shares, seconds, done=0):
    """Runs a share of the tests, from number `done` on, and passes their output through."""
    started = time.time()
    options = f"--tool {tool} --kernel-name kns=fw_ --report-api-errors no --target-processes application-only"
    tests = "-u -m pytest -v --tb=short --show-capture=no --disable-warnings -p no:benchmark -p tests.sanitize"
    tests += f" --tool {tool} --share {share + done * shares} {shares} --deadline {started + seconds}"
    command = ["compute-sanitizer", *options.split(), "--show-backtrace", "no", "--print-limit", "8"]
    command += ["--launch-timeout", "300", sys.executable]
    environment, output = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "CUDA_LAUNCH_BLOCKING": "1"}, ""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *tests.split(), *TESTS], cwd=ROOT, env=environment, **streams) as process:
        for line in process.stdout:
            if "site-packages" not in line:
                print(f"{tool} {share}: {line.rstrip()}", flush=True)
            output += line
    faulty = set(re.findall(r"\bfw_\w+", "\n".join(re.findall("(?<!=)========= .*", output))))
    outcome = re.search("^Tests: .*", output, re.MULTILINE)
    clean = bool(outcome) and faulty == {"fw_planted"} and "'failed': 0, 'error': 0" in outcome[0]
    print(f"{tool} {share}: {'CLEAN' if clean else 'NOT CLEAN'}, faults in {sorted(faulty)}", flush=True)
    begun, left = re.findall(r"^tests/\S+::\S+", output, re.MULTILINE), seconds - (time.time() - started)
    if begun and not outcome:
        whose = "our kernel" if "<fusewright" in output else "PyTorch's work, or hung"
        print(f"{tool} {share}: {begun[-1]} crashed in {whose}", flush=True)
        if left > 0:
            is_clean(tool, share, shares, left, done + len(begun))
    return clean


def main():
    parser = argparse.ArgumentParser("python -m tests.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=PLANTED, default=list(PLANTED), type=str.lower)
    parser.add_argument("--jobs", type=int, default=4, help="processes for each tool")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which the other tests are skipped")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    runs = [(tool, share, args.jobs, args.seconds) for share in range(args.jobs) for tool in args.tools]
    with ThreadPoolExecutor(len(runs)) as pool:
        return int(not all(list(pool.map(lambda run: is_clean(*run), runs))))


if __name__ == "__main__":
    sys.exit(main())
