"""Gives convolutions to the vendor's library in the form that it runs fastest, and keeps it between them.

One that can be written as a product becomes a choice between that and its call, which the planner then makes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, Operand, Promise, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import AVOIDABLE, ELEMENTWISE, REDUCTIONS
from fusewright.ir.sizes import hint
from fusewright.lower.registry import aten
from fusewright.plan.convolution_forms import CHANNELS_LAST, as_product, result_layout, with_more_channels
from fusewright.plan.layouts import Mover

# Where the stride stands among each op's arguments. It is followed by the same five in both.
_STRIDE_AT = {aten.convolution.default: 3, aten.convolution_backward.default: 4}
# The stride, padding, dilation and output padding that change nothing, by their distance from the stride.
_NEUTRAL = {0: 1, 1: 0, 2: 1, 4: 0}
# Weights are converted on every call. This many bytes of them are converted together, so that they share a launch.
WEIGHT_BATCH_BYTES = 32 << 20


class Preferences(NamedTuple):
    """What a device's library likes, for one convolution."""

    channels_last: bool = False
    separate_bias: bool = False  # it would add the bias in a kernel of its own
    channel_multiple: int = 1  # it is slow with fewer input channels
    as_product: bool = False  # a template for products may take it, if it can be written as one


def rearrange_convolutions(graph: Graph, preferences: Callable[[View, View], Preferences]) -> None:
    """`preferences` is asked about the input and the weight of each convolution in one or two dimensions."""
    calls = {node: preferences(*_input_and_weight(node)) for node in graph.nodes if _is_convolution(node)}
    if calls or any(map(_is_avoidable, graph.nodes)):
        # All move or none does, because each change of layout costs a pass over the activations.
        moves = any(wish.channels_last for wish in calls.values())
        _Rearranger(graph, calls, moves).run()


def _is_avoidable(node: Node) -> bool:
    return node.op == "cast" and node.attr is AVOIDABLE


def _is_convolution(node: Node) -> bool:
    """Or the gradients of one."""
    if node.op != "call" or len(node.fallback.args) < _STRIDE_AT.get(node.fallback.op, math.inf) + 6:
        return False
    is_plain = all(arg in (Operand(position), None) for position, arg in enumerate(node.fallback.args[:3]))
    return is_plain and all(arg.dtype == node.args[0].dtype for arg in node.args) and len(node.args[0].sizes) in (3, 4)


def _is_backward(call: Node) -> bool:
    return call.fallback.op is aten.convolution_backward.default


def _input_and_weight(call: Node) -> tuple[View, ...]:
    return call.args[_is_backward(call) :][:2]


def _as_images(call: Node) -> None:
    """Makes a convolution in one dimension one of images with a single row, since only those can be channels-last."""
    args, at = list(call.fallback.args), _STRIDE_AT[call.fallback.op]
    for offset, neutral in _NEUTRAL.items():
        args[at + offset] = [neutral, *args[at + offset]]
    call.args = tuple(Value(*x).unsqueeze(2) if len(x.sizes) == 3 else x for x in call.args)
    call.attr = replace(call.fallback, args=tuple(args))


def _promised_channels_last(promise: Promise | None) -> Promise | None:
    if not (promise and promise.layout and len(sizes := promise.layout.sizes) > 2):
        return promise
    sizes = sizes if len(sizes) == 4 else (*sizes[:2], 1, sizes[2])
    return promise._replace(layout=Layout.dense(sizes, CHANNELS_LAST), exact=False)


def _channels_last(layout: Layout) -> Layout:
    return Layout.dense(layout.sizes, CHANNELS_LAST)


def _undoes_channels_last(node: Node) -> bool:
    """Whether it copies from channels-last to another layout, as a backward pass does with what was saved."""
    if node.op != "cast" or (x := node.args[0]).dtype != node.dtype or len(x.sizes) != 4:
        return False
    wanted = _channels_last(x.layout)
    return x.layout.same_elements(wanted) and not node.layout.same_elements(wanted)


class _Rearranger(Mover):
    def __init__(self, graph: Graph, calls: dict[Node, Preferences], moves: bool) -> None:
        super().__init__(graph)
        self.calls, self.moves = calls, moves
        self.biases: dict[Node, Value] = {}
        for call in calls if moves else ():
            if len(call.args[0].sizes) == 3:
                _as_images(call)
            call.attr = replace(call.fallback, results=tuple(map(_promised_channels_last, call.fallback.results)))
        overwritten = {node.base for node in graph.nodes}
        fixed = [weight for _, weight in map(_input_and_weight, calls) if weight.node.op == "input"]
        self.pending = [weight for weight in fixed if weight.node not in overwritten]  # not yet converted
        self.weights: dict[View, Value] = {}

    def run(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        follows = self.moves
        for node in nodes:
            if node in self.calls:
                (self.gradients if _is_backward(node) else self.convolution)(node)
            elif node.op == "result" and node.args[0].node in self.calls:
                self.result(node)
            elif _is_avoidable(node):
                self.moved[node], node.attr, follows = node.args[0].node, None, True
            elif self.moves and _undoes_channels_last(node):
                node.args = tuple(map(self.read, node.args))
                self.reorder(node, CHANNELS_LAST)
            elif follows and (node.op in ELEMENTWISE or node.op == "concat"):
                self.follow(node)
            elif node.op in REDUCTIONS:
                node.args = tuple(map(self.read, node.args))
            self.graph.nodes.append(node)

    def converted(self, x: Value, call: Node) -> Value:
        x = x.copy(_channels_last(x.layout))
        self.graph.append(x.node, call.source)
        return x

    def converted_weight(self, weight: Value, call: Node) -> Value:
        room = WEIGHT_BATCH_BYTES if weight in self.pending else 0
        while self.pending and room > 0:
            early = Value(*self.pending.pop(0))
            self.weights[early] = self.converted(early, call)
            if not early.layout.same_elements(_channels_last(early.layout)):
                room -= hint(early.numel) * early.dtype.itemsize
        return self.weights[weight] if weight in self.weights else self.converted(weight, call)

    def convolution(self, call: Node) -> None:
        wish, rest = self.calls[call], call.fallback.args[3:]
        x, weight, *bias = (Value(*self.read(arg)) for arg in call.args)
        if bias and wish.separate_bias:
            self.biases[call] = bias.pop()
        if self.moves:
            x, weight, rest = with_more_channels(call, wish.channel_multiple, x, weight, rest)
            x, weight = self.converted(x, call), self.converted_weight(weight, call)
        call.args, operands = (x, weight, *bias), (Operand(0), Operand(1), Operand(2) if bias else None)
        call.attr = replace(call.fallback, args=(*operands, *rest))

    def gradients(self, call: Node) -> None:
        if self.moves:
            call.args = tuple(self.converted(Value(*self.read(arg)), call) for arg in call.args)

    def result(self, node: Node) -> None:
        call, rank = node.args[0].node, len(node.layout.sizes)
        if rank > 1 and (self.moves or call in self.biases):
            x = Value(*replace(node, layout=result_layout(call, node.position), source=None).whole)
            if self.moves and self.calls[call].as_product and not _is_backward(call):
                x = x if (product := as_product(call)) is None else product
            if x.ndim > rank:
                x = x.squeeze([2]).copy()
            if (bias := self.biases.get(call)) is not None:
                x = x + bias.unflatten(0, (bias.sizes[0], *[1] * (rank - 2)))
            self.move(node, x)
