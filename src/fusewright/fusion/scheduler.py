"""What fusion asks of a device, and what a device makes of a kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from fusewright.fusion.geometry import Geometry
from fusewright.fusion.kernel import Kernel
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size
from fusewright.plan.assumptions import Refusal

_Made = TypeVar("_Made")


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
    refusals: tuple[str, ...] = ()  # why a product did not get a template, for reports


def first_to_accept(answers: Iterable[tuple[str, _Made | Refusal]]) -> tuple[_Made | None, dict[str, str]]:
    """Of each scheduler's name and answer, the first answer that is no refusal, and the reasons of those before it."""
    reasons: dict[str, str] = {}
    for name, answer in answers:
        if not isinstance(answer, Refusal):
            return answer, reasons
        reasons[name] = answer.reason
    return None, reasons


def missed_templates(kernel: Kernel, reasons: Mapping[str, str], templates: Sequence[str]) -> tuple[str, ...]:
    """The refusals worth showing: those of a product that no template took, or not the one that planning meant."""
    products = [kernel.ops[at] for at in kernel.find("matmul")]
    missed = products and (reasons.keys() >= set(templates) or any(op.attr for op in products))
    return tuple(f"{name}: {reasons[name]}" for name in templates if name in reasons) if missed else ()
