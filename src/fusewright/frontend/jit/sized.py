"""The programs of a recording that holds for many sizes. Sizes that keep coming get a program of their own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from fusewright import compat
from fusewright.counters import counters
from fusewright.errors import Unsupported
from fusewright.frontend.jit.hot_path import MISS
from fusewright.frontend.jit.naming import Recording
from fusewright.ir.sizes import Expr, with_hint
from fusewright.lower.trace import Trace
from fusewright.options import Options
from fusewright.runtime.compiled import MAX_REMEMBERED_SIZES, Compiled

# A call earns its sizes a point, or this many if the call before it had the same sizes.
STREAK_POINTS = 16
# The first program for fixed sizes takes this many points, the second twice as many, and so on. So the time spent on
# compiling them stays a shrinking share of the whole.
POINTS_FOR_A_PROGRAM = 64
MAX_FIXED_PROGRAMS = 32
# Kernels are compiled ahead for sizes that are these multiples of a call's.
_FACTORS = [1.4 ** (sign * step) for step in range(1, 11) for sign in (1, -1)]


class Sized:
    """What a hot path needs at one combination of sizes. `runs` are the programs of the probes, and the main one."""

    __slots__ = ("fixed", "names", "runs", "sizes")

    def __init__(self, names: dict[str, Any], sizes: tuple[int, ...]) -> None:
        self.names, self.sizes = names, sizes
        self.runs: list[Callable[..., Any]] = []
        self.fixed: Compiled | None = None


class SizedPrograms:
    """Each program is compiled by the first call that needs it.

    With `in_background`, which starts a job unless one is under way, a program that is not ready returns MISS.
    """

    def __init__(
        self,
        recording: Recording,
        options: Options,
        in_background: Callable[[Callable[[], None]], None] | None,
        refuse: Callable[[Unsupported], None],
    ) -> None:
        assert recording.generality
        self._conditions, self._options = recording.generality.conditions, options
        self._in_background, self._refuse = in_background, refuse
        self._traces = [*(probe.trace for probe in recording.probes), recording.trace]
        self._general: list[Compiled | None] = [None] * len(self._traces)
        self._fixed: dict[tuple[int, ...], Compiled] = {}
        # Under `split_at`, a new program would lack the graphs that the server has captured.
        self._most_fixed = MAX_FIXED_PROGRAMS if self._conditions.symbols and not options.split_at else 0
        self._points: dict[tuple[int, ...], int] = {}
        self._has_anticipated = False
        self._previous: tuple[int, ...] = ()
        self.latest: Compiled | None = None
        self.select = lru_cache(MAX_REMEMBERED_SIZES)(self._select)

    def used(self) -> list[Compiled]:
        return list(filter(None, [*self._general[:-1], self.latest]))

    def has_run(self) -> bool:
        return self.latest is not None

    def is_ready(self, sizes: tuple[int, ...]) -> bool:
        return all(self._is_ready(number, sizes) for number in range(len(self._traces)))

    def _is_ready(self, number: int, sizes: tuple[int, ...]) -> bool:
        if (compiled := self._general[number]) is None or not self._in_background:
            return compiled is not None
        return compiled.is_planned(*self._arranged(compiled, sizes))

    def _select(self, *values: int) -> Sized | None:
        if (names := self._conditions.evaluate(values)) is None:
            return None
        sized = Sized(names, tuple(names[symbol] for symbol in self._conditions.symbols))
        sized.runs += [partial(self._run, number, sized.sizes) for number in range(len(self._traces))]
        return sized

    def run_main(self, sized: Sized, *inputs: Any) -> Any:
        sizes = sized.sizes
        points = self._points.pop(sizes, 0) + (STREAK_POINTS if sizes == self._previous else 1)
        self._previous, made = sizes, len(self._fixed)
        if points < POINTS_FOR_A_PROGRAM * (made + 1):
            self._points = self._points if len(self._points) < MAX_REMEMBERED_SIZES else {}
            self._points[sizes] = points
        elif made < self._most_fixed and sizes not in self._fixed:
            self._start(partial(self._fix, sizes, inputs))
        if fixed := self._fixed.get(sizes):
            self.latest = sized.fixed = fixed
            return fixed.run(*inputs)
        is_first, kernels = self._general[-1] is None, counters.kernels_compiled
        result = sized.runs[-1](*inputs)
        self.latest = general = self._general[-1]
        if general and counters.kernels_compiled != kernels and not (is_first or self._has_anticipated):
            self._has_anticipated = True  # its kernels vary with the sizes, and one batch covers the common ones
            self._start(partial(general.anticipate, (self._arranged(general, x) for x in self._around(sized))))
        return result

    def _around(self, sized: Sized) -> Iterator[tuple[int, ...]]:
        """Sizes that the recording holds for, at a growing distance from these."""
        given = [sized.names[name] for name in self._conditions.given]
        for factor in _FACTORS:
            for scaled in range(len(given)):
                values = [round(size * factor) if at == scaled else size for at, size in enumerate(given)]
                if near := self._select(*values):
                    yield near.sizes

    def _arranged(self, compiled: Compiled, sizes: tuple[int, ...]) -> list[int]:
        """In the order of the program's symbols."""
        named = dict(zip(self._conditions.symbols, sizes, strict=True))
        return [named[str(symbol)] for symbol in compiled.symbols]

    def _run(self, number: int, sizes: tuple[int, ...], *inputs: Any) -> Any:
        if not self._is_ready(number, sizes):
            self._start(partial(self._prepare, number, sizes, inputs))
            if self._in_background or self._general[number] is None:
                return MISS
        try:
            return self._general[number].run(*sizes, *inputs)  # type: ignore[union-attr]
        except Unsupported as error:  # from planning another case, before anything has run
            self._refuse(error)
            return MISS

    def _start(self, work: Callable[[], None]) -> None:
        def job() -> None:
            try:
                with compat.without_torch_function():
                    work()
            except Unsupported as error:
                self._refuse(error)

        (self._in_background or (lambda job: job()))(job)

    def _prepare(self, number: int, sizes: tuple[int, ...], inputs: tuple[Any, ...]) -> None:
        trace = self._traces[number]
        hinted = {symbol: with_hint(symbol, value) for symbol, value in _values(trace, sizes).items()}
        compiled = self._general[number] or Compiled(trace.with_sizes(hinted), self._options)
        compiled.prepare(*sizes, *inputs)
        self._general[number] = compiled

    def _fix(self, sizes: tuple[int, ...], inputs: tuple[Any, ...]) -> None:
        trace = self._traces[-1].with_sizes(_values(self._traces[-1], sizes))
        compiled = Compiled(replace(trace, inputs=trace.inputs[len(sizes) :]), self._options)
        compiled.prepare(*inputs)
        self._fixed[sizes] = compiled


def _values(trace: Trace, sizes: tuple[int, ...]) -> dict[Expr, int]:
    """The symbols are the first inputs of each trace."""
    return dict(zip(trace.inputs, sizes, strict=False))  # type: ignore[arg-type]
