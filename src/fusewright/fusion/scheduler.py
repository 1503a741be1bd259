"""What fusion asks of a device, and what a device makes of a kernel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from fusewright.fusion.kernel import Kernel
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Expr, Shape, Size, evaluate, minimum


class Limits(Protocol):
    """A device's say in where a graph is cut. It judges by hints, so every answer must be safe at every size."""

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        """Into how many partial results to split a reduction, whose axis is or is not the fastest in memory."""

    def takes_prologue(self, product: Node, side: int) -> bool:
        """Whether operand `side` of a `matmul` node may be computed inside its kernel."""

    def pack(self, kernel: Kernel) -> str | None:
        """Independent kernels that get the same name here are offered for one launch. None keeps a kernel alone."""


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


class Refusal(NamedTuple):
    reason: str


SCRATCH = (-1, -1)


class Launch(NamedTuple):
    """One compiled function and how to start it. Only what is worth a compilation is in the source."""

    scheduler: str
    name: str
    source: str
    pointers: tuple[tuple[int, int], ...]  # (which kernel of the step, which of its buffers), or SCRATCH
    values: Shape  # integer arguments
    geometry: Shape  # the grid and the like, as the device defines it
    scratch: Size = 0  # bytes of uninitialised memory, shared by the launches of one step
    parameters: tuple[tuple[str, Size | str], ...] = ()  # by name, for reports


class Scheduler(Protocol):
    """One shape of kernel. A device tries its schedulers in order; the last ones take any kernel at any size."""

    def __call__(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch] | Refusal: ...
