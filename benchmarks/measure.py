"""Clocks, memory gauges and the profiler."""

import ctypes
import gc
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.spec import Settings

MB = 1e6


def wall_seconds(work: Callable[[], Any], settings: Settings, calls: int = 1) -> float:
    """The time that `calls` calls take back to back, until the device has finished them."""
    if settings.cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if settings.cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def device_seconds(work: Callable[[], Any]) -> float:
    """The GPU's time for `work`. An untimed run goes first, so the timed one is queued before the GPU reaches it."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def copy_bandwidth(settings: Settings) -> float:
    """Bytes read plus bytes written a second, between buffers far larger than any cache."""
    source = torch.rand((512 if settings.cuda else 128) * 2**20 // 4, device=settings.device)
    target = torch.neg(source)

    def copy() -> None:
        torch.neg(source, out=target)

    times = [device_seconds(copy) if settings.cuda else wall_seconds(copy, settings) for _ in range(15)]
    return 2 * source.nbytes / statistics.median(times)


def host_megabytes(field: str) -> float:
    """This process's resident memory: `VmRSS` is the present size and `VmHWM` the peak."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / MB


def reset_host_peak() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def held_megabytes(settings: Settings) -> float:
    """The memory that stays in use between calls."""
    gc.collect()
    if not settings.cuda:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count, as long as the C library keeps it
        return host_megabytes("VmRSS")
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / MB


def peak_megabytes(work: Callable[[], Any], settings: Settings) -> float:
    """The most memory in use during `work`, weights included.

    On CUDA this counts reserved memory, because the allocator regards the pool of a CUDA graph as free.
    """
    held_megabytes(settings)
    if not settings.cuda:
        reset_host_peak()
        work()
        return host_megabytes("VmHWM")
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_reserved() / MB


def kernel_times(work: Callable[[], Any], settings: Settings, calls: int) -> list[tuple[str, float, float]]:
    """(name, count, total µs) a call, longest first: kernels and copies on CUDA, the own time of ops on CPU.

    A kernel that was launched early to overlap its predecessor counts its wait, so the total can exceed the wall time.
    """
    with profile(activities=[ProfilerActivity.CUDA if settings.cuda else ProfilerActivity.CPU]) as profiler:
        wall_seconds(work, settings, calls)
    times = defaultdict(list)
    for event in profiler.events():
        if not settings.cuda:
            times[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name].append(event.time_range.elapsed_us())
    table = [(name, len(each) / calls, sum(each) / calls) for name, each in times.items()]
    return sorted(table, key=lambda entry: -entry[2])
