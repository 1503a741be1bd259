"""Compute equal nodes once, and read through copies that change nothing."""

from typing import Any

import torch

from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.primitives import ELEMENTWISE

_UNIQUE = {"input", "constant", "empty", "scatter", "call", "result", "written"}


def share(graph: Graph) -> None:
    overwritten = {node.base for node in graph.nodes}
    returned = {view.node for view in graph.returned}
    # An operand may lie at any address, but a wider dtype or a custom op may rely on the alignment of a new tensor.
    aligned = {
        arg.node
        for node in graph.nodes
        for arg in node.args
        if arg.dtype.itemsize > arg.node.dtype.itemsize or (node.op == "call" and node.fallback.op.namespace != "aten")
    }
    replaced: dict[Node, Node] = {}
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        if any(arg.node in replaced for arg in node.args):
            node.args = tuple(View(replaced.get(arg.node, arg.node), arg.layout, arg.dtype) for arg in node.args)
        if node.op in _UNIQUE or node in overwritten:
            continue
        if _is_plain_copy(node) and node.args[0].node not in overwritten and node not in aligned:
            twin = node.args[0].node
        else:
            attr = repr(node.attr) if node.op == "full" else node.attr  # 0.0 == -0.0
            twin = seen.setdefault((node.op, node.args, attr, node.dtype, node.layout, node.device), node)
        if twin is not node and (node not in returned or _can_stand_in(twin, node, returned)):
            replaced[node] = twin
            if node in returned:
                returned.add(twin)
    graph.returned = [View(replaced.get(view.node, view.node), *view[1:]) for view in graph.returned]
    graph.nodes = [node for node in graph.nodes if node not in replaced]


def _can_stand_in(twin: Node, node: Node, returned: set[Node]) -> bool:
    """Whether the caller may get `twin` instead, such as the mean that a norm both uses and returns."""
    call = twin.args[0].node.fallback if twin.op == "result" else None
    is_own = twin.op in ELEMENTWISE or (call is not None and call.op is torch.ops.aten.convolution.default)
    return is_own and twin not in returned and twin.layout.same_elements(node.layout)


def _is_plain_copy(node: Node) -> bool:
    """Whether the node's buffer would be the same, byte for byte, as the start of its operand's."""
    if node.op != "cast":
        return False
    source = node.args[0]
    return node.dtype == source.dtype == source.node.dtype and node.layout.same_elements(source.layout)
