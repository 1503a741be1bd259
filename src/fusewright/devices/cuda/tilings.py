"""When the tiled template is used, and with which tiles. All by hints."""

from fusewright import heuristics
from fusewright.devices.cuda.tiled import DTYPES
from fusewright.heuristics import LIBRARY, Candidate, Problem, Tiling
from fusewright.ir.build import Value
from fusewright.ir.sizes import hint, symbols_of


def can_tile(a: Value, b: Value, capability: tuple[int, int]) -> bool:
    if any(symbol.args[2] is None for symbol in symbols_of((*a.sizes, *b.sizes))):
        return False  # a size depends on data
    return capability == (9, 0) and a.dtype in DTYPES and _can_map(a) and _can_map(b)


def _can_map(operand: Value) -> bool:
    """Whether the copy engine can read it, if its buffer is aligned. Any other is read several times more slowly."""
    *batch, down, along = map(hint, operand.strides)
    least, most = sorted((down, along))
    aligned = all(step >= 0 and step % 8 == 0 for step in (*batch, most, hint(operand.layout.offset)))
    # A node with no source is a rule's own conversion, which the library would not have to store.
    in_memory = operand.node.op not in ("full", "iota") and operand.node.source is not None
    return in_memory and least == 1 and aligned and min(map(hint, operand.sizes[-2:])) > 1


@heuristics.register("tiled", device="sm_90")
def _hopper(problem: Problem) -> list[Candidate]:
    return [LIBRARY, Tiling(128, 128, teams=2, cluster=2)]
