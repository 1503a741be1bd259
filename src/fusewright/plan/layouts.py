"""Chooses the layouts of intermediate tensors, which only the program sees.

A node that moves to another layout is split in two: its op in the new layout, and a copy of that in the old one.
Readers that can, read the former. The copy serves the rest, such as outputs and fallbacks, and is dead code otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS
from fusewright.lower.origins import aligned


class Mover:
    """Moves nodes while the graph's list of nodes is being built again."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.moved: dict[Node, Node] = {}

    def read(self, view: View) -> View:
        twin = self.moved.get(view.node)
        found = None if twin is None else aligned(view, twin.whole)
        return view if found is None else found

    def move(self, node: Node, x: Value) -> None:
        self.moved[node] = self.graph.append(x.node, node.source)
        node.op, node.args, node.attr = "cast", (x,), None

    def reorder(self, node: Node, order: Sequence[int]) -> None:
        self.move(node, Value(*replace(node, layout=Layout.dense(node.layout.sizes, order), source=None).whole))

    def follow(self, node: Node) -> None:
        """An op takes the order of dimensions from the first operand that has moved and is not broadcast."""
        before, node.args = node.args, tuple(map(self.read, node.args))
        for old, new in zip(before, node.args, strict=True):
            if new is not old and _is_full(new):
                self.reorder(node, new.layout.order)
                break


def lay_out_rows(graph: Graph) -> None:
    """Where operands differ in layout, eager follows the first. A result that is reduced follows one that suits that.

    Otherwise a residual stream keeps the layout of whatever began it, such as a transposed convolution, and every norm
    reads its rows with a stride.
    """
    unsure = [node for node in graph.nodes if node.op in ELEMENTWISE and len(set(map(_fastest, _full(node)))) > 1]
    if not unsure:
        return
    readers = graph.readers()
    fixed = {view.node for view in graph.returned} | {node.base for node in graph.nodes}
    wishes = {node: dims for node in unsure if node not in fixed and (dims := _reduced_dims(node, readers))}
    if all(_fastest(node.whole) in dims for node, dims in wishes.items()):
        return
    mover, nodes, graph.nodes = Mover(graph), graph.nodes, []
    for node in nodes:
        suitable = [x for x in _full(node) if _fastest(x) in wishes[node]] if node in wishes else []
        if suitable and _fastest(node.whole) not in wishes[node]:
            node.args = tuple(map(mover.read, node.args))
            mover.reorder(node, suitable[0].layout.order)
        elif node.op in ELEMENTWISE and node not in fixed:
            mover.follow(node)
        elif node.op in ELEMENTWISE or node.op in REDUCTIONS:
            node.args = tuple(map(mover.read, node.args))
        graph.nodes.append(node)


def _is_full(x: View) -> bool:
    return all(stride != 0 or size == 1 for size, stride in zip(*x.layout[:2], strict=True))


def _full(node: Node) -> list[View]:
    return [arg for arg in node.args if _is_full(arg)]


def _fastest(x: View) -> int | None:
    return next((dim for dim in reversed(x.layout.order) if x.sizes[dim] != 1), None)


def _reduced_dims(node: Node, readers: Mapping[Node, Sequence[Node]]) -> set[int]:
    """Those along which a reader reduces the node's rows, perhaps after a cast, a scale or a square, as a norm does."""
    dims: set[int] = set()
    for reader in readers[node]:
        if all(arg == node.whole for arg in _full(reader)) and _full(reader):
            dims |= set(reader.dims) if reader.op in REDUCTIONS and len(reader.dims) == 1 else set()
            dims |= _reduced_dims(reader, readers) if reader.op in ("cast", "mul") else set()
    return dims
