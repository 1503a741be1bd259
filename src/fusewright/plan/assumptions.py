"""Questions about sizes. Each answer is recorded as a condition, so the range of sizes that it holds for is known."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir.sizes import Expr, Size, evaluate, minimum, provably_le, symbols_of


class Refusal(NamedTuple):
    """Why a scheduler or a template does not take some work. `explain` shows it."""

    reason: str


class Assumptions:
    """Answers questions about sizes for one call, and collects the conditions under which the answers stay true."""

    def __init__(self, values: Mapping[Expr, int]) -> None:
        self._values = values
        self.conditions: dict[Expr, None] = {}  # each is >= 0

    def at_most(self, a: Size, b: Size) -> bool:
        holds = evaluate(b - a, self._values) >= 0
        if isinstance(condition := b - a if holds else a - b - 1, Expr):
            self.conditions[condition] = None
        return holds

    def divides(self, divisor: int, *sizes: Size) -> bool:
        return self.at_most(sum(minimum(size % divisor, 1) for size in sizes), 0)

    def bucket(self, size: Size, bounds: Sequence[int]) -> int:
        """The first of the rising `bounds` that is at least `size`, or the last."""
        return next((bound for bound in bounds[:-1] if self.at_most(size, bound)), bounds[-1])

    def exactly(self, size: Size) -> int:
        """Specialise on a size. Each of its values then costs a compilation."""
        value = evaluate(size, self._values)
        self.at_most(size, value)
        self.at_most(value, size)
        return value


class CaseAssumptions(Assumptions):
    """For planning, which comes before the program has run and so before some sizes are known.

    A size that has no value counts as large: it is at most another only if that can be proved.
    """

    def __init__(self, values: Mapping[Expr, int]) -> None:
        super().__init__(values)
        self.ones: set[Expr] = set()  # symbols that the case should be planned again for, with 1 in their place

    def knows(self, size: Size) -> bool:
        return symbols_of([size]) <= self._values.keys()

    def at_most(self, a: Size, b: Size) -> bool:
        if provably_le(a, b):
            return True
        return self.knows(b - a) and not provably_le(b + 1, a) and super().at_most(a, b)

    def trial(self) -> "CaseAssumptions":
        """For questions whose answers are not to become conditions."""
        return CaseAssumptions(self._values)

    def separate_ones(self, size: Size) -> None:
        """An axis of constant extent 1 disappears from kernels, so a symbol that is 1 gets a case of its own."""
        for unknown in sorted(symbols_of([size]), key=str):
            if self.at_most(unknown, 1) and self.at_most(1, unknown):
                self.ones.add(unknown)
