"""From kernels to loaded functions: schedules are kept by their conditions, and binaries by their source."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fusewright.counters import counters
from fusewright.devices.protocol import Device
from fusewright.fusion.geometry import record_evaluator
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import Expr, evaluator
from fusewright.plan.assumptions import Assumptions
from fusewright.runtime.caches import disk_cache

_BANNER = re.compile(r"\A(//.*\n)*")


class Source(NamedTuple):
    device: Device
    name: str
    text: str  # without its banner, which names the user's lines


@dataclass(frozen=True, eq=False)
class Schedule:
    """Launches that are right for every size at which all the conditions are at least 0."""

    launches: Sequence[Launch]
    sources: Sequence[Source]
    conditions: Callable[..., tuple[int, ...]]
    numbers: Callable[..., tuple[tuple[tuple[int, ...], Any, int], ...]]  # values, geometry, scratch


_loaded: dict[Source, Any] = {}
_compiling = threading.Lock()


def _unlock_in_child() -> None:
    global _compiling
    _compiling = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def source_of(device: Device, launch: Launch) -> Source:
    return Source(device, launch.name, _BANNER.sub("", launch.source))


@lru_cache(maxsize=4096)
def _schedules(device: Device, kernels: tuple[Kernel, ...], symbols: tuple[Expr, ...]) -> list[Schedule]:
    return []


def schedule(device: Device, kernels: tuple[Kernel, ...], symbols: tuple[Expr, ...], values: Sequence[int]) -> Schedule:
    known = _schedules(device, kernels, symbols)
    for candidate in known:
        if min(candidate.conditions(*values), default=0) >= 0:
            return candidate
    sizes = Assumptions(dict(zip(symbols, values, strict=True)))
    launches = device.schedule(kernels, sizes)
    sources = [source_of(device, launch) for launch in launches]
    numbers = tuple((tuple(launch.values), launch.geometry, launch.scratch) for launch in launches)
    made = Schedule(launches, sources, evaluator(tuple(sizes.conditions), symbols), record_evaluator(numbers, symbols))
    known.append(made)
    return made


def load(sources: Iterable[Source]) -> dict[Source, Any]:
    """Makes sure that these are among the loaded functions, and returns all of those."""
    if missing := [source for source in dict.fromkeys(sources) if source not in _loaded]:
        with _compiling:
            for source, binary in binaries([source for source in missing if source not in _loaded]).items():
                provide(source, binary)
    return _loaded


def provide(source: Source, binary: bytes) -> None:
    """Load a function that was compiled elsewhere."""
    if source not in _loaded:
        _loaded[source] = source.device.toolchain.load(binary, source.name)


def binaries(sources: Sequence[Source]) -> dict[Source, bytes]:
    """From the disk, or else compiled side by side."""
    keys = {source: disk_cache.key(source.device.toolchain.identity, source.text) for source in sources}
    found = {source: binary for source in sources if (binary := disk_cache.read(keys[source])) is not None}
    counters.disk_hits += _count_kernels(found)
    if absent := sorted(set(sources) - found.keys(), key=lambda source: -len(source.text)):
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "fusewright-compile")
        try:
            built = pool.map(lambda source: source.device.toolchain.compile(source.text, source.name), absent)
            found |= zip(absent, built, strict=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the compilers
        counters.kernels_compiled += _count_kernels(absent)
        disk_cache.write({keys[source]: found[source] for source in absent})
    return found


def _count_kernels(sources: Iterable[Source]) -> int:
    return sum(source.name not in dict(source.device.support) for source in sources)
