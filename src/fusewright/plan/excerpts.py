"""Copies one product out of a graph, so that the ways to compute it can be timed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusewright.ir.graph import Attribute, Fallback, Graph, Node, Operand, View, map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.product import windows_of
from fusewright.ir.sizes import Expr, hint

# Of an operand's offset only the alignment matters.
_ALIGNMENT = 16
# What a rule puts between a call's operands and its result.
_OWN = ("matmul", "cast", "add", "mul")


def excerpt(either: Node, epilogue: Sequence[Node]) -> Graph:
    """The product and its epilogue at their hinted sizes, on flat inputs. Equal layers give equal graphs."""
    graph, copies = Graph([], [], [], [Operand(0)]), dict[Node, Node]()
    operands, windows = {view.node for view in either.args[1:]}, set[Node]()

    def operand(view: View, is_own: bool) -> View:
        layout = _hinted(view.layout)
        if view.node in copies and copies[view.node].op != "input":
            return View(copies[view.node], layout, view.dtype)
        windows.update(windows_of(view.node)[:-1])
        is_own = (is_own and view.node.op in _OWN) or view.node in windows
        if view.node.op == "full" or (is_own and view.node not in operands):
            return View(copy(view.node), layout, view.dtype)
        layout = layout._replace(offset=layout.offset % _ALIGNMENT)
        if view.node not in copies:
            copies[view.node] = Node("input", (), len(graph.inputs), view.dtype, Layout((0,), (1,)), view.node.device)
            graph.inputs.append(copies[view.node])
        flat = copies[view.node]
        elements = -(-hint(layout.span) * view.dtype.itemsize // flat.dtype.itemsize)
        flat.layout = Layout((max(hint(flat.layout.numel), elements),), (1,))
        return View(flat, layout, view.dtype)

    def copy(node: Node) -> Node:
        args = tuple(operand(view, node not in epilogue and node.op != "matmul") for view in node.args)
        copies[node] = Node(node.op, args, _at_hints(node.attr), node.dtype, _hinted(node.layout), node.device)
        return copies[node]

    graph.returned = [[*map(copy, (either, *epilogue))][-1].whole]
    for node in (*graph.inputs, graph.returned[0].node):
        assert isinstance(node, Node)
        graph.append(node, "")
    return graph


def _number(leaf: Any) -> Any:
    return hint(leaf) if isinstance(leaf, Expr) else leaf


def _hinted(layout: Layout) -> Layout:
    return Layout(*map_leaves(_number, tuple(layout)))


def _at_hints(attr: Attribute) -> Attribute:
    if not isinstance(attr, Fallback):
        return _number(attr)
    results = tuple(x._replace(layout=_hinted(x.layout)) if x and x.layout else x for x in attr.results)
    args, kwargs = map_leaves(_number, (attr.args, attr.kwargs))
    return replace(attr, args=args, kwargs=kwargs, results=results)
