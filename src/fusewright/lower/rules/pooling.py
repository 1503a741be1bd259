"""Pooling and nearest-neighbour upsampling."""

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
from fusewright.ir.sizes import Size, divide, maximum
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.elementwise import isnan
from fusewright.lower.rules.indexing import select_by_indices
from fusewright.lower.rules.reductions import average
from fusewright.lower.rules.shapes import constant_pad, merge_with_next

# A window is unrolled, so a kernel's source grows with its area.
MAX_WINDOW_AREA = 27


class Axis(NamedTuple):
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

    def starts(self, device: torch.device) -> Value:
        """Where each window starts, shaped to broadcast."""
        return iota([self.windows] + [1] * (-1 - self.dim), 0, device) * self.stride - self.padding


def _axes(rank: int, x: Value, context: Context, *parameters: Sequence[int]) -> list[Axis]:
    """`parameters` are the widths, strides, paddings and dilations. One number stands for every dimension."""
    if not all(isinstance(number, int) for numbers in parameters for number in numbers):
        raise Unsupported("its window is symbolic")
    sizes = context.results[0].layout.sizes
    axes = [Axis(dim, x.sizes[dim], sizes[dim], *(p[dim % len(p)] for p in parameters)) for dim in range(-rank, 0)]
    if math.prod(axis.width for axis in axes) > MAX_WINDOW_AREA:
        raise Unsupported(f"its window has more than {MAX_WINDOW_AREA} elements")
    return axes


def _taps(x: Value, axes: Sequence[Axis], filler: float) -> Iterator[tuple[Value, Size]]:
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
    axes = _axes(rank, x, context, width, stride or width, padding, dilation)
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


def _covered(axis: Axis, with_padding: bool, device: torch.device) -> Value:
    """How many elements of each window count."""
    start, margin = axis.starts(device), axis.padding * with_padding
    return elementwise("minimum", start + axis.width, axis.size + margin) - elementwise("maximum", start, -margin)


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
    axes = _axes(rank, x, context, width, stride or width, padding, (1,))
    total = reduce(operator.add, (tap.to_compute_type() for tap, _ in _taps(x, axes, 0)))
    if divisor is None and (ceil_mode or (any(padding) and not count_include_pad)):
        counts = reduce(operator.mul, (_covered(axis, count_include_pad, x.device) for axis in axes))
        return total / counts.to(total.dtype)
    return total / (divisor or math.prod(axis.width for axis in axes))


lowers(aten.max_pool2d_with_indices)(partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices)(partial(_max_pool, 3))
lowers(aten.avg_pool2d)(partial(_avg_pool, 2))
lowers(aten.avg_pool3d)(partial(_avg_pool, 3))


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Value, sizes: Sequence[Size]) -> Value:
    first = x.ndim - len(sizes)
    for dim, windows in reversed(list(enumerate(sizes, first))):
        if (width := divide(x.sizes[dim], windows)) is None:
            raise Unsupported("its windows differ in size")
        x = x.unflatten(dim, [windows, width])
    dims = range(first + 1, x.ndim, 2)
    return average(x.to_compute_type(), dims).squeeze(dims)


def _nearest_sources(x: Value, dim: int, size: Size, scale: float | None, centre: float) -> Value:
    """For each of `size` new positions along `dim`, the old one. Eager works this out in float32."""
    old = x.sizes[dim]
    # Some of eager's kernels ignore the scale if the size stays or doubles, and some use float64 for float64 tensors.
    if x.dtype == torch.float64 or (scale and any(size == factor * old and scale != factor for factor in (1, 2))):
        raise Unsupported("eager's kernels disagree about which element is nearest")
    lengths = [full((), length, torch.float32, x.device) for length in (old, size)]
    positions = iota([size] + [1] * (x.ndim - 1 - dim), 0, x.device).to(torch.float32) + centre
    sources = positions * (1 / scale if scale else lengths[0] / lengths[1])
    return elementwise("minimum", sources.to(torch.int64), old - 1)


def _upsample_nearest(centre: float, x: Value, sizes: Sequence[Size], *given_scales: float | None) -> Value:
    scales = [*given_scales, *[None] * (len(sizes) - len(given_scales))]
    factors = [new // old for new, old in zip(sizes, x.sizes[2:], strict=True)]
    # With a power of two float32 is exact, and each element is simply repeated.
    if all(
        factor in (1, 2, 4, 8) and new == factor * old and scale in (None, factor)
        for old, new, factor, scale in zip(x.sizes[2:], sizes, factors, scales, strict=True)
    ):
        for dim, factor in enumerate(factors, 2):
            x = _repeat_each(x, dim, factor)
        return x
    sources = [_nearest_sources(x, dim, *new, centre) for dim, new in enumerate(zip(sizes, scales, strict=True), 2)]
    return select_by_indices(x, [None, None, *sources], wraps=False).read()


def _repeat_each(x: Value, dim: int, count: Size) -> Value:
    order = [each + (each > dim) for each in x.layout.order]
    order.insert(order.index(dim) + 1, dim + 1)
    repeated = x.unsqueeze(dim + 1).narrow(dim + 1, 0, count)
    return merge_with_next(repeated.copy(Layout.dense(repeated.sizes, order)), dim)


lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)(partial(_upsample_nearest, 0.0))
lowers(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)(
    partial(_upsample_nearest, 0.5)
)
