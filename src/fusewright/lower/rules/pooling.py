"""Pooling, and other ops that read sliding windows."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, full, iota, where
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import identity
from fusewright.ir.sizes import Size, ceil_div, divide, hint, maximum, product
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.elementwise import isnan
from fusewright.lower.rules.indexing import select_by_indices
from fusewright.lower.rules.reductions import average
from fusewright.lower.rules.shapes import constant_pad, repeat_each

# A window is unrolled, so a kernel's source grows with its area.
MAX_WINDOW_AREA = 27
# A longer adaptive window is summed by a loop.
MAX_UNROLLED_WIDTH = 4


class Sliding(NamedTuple):
    """How windows slide along one of the last dimensions."""

    dim: int  # negative
    size: Size
    windows: Size
    width: int
    stride: int
    padding: int
    dilation: int

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the end."""
        end = (self.windows - 1) * self.stride + (self.width - 1) * self.dilation + 1 - self.padding
        return maximum(end - self.size, 0)

    def missing_after(self, wanted: Size) -> Size:
        """How many windows there are too few."""
        return maximum(wanted - self.windows, 0)

    def starts(self, device: torch.device) -> Value:
        """Where each window starts, shaped to broadcast."""
        return iota([self.windows] + [1] * (-1 - self.dim), 0, device) * self.stride - self.padding


def sliding_axes(sizes: Sequence[Size], windows: Sequence[Size] | None, *parameters: Sequence[int]) -> list[Sliding]:
    """`parameters` are the widths, strides, paddings and dilations. One number stands for every dimension.

    With no counts of `windows`, there are as many as fit.
    """
    if not all(isinstance(number, int) for numbers in parameters for number in numbers):
        raise Unsupported("its window is symbolic")
    axes = []
    for dim in range(-len(sizes), 0):
        width, stride, padding, dilation = (numbers[dim % len(numbers)] for numbers in parameters)
        fitting = (sizes[dim] + 2 * padding - (width - 1) * dilation - 1) // stride + 1
        axes.append(Sliding(dim, sizes[dim], windows[dim] if windows else fitting, width, stride, padding, dilation))
    if math.prod(axis.width for axis in axes) > MAX_WINDOW_AREA:
        raise Unsupported(f"its window has more than {MAX_WINDOW_AREA} elements")
    return axes


def _taps(x: Value, axes: Sequence[Sliding], filler: float) -> Iterator[tuple[Value, Size]]:
    """For each place in a window: its element in every window, and its distance in `x` from the window's start."""
    padded = constant_pad(x, [amount for axis in reversed(axes) for amount in (axis.padding, axis.overhang)], filler)
    for place in itertools.product(*(range(axis.width) for axis in axes)):
        tap: Value = padded
        distance: Size = 0
        for axis, step in zip(axes, place, strict=True):
            tap = tap.narrow(axis.dim, step * axis.dilation, axis.windows, axis.stride)
            distance = distance * axis.size + step * axis.dilation
        yield tap, distance


def _max_pool(
    rank: int,
    x: Value,
    width: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    *,
    context: Context,
) -> tuple[Value, Value]:
    axes = sliding_axes(x.sizes[-rank:], context.results[0].layout.sizes, width, stride or width, padding, dilation)
    lowest = identity("amax", x.dtype)
    corner = position = full((), 0, torch.int64, x.device)
    for axis in axes:
        start = axis.starts(x.device)
        first_inside = where(start < 0, elementwise("rest", start + axis.padding * axis.dilation, axis.dilation), start)
        corner, position = corner * axis.size + start, position * axis.size + first_inside
    best = None
    for tap, distance in _taps(x, axes, lowest):
        position = where((tap > (lowest if best is None else best)) | isnan(tap), corner + distance, position)
        best = tap if best is None else elementwise("maximum", best, tap)
    assert best is not None
    return best, position


def _covered(axis: Sliding, with_padding: bool, device: torch.device) -> Value:
    """How many elements of each window count."""
    start, margin = axis.starts(device), axis.padding * with_padding
    return elementwise("minimum", start + axis.width, axis.size + margin) - elementwise("maximum", start, -margin)


def window_sums(x: Value, axes: Sequence[Sliding]) -> Value:
    return reduce(operator.add, (tap.to_compute_type() for tap, _ in _taps(x, axes, 0)))


def window_counts(
    axes: Sequence[Sliding], ceil_mode: bool, with_padding: bool, divisor: int | None, like: Value
) -> Value | int:
    """What an average divides each window's sum by."""
    if divisor is None and (ceil_mode or (any(axis.padding for axis in axes) and not with_padding)):
        return reduce(operator.mul, (_covered(axis, with_padding, like.device) for axis in axes)).to(like.dtype)
    return divisor or math.prod(axis.width for axis in axes)


def _avg_pool(
    rank: int,
    x: Value,
    width: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    *,
    context: Context,
) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("it averages integers")
    axes = sliding_axes(x.sizes[-rank:], context.results[0].layout.sizes, width, stride or width, padding, (1,))
    total = window_sums(x, axes)
    return total / window_counts(axes, ceil_mode, count_include_pad, divisor, total)


lowers(aten.max_pool2d_with_indices)(partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices)(partial(_max_pool, 3))
lowers(aten.avg_pool2d)(partial(_avg_pool, 2))
lowers(aten.avg_pool3d)(partial(_avg_pool, 3))


def _adaptive_bounds(size: Size, windows: Size, trailing: int, device: torch.device) -> tuple[Value, Value]:
    """Where each window starts and ends, shaped to broadcast."""
    products = iota([windows] + [1] * trailing, 0, device) * size
    return elementwise("quotient", products, windows), elementwise("quotient", products + (size + windows - 1), windows)


def _adaptive_counts(old: Sequence[Size], new: Sequence[Size], like: Value) -> Value:
    bounds = [_adaptive_bounds(old[dim], new[dim], -1 - dim, like.device) for dim in range(-len(new), 0)]
    return reduce(operator.mul, ((end - start).to(torch.int32).to(like.dtype) for start, end in bounds))


def _adaptive_sums(x: Value, sizes: Sequence[Size]) -> Value:
    """Element i is in window j just where j would be in window i with the sizes swapped, so this is its own adjoint."""
    order, steps = x.layout.order, list(enumerate(sizes, x.ndim - len(sizes)))
    # The last dimension is picked element by element, so its turn comes while the tensor is small.
    for dim, windows in steps if hint(product(sizes)) < hint(product(x.sizes[-len(sizes) :])) else reversed(steps):
        x = _adaptive_sums_along(x, dim, windows)
        x = x.copy(Layout.dense(x.sizes, order))
    return x


def _adaptive_sums_along(x: Value, dim: int, windows: Size) -> Value:
    size, trailing = x.sizes[dim], [1] * (x.ndim - 1 - dim)
    if (width := divide(size, windows)) is not None:
        return x.unflatten(dim, [windows, width]).to_compute_type().sum(dim + 1).squeeze([dim + 1])
    if (count := divide(windows, size)) is not None:
        return repeat_each(x, dim, count).to_compute_type()

    def elements(places: Value, end: Value) -> Value:
        read = select_by_indices(x, [*[None] * dim, elementwise("minimum", places, size - 1)], wraps=False).read()
        return where((places < end).unflatten(-1, [places.sizes[-1], *trailing]), read.to_compute_type(), 0)

    longest = ceil_div(size, windows) + 1
    start, end = _adaptive_bounds(size, windows, 0, x.device)
    if isinstance(longest, int) and longest <= MAX_UNROLLED_WIDTH:
        return reduce(operator.add, (elements(start + step, end) for step in range(longest)))
    terms = elements(start.unsqueeze(1) + iota([longest], 0, x.device), end.unsqueeze(1))
    order = [each + (each > dim) for each in x.layout.order]
    return terms.copy(Layout.dense(terms.sizes, [dim + 1, *order])).sum(dim + 1).squeeze([dim + 1])


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Value, sizes: Sequence[Size]) -> Value:
    first = x.ndim - len(sizes)
    widths = [divide(size, windows) for size, windows in zip(x.sizes[first:], sizes, strict=True)]
    if None in widths:
        sums = _adaptive_sums(x, sizes)
        return sums / _adaptive_counts(x.sizes, sizes, sums)
    for dim, windows in reversed(list(enumerate(sizes, first))):
        x = x.unflatten(dim, [windows, x.sizes[dim] // windows])
    dims = range(first + 1, x.ndim, 2)
    return average(x.to_compute_type(), dims).squeeze(dims)


def _adaptive_avg_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    if grad.numel == 0:
        raise Unsupported("there are no windows")
    wide = grad.to_compute_type()
    return _adaptive_sums(wide / _adaptive_counts(x.sizes, grad.sizes[-rank:], wide), x.sizes[-rank:])


lowers(aten._adaptive_avg_pool2d_backward)(partial(_adaptive_avg_pool_backward, 2))
lowers(aten._adaptive_avg_pool3d_backward)(partial(_adaptive_avg_pool_backward, 3))


@lowers(aten.im2col)
def unfold(
    x: Value, width: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Value:
    axes = sliding_axes(x.sizes[-2:], None, width, stride, padding, dilation)
    padded = constant_pad(x, [amount for axis in reversed(axes) for amount in (axis.padding, axis.overhang)])
    taps = [(axis.width, axis.dilation * padded.strides[axis.dim]) for axis in axes]
    windows = [(axis.windows, axis.stride * padded.strides[axis.dim]) for axis in axes]
    sizes, strides = zip(*zip(x.sizes[:-2], padded.strides[:-2], strict=True), *taps, *windows, strict=True)
    return padded.restride(sizes, strides).reshape([*x.sizes[:-3], product(sizes[-5:-2]), product(sizes[-2:])])
