"""What fusion asks of a device, and what a device makes of a kernel."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fusewright.fusion.geometry import Geometry
from fusewright.fusion.kernel import Kernel
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size
from fusewright.plan.assumptions import Assumptions, Refusal


class Limits(Protocol):
    """A device's say in where a graph is cut. It judges by hints, so every answer must be safe at every size."""

    def takes_prologue(self, product: Node, side: int) -> bool:
        """Whether operand `side` of a `matmul` node may be computed inside its kernel."""

    def pack(self, kernel: Kernel) -> str | None:
        """Independent kernels that get the same name here are offered for one launch. None keeps a kernel alone."""


SCRATCH = (-1, -1)


class Launch(NamedTuple):
    """One compiled function and how to start it. Only what is worth a compilation is in the source."""

    scheduler: str
    name: str
    source: str
    pointers: tuple[tuple[int, int], ...]  # (which kernel of the step, which of its buffers), or SCRATCH
    values: Shape  # integer arguments
    geometry: Geometry
    scratch: Size = 0  # bytes of uninitialised memory, shared by the launches of one step
    parameters: tuple[tuple[str, Size | str], ...] = ()  # by name, for reports


class Scheduler(Protocol):
    """One shape of kernel. A device tries its schedulers in order; the last ones take any kernel at any size."""

    def __call__(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch] | Refusal: ...
