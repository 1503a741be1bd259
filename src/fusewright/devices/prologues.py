"""What devices ask about a product's operands before they take one in as a prologue. All by hints."""

from collections.abc import Container

from fusewright.ir.graph import Node
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.product import Product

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


def only_moves(node: Node) -> bool:
    """Whether `node` only copies or gathers."""
    while node.op == "cast" and node.args[0].dtype == node.dtype:
        node = node.args[0].node
    return node.op == "gather"


def follows_groups(node: Node) -> bool:
    """Whether `node` is elementwise work on a product in groups, of which it could be the epilogue."""
    pending = [node]
    for found in pending:
        if found.op == "matmul" and Product.of(found).groups:
            return True
        if found.op in ELEMENTWISE and len(pending) < 4 * SEARCH:
            pending += [arg.node for arg in found.args if arg.node not in pending]
    return False
