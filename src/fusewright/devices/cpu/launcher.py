"""Packs launches into the table that `runner.h` executes from one foreign call."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

from fusewright.devices.bound import BoundLaunch

RUNNER = ("fw_run", '#include "runner.h"\n')
# A thread is worth waking for this much work, in the units of `Elementwise.cost`: a few microseconds.
WORK_FOR_A_THREAD = 100_000

_OUT_OF_BOUNDS = "index {} is out of bounds for a dimension with size {}"
# By `fw::Status`.
FAILURES: dict[int, tuple[type[Exception], str]] = {
    1: (IndexError, _OUT_OF_BOUNDS),
    2: (RuntimeError, _OUT_OF_BOUNDS),
    3: (RuntimeError, "ZeroDivisionError"),
    4: (MemoryError, "a CPU kernel could not allocate its workspace"),
}

_thread_count: Callable[[], int] = torch.get_num_threads


def _stay_serial() -> None:
    """A forked child has none of OpenMP's threads, and would wait for them forever."""
    global _thread_count
    _thread_count = lambda: 1  # noqa: E731


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_serial)


@cache
def _openmp() -> tuple[int, ...]:
    """Entry points of the OpenMP runtime that PyTorch uses, or zeros. A second runtime would fight it for the cores."""
    for path in (*map(str, Path(torch.__file__).parent.glob("lib/libtorch_cpu.*")), None):
        try:
            library = ctypes.CDLL(path)
            names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
            return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
        except (OSError, AttributeError):
            continue
    return 0, 0, 0


@cache
def _runner(address: int) -> Callable[[bytes, bytes], int | None]:
    # Without argument types ctypes passes bytes as a pointer by its quickest way.
    function = ctypes.CFUNCTYPE(ctypes.c_void_p)(address)
    function.argtypes = None  # type: ignore[assignment]
    return function


def launcher(launches: Sequence[BoundLaunch], runner: int) -> Callable[..., None]:
    """The geometry of each launch is its `Tasks`."""
    words = [*_openmp(), 0]
    arguments, threaded = 0, False
    for launch in launches:
        tasks, work, workspace = launch.geometry
        if tasks > 0:
            threads = max(min(tasks, work // WORK_FOR_A_THREAD), 1) if words[0] else 1
            threaded |= threads > 1
            words[3] += 1
            words += launch.function, len(launch.pointers), len(launch.values), tasks, threads, workspace
            for pointer in launch.pointers:
                words += pointer
                arguments = max(arguments, pointer[0] + 1)
            words += launch.values
    table = struct.pack(f"{len(words)}q", *words)
    pack, run = struct.Struct(f"{arguments + 1}q").pack, _runner(runner)

    def launch_all(*addresses: int) -> None:
        if failure := run(table, pack(_thread_count() if threaded else 1, *addresses[:arguments])):
            status, index, size = (ctypes.c_int64 * 3).from_address(failure)
            error, message = FAILURES[status]
            raise error(message.format(index, size))

    return launch_all
