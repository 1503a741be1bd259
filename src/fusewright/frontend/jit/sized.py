"""The programs of a recording that holds for many sizes. Sizes that keep coming get a program of their own."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from fusewright import compat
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


class Sized:
    """What a hot path needs at one combination of sizes. `runs` are the programs of the probes, and the main one."""

    __slots__ = ("fixed", "names", "points", "runs", "sizes")

    def __init__(self, names: dict[str, Any], sizes: tuple[int, ...]) -> None:
        self.names, self.sizes, self.points = names, sizes, 0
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
        self._most_fixed = 0 if options.split_at else MAX_FIXED_PROGRAMS  # a new program would lack the captures
        self._previous: tuple[int, ...] = ()
        self.latest: Compiled | None = None
        self.select = lru_cache(MAX_REMEMBERED_SIZES)(self._select)

    def used(self) -> list[Compiled]:
        return list(filter(None, [*self._general[:-1], self.latest]))

    def is_ready(self, sizes: tuple[int, ...]) -> bool:
        return all(self._is_ready(number, sizes) for number in range(len(self._traces)))

    def _is_ready(self, number: int, sizes: tuple[int, ...]) -> bool:
        if (compiled := self._general[number]) is None or not self._in_background:
            return compiled is not None
        named = dict(zip(self._conditions.symbols, sizes, strict=True))
        return compiled.is_planned(*(named[str(symbol)] for symbol in compiled.symbols))

    def _select(self, *values: int) -> Sized | None:
        if (names := self._conditions.evaluate(values)) is None:
            return None
        sized = Sized(names, tuple(names[symbol] for symbol in self._conditions.symbols))
        sized.runs += [partial(self._run, number, sized.sizes) for number in range(len(self._traces))]
        return sized

    def run_main(self, sized: Sized, *inputs: Any) -> Any:
        sizes = sized.sizes
        sized.points += STREAK_POINTS if sizes == self._previous else 1
        self._previous = sizes
        made = len(self._fixed)
        if sized.points >= POINTS_FOR_A_PROGRAM * (made + 1) and made < self._most_fixed and sizes not in self._fixed:
            sized.points = 0
            self._start(partial(self._fix, sizes, inputs))
        if fixed := self._fixed.get(sizes):
            self.latest = sized.fixed = fixed
            return fixed.run(*inputs)
        result = sized.runs[-1](*inputs)
        self.latest = self._general[-1]
        return result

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
