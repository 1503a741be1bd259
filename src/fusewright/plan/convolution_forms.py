"""Other ways to write a convolution in channels-last: as a product, or as one with more input channels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir.build import Value, either, iota, make, matmul, where
from fusewright.ir.graph import Node
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import WINDOWS
from fusewright.ir.sizes import Size, hint, product

CHANNELS_LAST = (0, 2, 3, 1)
# A convolution with groups has its input copied first, so it is a product only with so many taps and elements.
MIN_WINDOW_TAPS = 32
MIN_WINDOWED_ELEMENTS = 1 << 17


def result_layout(call: Node, position: int = 0) -> Layout:
    promise = call.fallback.results[position]
    assert promise and promise.layout
    return promise.layout


def as_product(call: Node) -> Value | None:
    """A choice between the call and a product, if the convolution can be written as one."""
    if _has_long_groups(call):
        return _as_groups(call)
    (*_, transposed, _, groups), (x, weight, *bias) = call.fallback.args, (Value(*arg) for arg in call.args)
    if transposed or groups != 1 or bias or hint(x.sizes[1]) <= 1 or (rows := _as_rows(call)) is None:
        return None
    (images, outputs, height, width), depth = result_layout(call).sizes, product(weight.sizes[1:])
    columns = weight.permute(CHANNELS_LAST).reshape((outputs, depth)).permute([1, 0])
    y = matmul(rows.reshape((images * height * width, depth)), columns).reshape((images, height, width, outputs))
    return either(y.permute([0, 3, 1, 2]).copy(result_layout(call), x.dtype), call.fallback, call.args)


def _as_rows(call: Node) -> Value | None:
    """For each pixel of the result, the pixels that it is made from.

    Windows of several pixels need whole vectors of channels, and fixed sizes in all but the batch.
    """
    from fusewright.lower.rules.shapes import constant_pad

    x, (_, channels, *taps) = Value(*call.args[0]), call.args[1].sizes
    stride, padding, dilation = _geometry(call.fallback.args[3:])
    if taps == stride == [1, 1] and padding == [0, 0]:
        return x.permute(CHANNELS_LAST)
    if not all(type(n) is int for n in (*x.sizes[1:], *taps, *stride, *padding, *dilation)) or channels % 8:
        return None
    x = constant_pad(x, [padding[1], padding[1], padding[0], padding[0]])
    (image, channel, row, column), (images, _, height, width) = x.strides, result_layout(call).sizes
    steps = (image, row * stride[0], column * stride[1], row * dilation[0], column * dilation[1], channel)
    windows = x.restride((images, height, width, *taps, channels), steps)
    return make("cast", [windows], WINDOWS, x.dtype, Layout.dense(windows.sizes), x.device)


def _geometry(arguments: Sequence[Any]) -> list[list[Any]]:
    """The stride, the padding and the dilation, each for both dimensions."""
    return [list(pair) * (2 // len(pair)) for pair in arguments[:3]]


def _has_long_groups(call: Node) -> bool:
    """Whether it has groups of long windows along one row, for which cuDNN uses no tensor cores."""
    (stride, padding, dilation, transposed, _, groups), (x, weight, *bias) = call.fallback.args[3:], call.args
    numbers = (groups, *padding, *weight.sizes)
    if bias or transposed or {*stride, *dilation} != {1} or not all(type(n) is int for n in numbers):
        return False
    _, channels, height, taps = map(hint, weight.sizes)
    is_one_row = x.sizes[2] == height == 1 and padding[0] == 0
    is_long = taps >= MIN_WINDOW_TAPS and hint(x.layout.numel) >= MIN_WINDOWED_ELEMENTS
    return is_one_row and is_long and groups > 1 and channels % 8 == 0


def _as_groups(call: Node) -> Value:
    """Such a convolution, as a choice between its call and a product for each group.

    With a group's channels side by side, a window is one run of memory. Those that straddle two sequences are dropped.
    """
    from fusewright.lower.rules.shapes import constant_pad

    x, weight = (Value(*arg).squeeze([2]) for arg in call.args)
    (_, padding, *_, groups), (outputs, channels, taps) = call.fallback.args[3:], weight.sizes
    x = constant_pad(x, [padding[-1]] * 2).unflatten(1, (groups, channels)).permute([1, 0, 3, 2])
    x, (_, batch, length, _) = x.copy(Layout.dense(x.sizes)), x.sizes
    windows = x.restride((groups, batch * length - taps + 1, taps * channels), (x.strides[0], channels, 1))
    columns = weight.permute([0, 2, 1]).reshape((groups, outputs // groups, taps * channels)).permute([0, 2, 1])
    y = matmul(windows, columns).to(x.dtype)
    group, row, column = y.strides
    y = y.restride((batch, length - taps + 1, groups, outputs // groups), (length * row, row, group, column))
    y = y.reshape((batch, 1, y.sizes[1], outputs)).permute([0, 3, 1, 2])
    return either(y.copy(result_layout(call)), call.fallback, call.args)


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


def with_more_channels(call: Node, multiple: int, x: Value, weight: Value, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives a strided convolution of few channels, such as a network's first, blocks of pixels as its channels.

    No pixel may meet a weight of zero that it does not meet in eager, because the product of a NaN is not zero.
    """
    stride, padding, dilation = _geometry(rest)
    channels, (transposed, _, groups), (height, width) = x.sizes[1], rest[3:], weight.sizes[2:]
    if not isinstance(channels, int) or not 0 < channels < multiple or transposed or groups != 1 or dilation != [1, 1]:
        return x, weight, rest
    if not (isinstance(height, int) and isinstance(width, int) and all(type(n) is int for n in (*stride, *padding))):
        return x, weight, rest
    if not (min(height, 2) <= stride[0] <= height and 1 < stride[1] <= width):
        return x, weight, rest
    rows, columns = result_layout(call).sizes[2:]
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
