"""Gives convolutions to the vendor's library in the form that it runs fastest, and keeps it between them.

A 1x1 convolution becomes a choice between its call and a product, which the planner then makes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.ir.build import Value, either, iota, matmul, where
from fusewright.ir.graph import Graph, Node, Operand, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import AVOIDABLE, ELEMENTWISE, REDUCTIONS
from fusewright.ir.sizes import Size, hint
from fusewright.lower.registry import aten
from fusewright.plan.layouts import Mover

CHANNELS_LAST = (0, 2, 3, 1)
# Weights are converted on every call. This many bytes of them are converted together, so that they share a launch.
WEIGHT_BATCH_BYTES = 32 << 20


class Preferences(NamedTuple):
    """What a device's library likes, for one convolution."""

    channels_last: bool = False
    separate_bias: bool = False  # it would add the bias in a kernel of its own
    channel_multiple: int = 1  # it is slow with fewer input channels
    as_product: bool = False  # a template for products may take it, if each pixel's result needs that pixel alone


def rearrange_convolutions(graph: Graph, preferences: Callable[[Node], Preferences]) -> None:
    """`preferences` is asked about each call of a two-dimensional convolution, whose operands are input and weight."""
    calls = {node: preferences(node) for node in graph.nodes if _is_convolution(node)}
    if calls or any(map(_is_avoidable, graph.nodes)):
        # All move or none does, because each change of layout costs a pass over the activations.
        moves = any(wish.channels_last for wish in calls.values())
        _Rearranger(graph, calls, moves).run()


def _is_avoidable(node: Node) -> bool:
    return node.op == "cast" and node.attr is AVOIDABLE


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


def _is_pointwise(call: Node) -> bool:
    stride, padding, _, transposed, _, groups = call.fallback.args[3:]
    is_plain = set(stride) == {1} and set(padding) == {0} and not transposed and groups == 1 and len(call.args) == 2
    return is_plain and call.args[1].sizes[2:] == (1, 1) and hint(call.args[0].sizes[1]) > 1


def _as_product(call: Node) -> Value:
    """A pointwise convolution in channels-last, as a choice between its call and a product of its pixels."""
    x, weight = (Value(*arg) for arg in call.args)
    images, channels, height, width = x.sizes
    pixels = x.permute(CHANNELS_LAST).reshape((images * height * width, channels))
    y = matmul(pixels, weight.squeeze([2, 3]).permute([1, 0])).reshape((images, height, width, weight.sizes[0]))
    return either(y.permute([0, 3, 1, 2]).copy(_result_layout(call), x.dtype), call.fallback, call.args)


class _Folding(NamedTuple):
    """Along one dimension, so many blocks of `width` pixels that start `step` apart, the first at `-before`."""

    blocks: Size
    width: int
    step: int
    before: int = 0


def _in_blocks(x: Value, down: _Folding, across: _Folding, channels: int, used: int) -> Value:
    """Each block of pixels as the channels of one. Further channels, and a block's columns past `used`, are zeros."""
    from fusewright.lower.rules.shapes import constant_pad  # with every rule, which `import fusewright` must not load

    padding: list[Size] = []
    for (count, width, step, before), size in (across, x.sizes[3]), (down, x.sizes[2]):
        padding += [before, (count - 1) * step + width - size - before]
    x = constant_pad(x, [*padding, 0, channels - x.sizes[1]])
    image, channel, row, column = x.strides
    sizes = (x.sizes[0], down.blocks, across.blocks, channels, down.width, across.width)
    x = x.restride(sizes, (image, row * down.step, column * across.step, channel, row, column))
    if used < across.width:
        x = where(iota(sizes, -1, x.device) < used, x, 0)
    return x.reshape((*sizes[:3], math.prod(sizes[3:]))).permute([0, 3, 1, 2])


def _with_more_channels(call: Node, multiple: int, x: Value, weight: Value, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives a strided convolution of few channels, such as a network's first, blocks of pixels as its channels.

    No pixel may meet a weight of zero that it does not meet in eager, because the product of a NaN is not zero.
    """
    stride, padding, dilation = (list(pair) * (2 // len(pair)) for pair in rest[:3])
    channels, (transposed, _, groups), (height, width) = x.sizes[1], rest[3:], weight.sizes[2:]
    if not isinstance(channels, int) or not 0 < channels < multiple or transposed or groups != 1 or dilation != [1, 1]:
        return x, weight, rest
    if not (isinstance(height, int) and isinstance(width, int) and all(type(n) is int for n in (*stride, *padding))):
        return x, weight, rest
    if not (1 < stride[0] <= height and 1 < stride[1] <= width):
        return x, weight, rest
    rows, columns = _result_layout(call).sizes[2:]
    if height % stride[0] == 0 and width % stride[1] == 0:  # the windows are made of whole blocks, which do not overlap
        while channels * math.prod(stride) % multiple:
            channels += 1
        taps = [_Folding(size // step, step, step) for size, step in zip((height, width), stride, strict=True)]
        down = _Folding(rows + taps[0].blocks - 1, stride[0], stride[0], padding[0])
        across = _Folding(columns + taps[1].blocks - 1, stride[1], stride[1], padding[1])
        used, rest = stride[1], ([1, 1], [0, 0], *rest[2:])
    else:  # each row of a window is a block
        block = next(size for size in range(width, width + multiple) if channels * size % multiple == 0)
        taps = [_Folding(height, 1, 1), _Folding(1, block, block)]
        down, across = _Folding(x.sizes[2], 1, 1), _Folding(columns, block, stride[1], padding[1])
        used, rest = width, ([stride[0], 1], [padding[0], 0], *rest[2:])
    return _in_blocks(x, down, across, channels, used), _in_blocks(weight, taps[0], taps[1], channels, used), rest


class _Rearranger(Mover):
    def __init__(self, graph: Graph, calls: dict[Node, Preferences], moves: bool) -> None:
        super().__init__(graph)
        self.calls, self.moves = calls, moves
        self.biases: dict[Node, Value] = {}
        overwritten = {node.base for node in graph.nodes}
        fixed = [call.args[1] for call in calls if call.args[1].node.op == "input"]
        self.pending = [weight for weight in fixed if weight.node not in overwritten]  # not yet converted
        self.weights: dict[View, Value] = {}

    def run(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        follows = self.moves
        for node in nodes:
            if node in self.calls:
                self.convolution(node)
            elif node.op == "result" and node.args[0].node in self.calls:
                self.result(node)
            elif _is_avoidable(node):
                self.moved[node], node.attr, follows = node.args[0].node, None, True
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
            if self.moves and self.calls[call].as_product and _is_pointwise(call):
                x = _as_product(call)
            if (bias := self.biases.get(call)) is not None:
                x = x + bias.unflatten(0, (bias.sizes[0], 1, 1))
            self.move(node, x)
