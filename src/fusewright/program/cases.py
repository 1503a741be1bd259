"""A trace with symbolic sizes is compiled as a list of cases, each a program for a range of sizes.

Both doors and exported files find the case for a call here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from fusewright.ir.sizes import Expr, Size, evaluator, with_hint
from fusewright.lower.trace import Trace
from fusewright.plan.assumptions import CaseAssumptions
from fusewright.program.assemble import Pipeline
from fusewright.program.program import Program

# Past this many cases for ranges, one more takes all other sizes. So ever new shapes stop compiling.
MAX_RANGES = 12

Kept = TypeVar("Kept")
Values = Mapping[Expr, int]


class Case(NamedTuple):
    conditions: tuple[Size, ...]  # the case is for the sizes at which each is at least 0
    program: Program


def plan_case(trace: Trace, values: Values, pipeline: Pipeline, fixed: Values | None = None) -> Case:
    """The case for a call with these values of the trace's symbols. With no values, it is the case for any call.

    The `fixed` symbols become constants, and so the case is only for their present values.
    """
    fixed = fixed or {}
    hinted = {unknown: with_hint(unknown, value) for unknown, value in values.items() if unknown not in fixed}
    sizes = CaseAssumptions({new: values[old] for old, new in hinted.items()})
    trace_at_hints = trace.with_sizes({**hinted, **fixed})
    planned = pipeline.plan(trace_at_hints, sizes)
    if ones := {old: 1 for old, new in hinted.items() if new in sizes.ones}:
        return plan_case(trace, values, pipeline, {**fixed, **ones})
    exactly = [sign * (unknown - value) for unknown, value in fixed.items() for sign in (1, -1)]
    return Case((*exactly, *sizes.conditions), pipeline.assemble(planned))


class Cases(Generic[Kept]):
    """Finds what is kept for the first case whose conditions a call meets. Several threads may ask at once."""

    def __init__(self, symbols: Sequence[Expr]) -> None:
        self.symbols = symbols
        self._cases: list[tuple[Callable[..., tuple[int, ...]], Kept]] = []

    def add(self, conditions: Sequence[Size], kept: Kept) -> None:
        self._cases.append((evaluator(tuple(conditions), self.symbols), kept))

    def find(self, values: Sequence[int]) -> Kept | None:
        return next((kept for conditions, kept in self._cases if min(conditions(*values), default=0) >= 0), None)

    def to_plan_for(self, values: Sequence[int]) -> Values:
        """What to give `plan_case` for a call that has no case yet."""
        return dict(zip(self.symbols, values, strict=True)) if len(self._cases) < MAX_RANGES else {}
