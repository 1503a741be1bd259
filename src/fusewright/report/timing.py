"""Clocks: a call's time, each kernel's, and the most that a device can do."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import profiling
from fusewright.report.model import Entry, Findings, Limit
from fusewright.report.subject import Subject
from fusewright.runtime.inspect.tap import Action, observing

# A measurement is repeated this often, or less once it has taken this many seconds.
MIN_ROUNDS, MAX_ROUNDS, PATIENCE = 3, 25, 0.5
# Enough for a CUDA graph to be recorded, even if an input is seen to move first.
WARM_UP_CALLS = 6
# Far more than any cache holds.
STREAMED_BYTES = {"cuda": 512 << 20, "cpu": 128 << 20}
# A product is made larger until it takes this many seconds.
LONG_PRODUCT, LARGEST_PRODUCT = 1e-3, 8192
_RANGE = "fusewright step "


def _rounds() -> Iterator[int]:
    deadline = perf_counter() + PATIENCE
    return (done for done in range(MAX_ROUNDS) if done < MIN_ROUNDS or perf_counter() < deadline)


def _finish(devices: set[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The least time for a call, of `calls` that are made back to back."""
    times = []
    for _ in _rounds():
        _finish({device})
        began = perf_counter()
        for _ in range(calls):
            work()
        _finish({device})
        times.append((perf_counter() - began) / calls)
    return min(times)


@cache
def bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written, in a second."""
    source = torch.ones(STREAMED_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    target = source.neg()
    return 2 * source.nbytes / seconds(lambda: torch.neg(source, out=target), device, 4 if source.is_cuda else 1)


@cache
def flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Of the vendor's matrix product. A kernel can always widen a narrow dtype, so that rate counts too."""
    if dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        return flop_rate(device, torch.bfloat16 if dtype.is_floating_point else torch.float32)
    size, taken, best = 128, 0.0, flop_rate(device, torch.float32) if dtype.itemsize < 4 else 0.0
    while taken < LONG_PRODUCT * (1 if device.type == "cuda" else 10) and size < LARGEST_PRODUCT:
        size *= 2
        x = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
        taken = seconds(partial(torch.mm, x, x.T), device, 4 if x.is_cuda else 1)
        best = max(best, 2 * size**3 / taken)
    return best


def measure(subject: Subject, report: Findings) -> None:
    """Fill in the times and the shares of a report."""
    devices = {entry.device for entry in report.entries}
    on_gpu = any(device.type == "cuda" for device in devices)
    for _ in range(WARM_UP_CALLS if on_gpu else 1):
        _timed(subject, devices)
    calls = [_timed(subject, devices) for _ in _rounds()]
    returned, report.seconds = (statistics.median(times) for times in zip(*calls, strict=True))

    runs = _on_the_gpu(subject, devices) if on_gpu else [_on_the_host(subject) for _ in _rounds()]
    samples: defaultdict[Entry, list[float]] = defaultdict(list)
    for _, run in runs:
        # A function whose Python changes from call to call may have done other work than what is reported.
        for (action, taken), expected, visit in zip(run, subject.actions, report.timeline, strict=False):
            if action.step is expected.step:
                samples[visit.entry].append(taken)
    report.host_seconds = returned if on_gpu else report.seconds * statistics.median(share for share, _ in runs)

    with torch.no_grad(), compat.without_autocast():
        for entry, times in samples.items():
            entry.seconds = taken = statistics.median(times)
            if taken and entry.device.type in STREAMED_BYTES:
                limit = Limit(bandwidth(entry.device), flop_rate(entry.device, entry.dtype))
                report.limits[entry.device, entry.dtype] = limit
                entry.bandwidth_share = entry.bytes_moved / taken / limit.bytes_per_second
                entry.flop_share = entry.flops / taken / limit.flops_per_second


def _timed(subject: Subject, devices: set[torch.device]) -> tuple[float, float]:
    """Seconds until a call returns, and until the devices have finished it."""
    _finish(devices)
    began = perf_counter()
    subject.call()
    returned = perf_counter()
    _finish(devices)
    finished = perf_counter()
    subject.state.restore_again()
    return returned - began, finished - began


# The share of a call spent outside of programs, and each action's seconds.
Run = tuple[float, list[tuple[Action, float]]]


class _Stopwatch:
    """An action may run others, as the branches of a `cond` are. Their time is not its own."""

    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.times: list[float] = []
        self.inside = self._ended = 0.0  # of programs, from the first action of each to its last
        self._open: list[tuple[int, float]] = []

    def __call__(self, action: Action) -> "_Stopwatch":
        self.actions.append(action._replace(memories=None))
        self.times.append(0)
        return self

    def __enter__(self) -> None:
        self._open.append((len(self.times) - 1, perf_counter()))

    def __exit__(self, *error: object) -> None:
        ended, (position, began) = perf_counter(), self._open.pop()
        self.times[position] += ended - began
        if self._open:
            self.times[self._open[-1][0]] -= ended - began
        else:
            self.inside += ended - (began if self.actions[position].is_first else self._ended)
            self._ended = ended


def _on_the_host(subject: Subject) -> Run:
    with observing(stopwatch := _Stopwatch()):
        total, _ = _timed(subject, set())
    return 1 - stopwatch.inside / total, list(zip(stopwatch.actions, stopwatch.times, strict=True))


def _on_the_gpu(subject: Subject, devices: set[torch.device]) -> list[Run]:
    """The profiler has each kernel's own time. Events around a launch would add microseconds, or the host's delay."""
    runs: list[list[Action]] = []

    def ranged(action: Action) -> Any:
        runs[-1].append(action)
        return profiling.profiler_range(f"{_RANGE}{len(runs) - 1} {len(runs[-1]) - 1}")

    def on_device(event: Any) -> float:
        inner = (child for child in event.cpu_children if not child.name.startswith(_RANGE))
        return sum(kernel.duration for kernel in event.kernels) + sum(map(on_device, inner))

    kinds = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kinds, acc_events=True) as profiler, observing(ranged):
        for _ in range(MIN_ROUNDS):
            runs.append([])
            _timed(subject, devices)
    events = {event.name: event for event in profiler.events() or () if event.name.startswith(_RANGE)}

    def taken(action: Action, event: Any) -> float:
        return (on_device(event) if action.step.device.type == "cuda" else event.cpu_time_total) / 1e6

    return [
        (0, [(action, taken(action, events[f"{_RANGE}{number} {at}"])) for at, action in enumerate(run)])
        for number, run in enumerate(runs)
    ]
