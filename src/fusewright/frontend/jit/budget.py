"""Keeps a function that meets ever new shapes from compiling ever new kernels."""

from dataclasses import replace

from fusewright.lower.trace import Trace
from fusewright.options import Options
from fusewright.runtime.caches.kernel_cache import Source
from fusewright.runtime.compiled import Compiled

# This many programs get the best kernels for their shapes, whatever that takes.
FREE_PROGRAMS = 4
# After them, a function may have this many times the kernels of its largest program.
GROWTH = 2


class KernelBudget:
    """Product and attention templates have variants by shape. Past the budget, the vendor's library stands in."""

    def __init__(self) -> None:
        self._kernels: set[Source] = set()
        self._programs = self._largest = 0

    def compile(self, trace: Trace, options: Options) -> Compiled:
        compiled = Compiled(trace, options)
        needed = set(compiled.sources())
        if self._programs >= FREE_PROGRAMS and self._exceeded_by(needed):
            plain = Compiled(trace, replace(options, templates=False))
            if len((fewer := set(plain.sources())) - self._kernels) <= len(needed - self._kernels):
                compiled, needed = plain, fewer
        self._kernels |= needed
        self._programs, self._largest = self._programs + 1, max(self._largest, len(needed))
        return compiled

    def _exceeded_by(self, needed: set[Source]) -> bool:
        return not needed <= self._kernels and len(self._kernels | needed) > GROWTH * max(self._largest, len(needed))
