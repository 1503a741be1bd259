"""What devices ask about a product's operands before they take one in as a prologue. All by hints."""

from collections.abc import Container

from fusewright.ir.graph import Node
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import Size, product

# How many nodes to look through.
SEARCH = 16


def own_lines(own: Layout, other: Layout) -> Size:
    """How many lines of one operand meet the same line of the other."""
    dims = zip(own.sizes[:-1], own.strides, other.sizes, other.strides, strict=False)
    return product(size for size, step, theirs, their_step in dims if step != 0 and 0 in (theirs - 1, their_step))


def may_follow(node: Node, ops: Container[str]) -> bool:
    """Whether computing `node` in another's kernel may bring one of these ops along."""
    pending = [node]
    for found in pending:
        if found.op in ops or len(pending) > SEARCH:
            return True
        if found.op in ELEMENTWISE or found.op == "concat":
            pending += [arg.node for arg in found.args if arg.node not in pending]
    return False
