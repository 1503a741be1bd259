"""Finds the elementwise work that a product's kernel could take in after its sum."""

from collections.abc import Mapping
from heapq import heappop, heappush

from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import ELEMENTWISE

# An activation or a residual comes within this many nodes.
REACH = 48
# A residual, a scale or a cast costs as little in the norm or the softmax that usually comes next.
_FREE = {"add", "sub", "mul", "div", "fma", "cast"}


class Epilogues:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._readers = graph.nodes, graph.readers()
        self._positions: Mapping[Node, int] = {node: position for position, node in enumerate(graph.nodes)}

    def after(self, result: Node) -> list[Node]:
        """In order, the nodes that use `result` element for element, up to the first that uses it in another way.

        The list is empty unless it has an activation, since only then would the library need a kernel more.
        """
        found, pending = {result: None}, list[int]()
        node, numel = result, result.layout.numel
        while len(found) <= REACH:
            for reader in self._readers[node]:
                if self._positions[reader] not in pending:
                    heappush(pending, self._positions[reader])
            if not pending:
                break
            node = self._nodes[heappop(pending)]
            views = (node.whole, *(arg for arg in node.args if arg.node in found))
            if node.op not in ELEMENTWISE or any(view.layout.numel != numel for view in views):
                break
            found[node] = None
        following = list(found)[1:]
        return following if any(node.op not in _FREE for node in following) else []
