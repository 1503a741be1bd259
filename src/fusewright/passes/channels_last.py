"""Runs convolutions with channels as the fastest dimension, and keeps that layout between them.

A node that moves is split in two: its op in the new layout, and a copy of that in the old one. Readers that can, read
the former. The copy serves the rest, such as outputs and fallbacks, and is dead code otherwise.
"""

from collections.abc import Callable
from dataclasses import replace

from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, Operand, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS
from fusewright.lower.origins import aligned
from fusewright.lower.registry import aten

CHANNELS_LAST = (0, 2, 3, 1)


def channels_last(graph: Graph, is_faster: Callable[[Node], bool]) -> None:
    """`is_faster` is asked about each call of a two-dimensional convolution, whose operands are input and weight."""
    if calls := {node for node in graph.nodes if _is_convolution(node) and is_faster(node)}:
        _Mover(graph, calls).run()


def _is_convolution(node: Node) -> bool:
    if node.op != "call" or node.attr.op is not aten.convolution.default or len(node.attr.args) < 3:
        return False
    is_plain = all(arg in (Operand(position), None) for position, arg in enumerate(node.attr.args[:3]))
    return is_plain and all(arg.dtype == node.args[0].dtype for arg in node.args) and len(node.args[0].sizes) == 4


def _with_channels_last(layout: Layout) -> Layout:
    return Layout.dense(layout.sizes, CHANNELS_LAST)


class _Mover:
    def __init__(self, graph: Graph, calls: set[Node]) -> None:
        self.graph, self.calls = graph, calls
        self.moved: dict[Node, Node] = {}
        self.biases: dict[Node, Value] = {}

    def run(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in nodes:
            if node in self.calls:
                self.convolution(node)
            elif node.op == "result" and node.args[0].node in self.calls:
                self.result(node)
            elif node.op in ELEMENTWISE or node.op == "concat":
                self.follow(node)
            elif node.op in REDUCTIONS:
                node.args = tuple(map(self.read, node.args))
            self.graph.nodes.append(node)

    def read(self, view: View) -> View:
        twin = self.moved.get(view.node) if len(view.sizes) == 4 else None
        found = None if twin is None else aligned(view, twin.whole)
        return view if found is None else found

    def move(self, node: Node, x: Value) -> None:
        self.moved[node] = self.graph.append(x.node, node.source)
        node.op, node.args, node.attr = "cast", (x,), None

    def convolution(self, call: Node) -> None:
        spec, operands = call.attr, [Value(*self.read(arg)) for arg in call.args]
        # oneDNN adds the bias at no cost. After cuDNN it would take a kernel of its own.
        if len(operands) == 3 and call.device.type != "cpu":
            self.biases[call] = operands.pop()
            spec = replace(spec, args=(*spec.args[:2], None, *spec.args[3:]))
        for position, x in enumerate(operands[:2]):
            operands[position] = x = x.copy(_with_channels_last(x.layout))
            self.graph.append(x.node, call.source)
        (promise,) = spec.results
        call.args = tuple(operands)
        call.attr = replace(spec, results=(promise._replace(layout=_with_channels_last(promise.layout), exact=False),))

    def result(self, node: Node) -> None:
        x = Value(*replace(node, layout=_with_channels_last(node.layout), source=None).whole)
        if (bias := self.biases.get(node.args[0].node)) is not None:
            x = x + bias.unflatten(0, (bias.sizes[0], 1, 1))
        self.move(node, x)

    def follow(self, node: Node) -> None:
        """An op takes the order of dimensions from the first operand that has moved and is not broadcast."""
        before, node.args = node.args, tuple(map(self.read, node.args))
        for old, new in zip(before, node.args, strict=True):
            if new is not old and all(step != 0 or size == 1 for size, step in zip(*new.layout[:2], strict=True)):
                layout = Layout.dense(node.layout.sizes, new.layout.order)
                self.move(node, Value(*replace(node, layout=layout, source=None).whole))
                break
