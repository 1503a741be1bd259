"""Finds the elementwise work that a product's kernel could take in after its sum."""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush

from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.product import windows_of

# An activation or a residual comes within this many nodes.
REACH = 48
# A residual, a scale or a cast costs as little in the norm or the softmax that usually comes next.
_FREE = {"add", "sub", "mul", "div", "fma", "cast"}


class Epilogues:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._readers = graph.nodes, graph.readers()
        self._positions: Mapping[Node, int] = {node: position for position, node in enumerate(graph.nodes)}

    def after(self, result: Node, *, halves: bool = False) -> list[Node]:
        """In order, the nodes that use `result` element for element, up to the first that uses it in another way.

        With `halves`, a node may also use one half of the elements. The list is empty unless it has an activation,
        since only then would the library need a kernel more.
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
            counts = [view.layout.numel for view in (node.whole, *(arg for arg in node.args if arg.node in found))]
            if node.op == "concat" and not halves and self._takes_a_kernel(node):
                return []  # that kernel can do the activation too
            if node.op not in ELEMENTWISE or not all(n == numel or (halves and 2 * n == numel) for n in counts):
                break
            found[node] = None
        following = list(found)[1:]
        return following if any(node.op not in _FREE for node in following) else []

    def _takes_a_kernel(self, concat: Node) -> bool:
        """A padding takes none if it is read in windows, by a convolution's product or by a pooling."""
        readers = self._readers[concat]
        if len(readers) == 1 and readers[0].op == "concat":
            return self._takes_a_kernel(readers[0])
        views = {arg for reader in readers for arg in reader.args if arg.node is concat}
        is_pooled = len(views) > 2 and all(reader.op in ELEMENTWISE for reader in readers)
        return not (is_pooled or any(map(windows_of, readers)))

    def partners(self, products: Mapping[Node, Node]) -> Iterator[tuple[Node, Node]]:
        """Pairs the products of the same rows that meet in an activation. `products` has each result's `matmul`.

        A result whose two halves meet is its own partner.
        """
        taken: set[Node] = set()
        for result, own in products.items():
            operands = dict.fromkeys(arg for node in self.after(result, halves=True) for arg in node.args)
            halves = [x for x in operands if x.node is result and x.layout.numel != result.layout.numel]
            others = [x.node for x in operands if x.node in products and x.node is not result]
            met = [result] if halves else [x for x in others if _are_siblings(own, products[x])]
            if len(halves) in (0, 2) and met and taken.isdisjoint((result, met[0])):
                taken |= {result, met[0]}
                yield result, met[0]


def _are_siblings(a: Node, b: Node) -> bool:
    (rows, columns), (other_rows, other_columns) = a.args, b.args
    return rows == other_rows and columns.layout[:2] == other_columns.layout[:2]
