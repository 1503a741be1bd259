"""A collective goes on reading its operands until it is waited for, so their memory must not be reused before then."""

from typing import Any

import torch

from fusewright.ir.graph import Fallback, Graph, Node, Operand, View
from fusewright.ir.layout import Layout
from fusewright.passes.reinplace import is_owned

NAMESPACE = "_c10d_functional"


def hold_until_waited(graph: Graph) -> None:
    """Each wait becomes a reader of its collective's operands. What the graph never waits for, it waits for last."""
    if not any(map(_is_collective, graph.nodes)):
        return
    memories = graph.memories()
    latest: dict[Node, Node] = {}  # by memory
    pending: dict[Node, Node] = {}  # from a memory that is being filled, to the collective
    same: dict[Node, View] = {}  # from a wait's result, to its operand
    overwritten = {node.base for node in graph.nodes}

    def hold(wait: Node) -> None:
        if collective := pending.pop(memories[wait.args[0].node], None):
            wait.args += tuple(latest[memories[arg.node]].whole for arg in collective.args)

    for node in graph.nodes:
        node.args = tuple(_through(arg, same) for arg in node.args)
        latest[memories[node]] = node
        if _is_wait(node):
            hold(node)
        elif node.op in ("result", "written") and _is_collective(call := node.args[-1].node):
            operand = call.args[0]
            if not _is_wait(call):
                pending[memories[node]] = call
            elif (
                is_owned(memories[operand.node])
                and overwritten.isdisjoint((node, operand.node))
                and node.layout.same_elements(operand.layout._replace(offset=0))
            ):
                same[node] = operand  # a wait returns its operand, though its fake kernel does not say so
    graph.returned = [_through(view, same) for view in graph.returned]
    for memory, collective in list(pending.items()):
        wait: Any = getattr(torch.ops, NAMESPACE).wait_tensor.default
        spec = Fallback(wait, (Operand(0),), {}, (None,), "nothing else waits for a collective", effectful=True)
        last = Node("call", (latest[memory].whole,), spec, torch.bool, Layout((), ()), memory.device)
        hold(graph.append(last, collective.source))


def is_barrier(node: Node) -> bool:
    """Whether no work may move ahead of it. It may be a wait, or a check that later kernels rely on."""
    if node.op != "call" or not node.fallback.effectful:
        return False
    only_draws = node.fallback.op.namespace == "aten" and torch.Tag.nondeterministic_seeded in node.fallback.op.tags
    return bool(node.fallback.binds) or not only_draws


def _through(view: View, same: dict[Node, View]) -> View:
    if (operand := same.get(view.node)) is None or view.dtype != operand.dtype:
        return view
    return View(operand.node, view.layout._replace(offset=view.layout.offset + operand.layout.offset), view.dtype)


def _is_collective(node: Node) -> bool:
    return node.op == "call" and node.fallback.op.namespace == NAMESPACE


def _is_wait(node: Node) -> bool:
    return _is_collective(node) and node.fallback.op.name() == f"{NAMESPACE}::wait_tensor"
