"""What a door holds: a trace made callable, with a case for each range of sizes that it has been called with."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from fusewright.devices import device_for
from fusewright.ir.sizes import hint
from fusewright.lower.trace import Trace
from fusewright.options import Options
from fusewright.program.assemble import Pipeline
from fusewright.program.cases import Cases
from fusewright.program.program import Program
from fusewright.runtime.autotune import Tuner
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.caches.kernel_cache import Source
from fusewright.runtime.caches.program_cache import case_for
from fusewright.runtime.entry_script import write_dispatch
from fusewright.runtime.executable import Executable
from fusewright.runtime.inspect.logbook import logger
from fusewright.runtime.inspect.tap import Tap

# For this many combinations of sizes, the case is found without evaluating any condition.
MAX_REMEMBERED_SIZES = 1024


class Compiled:
    """`run` trusts that its inputs have the trace's dtypes, devices and layouts, and that no written one overlaps."""

    run: Callable[..., tuple[Any, ...]]

    def __init__(self, trace: Trace, options: Options, restrides: bool = False) -> None:
        """Plans the case for the symbols' hints. With `restrides`, an input with other strides is copied."""
        self.symbols = tuple(trace.symbols)
        self._cases = cases = _GrowingCases(trace, options, restrides)
        self._find = lru_cache(MAX_REMEMBERED_SIZES)(cases.find)
        first = self._find(*map(hint, self.symbols))
        self.written, self.alignment = first.program.written, first.alignment
        dispatch, self.symbol_values = write_dispatch(trace.inputs, self._find, cases.latest)
        self.run = first.run if cases.is_complete else dispatch

    @property
    def latest(self) -> Executable:
        """The case that ran last, or else the first."""
        return self._cases.latest[0]

    @property
    def program(self) -> Program:
        return self.latest.program

    @property
    def tap(self) -> Tap:
        return self.latest.tap

    def sources(self) -> list[Source]:
        return self.latest.sources()

    def is_planned(self, *values: int) -> bool:
        """Whether a call with these values of `symbols` has its case."""
        return self._cases.planned.find(values) is not None

    def anticipate(self, likely: Iterable[Sequence[int]]) -> None:
        """Compile kernels for these values of `symbols`, as many as can be compiled side by side."""
        wanted: dict[Source, None] = {}
        for values in likely:
            if case := self._cases.planned.find(values):
                wanted.update(dict.fromkeys(x for x in case.sources(values) if x not in kernel_cache.load(())))
            if len(wanted) >= len(os.sched_getaffinity(0)):
                break
        kernel_cache.load(wanted)

    def prepare(self, *inputs: Any) -> None:
        """Plan, compile, load and bind all that can be without running anything."""
        self._find(*self.symbol_values(*inputs)).prepare(*inputs)


class _GrowingCases:
    """Plans one more case whenever a call meets the conditions of none."""

    def __init__(self, trace: Trace, options: Options, restrides: bool) -> None:
        self._trace, self._restrides = trace, restrides
        # The devices are those of now, even if a later case is planned after a plug-in's `with` block has ended.
        self._pipeline = Pipeline(lru_cache(None)(device_for), options, Tuner() if options.autotune else None)
        self.planned = Cases[Executable](trace.symbols)
        self.latest: list[Executable] = []
        self.is_complete = False

    def find(self, *values: int) -> Executable:
        if found := self.planned.find(values):
            return found
        options = self._pipeline.options
        if self.latest and options.logbook:
            sizes = ", ".join(f"{symbol} = {value}" for symbol, value in zip(self.planned.symbols, values, strict=True))
            logger.info("%s plans another case, for the sizes %s", options.logbook.name, sizes)
        with collector_paused():
            conditions, program = case_for(self._trace, self.planned.to_plan_for(values), self._pipeline)
        made = Executable(program, self._pipeline.devices, options, self._restrides, self._trace)
        self.planned.add(conditions, made)
        _release_free_memory()
        if not self.latest:
            self.latest.append(made)
            self.is_complete = not conditions
        return made


def _release_free_memory() -> None:
    """Have glibc give back the holes in its heap.

    It keeps tensors of up to 32 MiB there. Once the lasting objects of a compilation lie between them, a freed one
    stays resident, and a slightly larger one does not fit its place.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that last, and each full collection would walk the user's whole heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
