"""Graph replay under each of PyTorch's CUDA allocators. One is chosen for a whole process, so each gets its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusewright
from fusewright import devices
from fusewright.compat import allocator
from fusewright.devices.cuda.driver import graph_memory
from tests.emulation.graphs import ReplayingCpu
from tests.runtime.test_piecewise import serve
from tests.support import compiled_trace

PLUGGABLE = """#include <cuda_runtime_api.h>
extern "C" void* take(size_t size, int, cudaStream_t) { void* p = nullptr; cudaMalloc(&p, size); return p; }
extern "C" void give(void* p, size_t, int, cudaStream_t) { cudaFree(p); }
"""


def kernels(x, weight):
    for _ in range(4):
        x = (x * weight[0]).softmax(0).cumsum(1).flip(0) + x
    return x


def library_calls(x, weight):
    for _ in range(4):
        x = (x @ weight).logcumsumexp(-1).softmax(0) + x
    return x


def check_replay(place, records_calls):
    """Programs of growing sizes take turns, while other tensors come and go in whatever memory has been freed."""
    cases = []
    for fn, rows in (kernels, 8), (library_calls, 80), (kernels, 900):
        x, weight = torch.randn(rows, 256, device=place), torch.randn(256, 256, device=place) / 16
        cases.append((fn, compiled_trace(fn, x, weight)[0].run, x, weight))
    before, results = fusewright.stats().graph_captures, []
    for _ in range(8):
        for fn, run, x, weight in cases:
            others = [torch.full((size,), 7.0, device=place) for size in (2048, 20480, 230400)]
            results.append((run(x.normal_(), weight)[0], fn(x, weight)))
            assert all((other == 7).all() for other in others)
        if place == "cuda":
            torch.cuda.empty_cache()
    torch.testing.assert_close(*zip(*results, strict=True), rtol=1e-3, atol=1e-3)
    assert fusewright.stats().graph_captures - before == 2 + records_calls
    assert serve(place) > 0


def test_without_a_pool_graphs_use_memory_of_their_own(fresh_dynamo, monkeypatch):
    monkeypatch.setattr(graph_memory, "MIN_BLOCK_BYTES", 1024)
    with devices.override(torch.device("cpu"), ReplayingCpu(has_pool=False)):
        check_replay("cpu", records_calls=False)


SETTINGS = {
    "native": {},
    "recorded by PyTorch": {},
    "expandable segments": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "cudaMallocAsync": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "uncached": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    "pluggable": {},
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", SETTINGS)
def test_on_the_card(kind, tmp_path):
    if kind == "pluggable":
        if not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        (tmp_path / "pluggable.cpp").write_text(PLUGGABLE)
        subprocess.check_call(
            ["nvcc", "-shared", "-Xcompiler=-fPIC", "pluggable.cpp", "-o", "pluggable.so"], cwd=tmp_path
        )
    command = [sys.executable, "-m", "tests.runtime.test_allocators", kind, tmp_path / "pluggable.so"]
    subprocess.check_call(command, env=os.environ | SETTINGS[kind], cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    kind, library = sys.argv[1:]
    if kind == "pluggable":
        torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give"))
    allocator.MARKS_CAPTURES |= kind == "recorded by PyTorch"
    check_replay("cuda", records_calls=kind in ("native", "recorded by PyTorch", "expandable segments"))
