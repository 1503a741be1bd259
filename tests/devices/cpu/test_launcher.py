"""The toolchain, the runner and the allocator."""

import ctypes
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusewright import compat
from fusewright.devices.bound import BoundLaunch
from fusewright.devices.cpu import CpuDevice
from fusewright.devices.cpu.launcher import RUNNER
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.errors import ToolchainError
from tests.devices.cpu.by_hand import Sketch, build

# Each task adds its thread's first task, and the launch's value, to its element.
MARK = """
#include "task.h"
extern "C" int mark(fw::Task& task) {
  for (auto i = task.begin; i < task.end; i++) ((fw::i64*)task.pointers[0])[i] += task.begin + task.values[0];
  return fw::ok;
}
"""
MUCH = 1 << 40


def marker(*launches):
    """Each launch is (which argument, byte offset, value, tasks, work)."""
    bound = [
        BoundLaunch(build("mark", MARK), ((argument, offset),), (value,), (tasks, work, 0), True)
        for argument, offset, value, tasks, work in launches
    ]
    return CpuDevice().launcher(bound, [build(*RUNNER)])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_a_table_of_launches_runs_on_pytorchs_threads(threads):
    threads(3)
    large, small = torch.zeros(2, 6, dtype=torch.int64)
    marker((0, 0, 0, 6, MUCH), (1, 8, 7, 5, 1), (1, 0, 9, 0, MUCH))(large.data_ptr(), small.data_ptr(), 0)
    assert large.tolist() == [0, 0, 2, 2, 4, 4]
    assert small.tolist() == [0, 7, 7, 7, 7, 7]


def test_several_threads_call_one_launcher():
    launch, rows = marker((0, 0, 1, 1, 1)), torch.zeros(4, 1, dtype=torch.int64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: [launch(row.data_ptr()) for _ in range(500)], rows))
    assert rows.flatten().tolist() == [500] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_threads(threads):
    threads(2)
    launch, marks = marker((0, 0, 1, 2, MUCH)), (ctypes.c_int64 * 2)()
    launch(ctypes.addressof(marks))
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            launch(ctypes.addressof(marks))
        finally:
            os._exit(list(marks) != [2, 3])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("x", [torch.randn(70, 5000), torch.randn(5000, 70).T])
def test_results_do_not_depend_on_the_thread_count(threads, x):
    sketch = Sketch([70], [5000])
    result = sketch.output(sketch.op("sum", sketch.load(x)), (70, 1))
    seen = set()
    for count in (1, 2, 3):
        threads(count)
        sketch.run()
        seen.add(tuple(result.flatten().tolist()))
    assert len(seen) == 1


def test_libraries_with_one_function_name_stay_apart():
    addresses = [build("answer", f'extern "C" int answer() {{ return {number}; }}') for number in range(3)]
    assert [ctypes.CFUNCTYPE(ctypes.c_int)(address)() for address in addresses] == [0, 1, 2]


@pytest.mark.parametrize("variables", [{"CXX": "no-such-compiler"}, {"CXX": "", "PATH": ""}])
def test_a_missing_compiler_says_what_to_install(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ToolchainError, match=r"apt install g\+\+"):
        CppToolchain().compile("", "nothing")


def test_bad_source_and_bad_binaries_raise():
    with pytest.raises(ToolchainError, match=r"(?s)failed on broken.*undeclared"):
        CppToolchain().compile("int x = undeclared;", "broken")
    with pytest.raises(ToolchainError, match="could not be loaded"):
        CppToolchain().load(b"not a library", "broken")


def test_the_identity_follows_the_flags():
    assert CppToolchain().identity == CppToolchain().identity != CppToolchain(["-O1"]).identity


@pytest.mark.parametrize(
    ("compiler", "flags"), [("g++", ["-march=skylake-avx512"]), ("g++", ["-march=x86-64"]), ("clang++", [])]
)
def test_other_targets_compile(monkeypatch, compiler, flags):
    if not shutil.which(compiler) or (flags and os.uname().machine != "x86_64"):
        pytest.skip(f"needs {compiler} for this target")
    monkeypatch.setenv("CXX", compiler)
    sketch = Sketch([9], [99])
    loaded = sketch.op("cast", sketch.load(torch.empty(9, 99, dtype=torch.float16)), dtype=torch.float32)
    sketch.output(sketch.op("round", sketch.op("sub", sketch.op("exp", loaded), sketch.op("amax", loaded))))
    assert CppToolchain(flags).compile(sketch.launch().source, "softmax")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_large_tensors_ask_for_huge_pages():
    tensor = CpuDevice().allocator(1 << 24)((1 << 11, 1 << 11), (1, 1 << 11), torch.float32)
    assert (tensor.stride(), tensor.untyped_storage().nbytes()) == ((1, 1 << 11), 1 << 24)
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        with open("/proc/self/smaps") as maps:
            assert any(line.startswith("VmFlags") and "hg" in line.split() for line in maps)


def large_tensor(nbytes=1 << 22):
    return CpuDevice().allocator(nbytes)((nbytes,), (1,), torch.uint8)


def test_a_dropped_tensors_memory_is_used_again():
    identity = compat.storage_identity(large_tensor().fill_(7))
    assert compat.storage_identity(again := large_tensor()) == identity and (again == 7).all()
    assert again.resize_(1 << 23).numel() == 1 << 23


HOLDERS = {
    "a view": lambda x: x[1:],
    "its storage": torch.Tensor.untyped_storage,
    "a typed storage": lambda x: x._typed_storage(),
    "an array": torch.Tensor.numpy,
    "a capsule": torch.to_dlpack,
    "another process": lambda x: x.share_memory_() is None,
    "nothing, but it was emptied": lambda x: x.untyped_storage().resize_(0) is None,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_still_held_is_not_used_again(holder):
    x = large_tensor()
    identity, held = compat.storage_identity(x), HOLDERS[holder](x)
    del x
    assert compat.storage_identity(large_tensor()) != identity, held


def test_only_so_much_memory_is_kept():
    storages = [StorageWeakRef(large_tensor((64 << 20) + extra).untyped_storage()) for extra in range(6)]
    assert [storage.expired() for storage in storages] == [True] * 3 + [False] * 3
