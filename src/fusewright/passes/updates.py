"""Moves the write of an update such as `x[rows] = f(x[rows])` up to where its values are computed.

The kernel that computes them for another reader can then store them too. A recurrent state is so read once and written
once, even if the program writes it back only at its end.
"""

from collections import defaultdict

from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import ELEMENTWISE


def hoist_updates(graph: Graph) -> None:
    if not (updates := [node for node in graph.nodes if is_update(node)]):
        return
    readers, positions = graph.readers(), {node: position for position, node in enumerate(graph.nodes)}
    following: defaultdict[Node, list[Node]] = defaultdict(list)
    for update in updates:
        earlier = [*(arg.node for arg in update.args), *(x for x in readers[update.args[0].node] if x is not update)]
        if set(updates).isdisjoint(earlier):
            following[max(earlier, key=positions.__getitem__)].append(update)
    moved = {update for group in following.values() for update in group}
    graph.nodes = [each for node in graph.nodes if node not in moved for each in (node, *following.get(node, ()))]


def names_each_element_once(scatter: Node) -> bool:
    """Whether no two points of an indexed write can have the same element."""
    (target, _, *indices), indexing = scatter.args, scatter.indexing
    if indexing.fold or len(indices) != 1:
        return False
    is_one_index = all(size == 1 or step == 0 for size, step in zip(*indices[0].layout[:2], strict=True))
    return indexing.distinct or (is_one_index and not target.layout.may_overlap)


def is_update(node: Node) -> bool:
    if node.op != "scatter" or not names_each_element_once(node):
        return False
    pending = [node.args[1].node]
    for source in pending:
        if source.op == "gather" and source.args[0] == node.args[0]:
            return True
        if source.op in ELEMENTWISE:
            alike = (arg.node for arg in source.args if arg.node.layout.numel == node.args[0].layout.numel)
            pending += [each for each in alike if each not in pending]
    return False
