"""What devices ask about a product's operands before they take one in as a prologue. All by hints."""

from collections.abc import Container

from fusewright.ir.graph import Node
from fusewright.ir.primitives import ELEMENTWISE

# How many nodes to look through.
SEARCH = 16


def may_follow(node: Node, ops: Container[str]) -> bool:
    """Whether computing `node` in another's kernel may bring one of these ops along."""
    pending = [node]
    for found in pending:
        if found.op in ops or len(pending) > SEARCH:
            return True
        if found.op in ELEMENTWISE or found.op == "concat":
            pending += [arg.node for arg in found.args if arg.node not in pending]
    return False
