"""Gives convolutions to the vendor's library in the form that it runs fastest, and keeps that layout between them.

A node that moves to channels-last is split in two: its op in the new layout, and a copy of that in the old one. Readers
that can, read the former. The copy serves the rest, such as outputs and fallbacks, and is dead code otherwise.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, Operand, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS
from fusewright.ir.sizes import Size, ceil_div, hint
from fusewright.lower.origins import aligned
from fusewright.lower.registry import aten

CHANNELS_LAST = (0, 2, 3, 1)
# Weights are converted on every call. This many bytes of them are converted together, so that they share a launch.
WEIGHT_BATCH_BYTES = 32 << 20


class Preferences(NamedTuple):
    """What a device's library likes, for one convolution."""

    channels_last: bool = False
    separate_bias: bool = False  # it would add the bias in a kernel of its own
    channel_multiple: int = 1  # it is slow with fewer input channels


def rearrange_convolutions(graph: Graph, preferences: Callable[[Node], Preferences]) -> None:
    """`preferences` is asked about each call of a two-dimensional convolution, whose operands are input and weight."""
    if calls := {node: preferences(node) for node in graph.nodes if _is_convolution(node)}:
        # All move or none does, because each change of layout costs a pass over the activations.
        moves = any(wish.channels_last for wish in calls.values())
        _Rearranger(graph, calls, moves).run()


def _is_convolution(node: Node) -> bool:
    if node.op != "call" or node.fallback.op is not aten.convolution.default or len(node.fallback.args) != 9:
        return False
    is_plain = all(arg in (Operand(position), None) for position, arg in enumerate(node.fallback.args[:3]))
    return is_plain and all(arg.dtype == node.args[0].dtype for arg in node.args) and len(node.args[0].sizes) == 4


def _result_layout(call: Node) -> Layout:
    (promise,) = call.fallback.results
    assert promise and promise.layout
    return promise.layout


def _channels_last(layout: Layout) -> Layout:
    return Layout.dense(layout.sizes, CHANNELS_LAST)


def _in_blocks(x: Value, stride: list[int], before: list[Size], blocks: list[Size], channels: int) -> Value:
    """`x` padded with zeros and cut into blocks of `stride` pixels, which become channels."""
    from fusewright.lower.rules.shapes import constant_pad  # with every rule, which `import fusewright` must not load

    after = [
        count * step - size - skip for count, step, size, skip in zip(blocks, stride, x.sizes[2:], before, strict=True)
    ]
    x = constant_pad(x, [before[1], after[1], before[0], after[0], 0, channels - x.sizes[1]])
    x = x.unflatten(3, (blocks[1], stride[1])).unflatten(2, (blocks[0], stride[0])).permute([0, 2, 4, 1, 3, 5])
    return x.reshape((*x.sizes[:3], channels * math.prod(stride))).permute([0, 3, 1, 2])


def _with_more_channels(call: Node, multiple: int, x: Value, weight: Value, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """A strided convolution of few channels, such as a network's first, is an unstrided one of blocks of pixels."""
    stride, padding, dilation = (list(pair) * (2 // len(pair)) for pair in rest[:3])
    channels, (transposed, _, groups) = x.sizes[1], rest[3:]
    if not isinstance(channels, int) or not 0 < channels < multiple or transposed or groups != 1 or dilation != [1, 1]:
        return x, weight, rest
    if not all(isinstance(step, int) and 1 < step <= hint(k) for step, k in zip(stride, weight.sizes[2:], strict=True)):
        return x, weight, rest
    while channels * math.prod(stride) % multiple:
        channels += 1
    taps = [ceil_div(size, step) for size, step in zip(weight.sizes[2:], stride, strict=True)]
    blocks = [size + count - 1 for size, count in zip(_result_layout(call).sizes[2:], taps, strict=True)]
    x, weight = _in_blocks(x, stride, padding, blocks, channels), _in_blocks(weight, stride, [0, 0], taps, channels)
    return x, weight, ([1, 1], [0, 0], *rest[2:])


class _Rearranger:
    def __init__(self, graph: Graph, calls: dict[Node, Preferences], moves: bool) -> None:
        self.graph, self.calls, self.moves = graph, calls, moves
        self.moved: dict[Node, Node] = {}
        self.biases: dict[Node, Value] = {}
        overwritten = {node.base for node in graph.nodes}
        fixed = [call.args[1] for call in calls if call.args[1].node.op == "input"]
        self.pending = [weight for weight in fixed if weight.node not in overwritten]  # not yet converted
        self.weights: dict[View, Value] = {}

    def run(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in nodes:
            if node in self.calls:
                self.convolution(node)
            elif node.op == "result" and node.args[0].node in self.calls:
                self.result(node)
            elif self.moves and (node.op in ELEMENTWISE or node.op == "concat"):
                self.follow(node)
            elif node.op in REDUCTIONS:
                node.args = tuple(map(self.read, node.args))
            self.graph.nodes.append(node)

    def read(self, view: View) -> View:
        twin = self.moved.get(view.node)
        found = None if twin is None else aligned(view, twin.whole)
        return view if found is None else found

    def move(self, node: Node, x: Value) -> None:
        self.moved[node] = self.graph.append(x.node, node.source)
        node.op, node.args, node.attr = "cast", (x,), None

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
        wish, rest, (promise,) = self.calls[call], call.fallback.args[3:], call.fallback.results
        assert promise and promise.layout
        x, weight, *bias = (Value(*self.read(arg)) for arg in call.args)
        if bias and wish.separate_bias:
            self.biases[call] = bias.pop()
        if self.moves:
            x, weight, rest = _with_more_channels(call, wish.channel_multiple, x, weight, rest)
            x, weight = self.converted(x, call), self.converted_weight(weight, call)
            promise = promise._replace(layout=_channels_last(promise.layout), exact=False)
        call.args, operands = (x, weight, *bias), (Operand(0), Operand(1), Operand(2) if bias else None)
        call.attr = replace(call.fallback, args=(*operands, *rest), results=(promise,))

    def result(self, node: Node) -> None:
        call = node.args[0].node
        if self.moves or call in self.biases:
            x = Value(*replace(node, layout=_result_layout(call), source=None).whole)
            if (bias := self.biases.get(call)) is not None:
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
