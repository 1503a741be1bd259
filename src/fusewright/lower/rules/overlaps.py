"""Ops that add sliding windows back into an image: `fold`, and the backward ops of pooling.

Nothing is scattered. Each element of the image looks at the few windows that may cover it, so the order is fixed.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, iota, where
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, ceil_div
from fusewright.lower.origins import original
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.pooling import Sliding, sliding_axes, window_counts
from fusewright.lower.rules.shapes import constant_pad, merge_with_next

# Here an image has two dimensions for each axis: position `block * stride + phase` is at [block, phase].


def _blocks(axis: Sliding) -> Size:
    return ceil_div(axis.size, axis.stride)


def _shifts(axes: Sequence[Sliding]) -> Iterator[tuple[int, ...]]:
    """The ways in which the number of a window can differ from that of a block that it covers."""
    reaches = [(axis.width - 1) * axis.dilation for axis in axes]
    return itertools.product(
        *(
            range(-((reach - axis.padding) // axis.stride), (axis.stride - 1 + axis.padding) // axis.stride + 1)
            for axis, reach in zip(axes, reaches, strict=True)
        )
    )


def _shifted(x: Value, axes: Sequence[Sliding], shifts: Sequence[int], filler: int = 0) -> Value:
    """From one value for each window, one for each block: that of the window which is `shifts` further on."""
    for axis, shift in zip(axes, shifts, strict=True):
        before = max(-shift, 0)
        margins = [0, 0] * (-1 - axis.dim) + [before, axis.missing_after(_blocks(axis) + shift)]
        x = constant_pad(x, margins, filler).narrow(axis.dim, before + shift, _blocks(axis))
    for axis in axes:
        x = x.unsqueeze(axis.dim)
    return x


def _along(axis: Sliding, count: Size, phases: bool, like: Value) -> Value:
    """The numbers of an axis's blocks or phases, shaped to broadcast."""
    return iota([count] + [1] * (-1 - 2 * axis.dim - phases), 0, like.device)


def _phases(axis: Sliding, like: Value) -> Value:
    return _along(axis, axis.stride, True, like)


def _image(terms: Sequence[Value], axes: Sequence[Sliding], like: Value) -> Value:
    """The sum of terms that are in blocks, with the dimensions of `like` and their order in memory."""
    first = like.ndim - len(axes)
    sizes = [*like.sizes[:first], *(size for axis in axes for size in (_blocks(axis), axis.stride))]
    order = [each for d in like.layout.order for each in ([d] if d < first else [2 * d - first, 2 * d - first + 1])]
    total = reduce(operator.add, terms).copy(Layout.dense(sizes, order), like.dtype)
    for dim, axis in enumerate(axes, first):
        total = merge_with_next(total, dim).narrow(dim, 0, axis.size)
    return total


def _max_pool_backward(
    rank: int,
    grad: Value,
    x: Value,
    width: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    chosen: Value,
) -> Value:
    axes = sliding_axes(x.sizes[-rank:], grad.sizes[-rank:], width, stride or width, padding, dilation)
    if x.device.type == "cpu" and any(axis.width > axis.stride for axis in axes):
        raise Unsupported("its windows overlap, and on the CPU eager's one write for each window is then faster")
    places = [_along(axis, _blocks(axis), False, x) * axis.stride + _phases(axis, x) for axis in axes]
    place = reduce(operator.add, map(operator.mul, places, Layout.dense(x.sizes[-rank:]).strides))
    terms = [
        where(_shifted(chosen, axes, shifts, -1).eq(place), _shifted(grad, axes, shifts).to_compute_type(), 0)
        for shifts in _shifts(axes)
    ]
    # The positions may have been saved in another layout than eager's, which the readers then want too.
    return _image(terms, axes, x.copy(Layout.dense(x.sizes, original(chosen).layout.order)))


def _avg_pool_backward(
    rank: int,
    grad: Value,
    x: Value,
    width: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("it averages integers")
    axes = sliding_axes(x.sizes[-rank:], grad.sizes[-rank:], width, stride or width, padding, (1,))
    wide = grad.to_compute_type()
    shares, terms = wide / window_counts(axes, ceil_mode, count_include_pad, divisor, wide), []
    for shifts in _shifts(axes):
        term = _shifted(shares, axes, shifts)
        for axis, shift in zip(axes, shifts, strict=True):
            first = shift * axis.stride - axis.padding  # the phase at which the window starts
            if first > 0 or first + axis.width < axis.stride:
                term = where((_phases(axis, x) >= first) & (_phases(axis, x) < first + axis.width), term, 0)
        terms.append(term)
    return _image(terms, axes, x)


lowers(aten.max_pool2d_with_indices_backward)(partial(_max_pool_backward, 2))
lowers(aten.max_pool3d_with_indices_backward)(partial(_max_pool_backward, 3))
lowers(aten.avg_pool2d_backward)(partial(_avg_pool_backward, 2))
lowers(aten.avg_pool3d_backward)(partial(_avg_pool_backward, 3))


@lowers(aten.col2im)
def fold(
    columns: Value,
    sizes: Sequence[Size],
    width: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value:
    if not columns.dtype.is_floating_point:
        raise Unsupported("it adds truth values")
    axes = sliding_axes(sizes, None, width, stride, padding, dilation)
    channels = columns.sizes[-2] // math.prod(width)
    windows = columns.unflatten(-1, [axis.windows for axis in axes]).unflatten(-3, [channels, *width])
    terms = []
    for place in itertools.product(*map(range, width)):
        tap = windows.narrow(-4, place[0], 1).narrow(-3, place[1], 1).squeeze([-4, -3])
        offsets = [divmod(at * axis.dilation - axis.padding, axis.stride) for axis, at in zip(axes, place, strict=True)]
        term = _shifted(tap, axes, [-blocks for blocks, _ in offsets]).to_compute_type()
        for axis, (_, phase) in zip(axes, offsets, strict=True):
            term = where(_phases(axis, term).eq(phase), term, 0) if axis.stride > 1 else term
        terms.append(term)
    return _image(terms, axes, tap)
