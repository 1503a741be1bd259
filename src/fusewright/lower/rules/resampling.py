"""Upsampling and grid sampling: each result is one element near a computed position, or a weighted sum of a few."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, full, iota, where
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Size, hint, provably_le
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.elementwise import absolute, clamp
from fusewright.lower.rules.indexing import select_by_indices
from fusewright.lower.rules.pooling import sliding_axes, window_sums
from fusewright.lower.rules.promotion import constant
from fusewright.lower.rules.shapes import repeat_each

# The parameter of PyTorch's cubic convolution.
CUBIC = -0.75
BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Neighbour(NamedTuple):
    at: Value
    weight: Value


def _may_equal(a: Size, b: Size) -> bool:
    return not (provably_le(a + 1, b) or provably_le(b + 1, a))


def _positions(x: Value, dim: int, size: Size, dtype: torch.dtype) -> Value:
    """0 to `size`, shaped to broadcast along `dim`. Processors convert 32-bit integers a vector at a time."""
    if any(provably_le(2**31, length) for length in (size, x.sizes[dim])):
        raise Unsupported("a dimension has 2^31 elements or more")
    return iota([size] + [1] * (x.ndim - 1 - dim), 0, x.device).to(torch.int32).to(dtype)


def _ratio(old: Size, new: Size, scale: float | None, like: Value) -> Value:
    """The step in the input for one step in the result."""
    if scale is not None and constant(scale) > 0:
        return full((), 1 / scale, like.dtype, like.device)
    return full((), old, like.dtype, like.device) / full((), new, like.dtype, like.device)


def _all_scales(sizes: Sequence[Size], given: Sequence[float | None]) -> list[float | None]:
    return [None if scale is None else constant(scale) for scale in (*given, *[None] * (len(sizes) - len(given)))]


def _nearest_sources(x: Value, dim: int, size: Size, scale: float | None, centre: float) -> Value:
    """For each of `size` new positions along `dim`, the old one. Eager works this out in float32."""
    old = x.sizes[dim]
    # Some of eager's kernels ignore the scale if the size stays or doubles, and some use float64 for float64 tensors.
    if x.dtype == torch.float64 or (scale and any(_may_equal(size, k * old) and scale != k for k in (1, 2))):
        raise Unsupported("eager's kernels disagree about which element is nearest")
    positions = _positions(x, dim, size, torch.float32) + centre
    return elementwise("minimum", (positions * _ratio(old, size, scale, positions)).to(torch.int32), old - 1)


def _exact_factors(old: Sequence[Size], new: Sequence[Size], scales: Sequence[float | None]) -> list[Any] | None:
    """With a power of two float32 is exact, and the nearest neighbours are simply repeated."""
    factors = [b // a for a, b in zip(old, new, strict=True)]
    each = zip(old, new, factors, scales, strict=True)
    return factors if all(k in (1, 2, 4, 8) and b == k * a and scale in (None, k) for a, b, k, scale in each) else None


def _upsample_nearest(centre: float, x: Value, sizes: Sequence[Size], *given_scales: float | None) -> Value:
    scales = _all_scales(sizes, given_scales)
    if factors := _exact_factors(x.sizes[2:], sizes, scales):
        for dim, factor in enumerate(factors, 2):
            x = repeat_each(x, dim, factor)
        return x
    sources = [_nearest_sources(x, dim, *new, centre) for dim, new in enumerate(zip(sizes, scales, strict=True), 2)]
    return select_by_indices(x, [None, None, *sources], wraps=False).read()


def _upsample_nearest_backward(grad: Value, new: Sequence[Size], old: Sequence[Size], *scales: float | None) -> Value:
    if not (factors := _exact_factors(old[2:], new, _all_scales(new, scales))) or not grad.dtype.is_floating_point:
        raise Unsupported("it does not repeat each element 1, 2, 4 or 8 times")
    axes = sliding_axes(new, old[2:], factors, factors, (0,), (1,))
    return window_sums(grad, axes)


def _linear_weights(part: Value) -> dict[int, Value]:
    """By distance from the element at or before a position, which lies `part` of a step beyond it."""
    return {0: 1 - part, 1: part}


def _cubic_weights(part: Value) -> dict[int, Value]:
    def near(x: Value) -> Value:
        return ((CUBIC + 2) * x - (CUBIC + 3)) * x * x + 1

    def far(x: Value) -> Value:
        return ((CUBIC * x - 5 * CUBIC) * x + 8 * CUBIC) * x - 4 * CUBIC

    return {-1: far(part + 1), 0: near(part), 1: near(1 - part), 2: far(2 - part)}


def _interpolation_taps(
    x: Value, dim: int, new: Size, scale: float | None, corners: bool, cubic: bool
) -> list[Neighbour]:
    old, positions = x.sizes[dim], _positions(x, dim, new, compute_type(x.dtype))
    if corners:
        source = where(positions.eq(0), 0, positions * _ratio(old - 1, new - 1, None, positions))
    elif scale not in (None, 1) and _may_equal(old, new):
        raise Unsupported("eager's kernels disagree about a scale that leaves the size as it is")
    else:
        source = elementwise("fma", positions + 0.5, _ratio(old, new, scale, positions), -0.5)
        source = source if cubic else elementwise("maximum", source, 0)
    before = elementwise("floor", source)
    weights = (_cubic_weights if cubic else _linear_weights)(source - before)
    return [Neighbour(clamp(before.to(torch.int32) + step, 0, old - 1), weight) for step, weight in weights.items()]


def _weighted_sum(axes: Sequence[Sequence[Neighbour]], read: Callable[..., Value]) -> Value:
    """`read` takes an index for each axis."""
    if not axes:
        return read().to_compute_type()
    return reduce(operator.add, (_weighted_sum(axes[1:], partial(read, tap.at)) * tap.weight for tap in axes[0]))


def _read(x: Value, first: int, *indices: Value) -> Value:
    """Along the dimensions from `first` on. The indices are shaped to broadcast against the result."""
    later = range(first + len(indices) - x.ndim, 0)
    aligned = [index.squeeze(later) for index in indices]
    return select_by_indices(x, [*[None] * first, *aligned], wraps=False).read()


def _interpolate(cubic: bool, x: Value, sizes: Sequence[Size], corners: bool, *scales: float | None) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("it interpolates integers")
    wanted = enumerate(zip(sizes, _all_scales(sizes, scales), strict=True), 2)
    axes = {dim: _interpolation_taps(x, dim, *new, corners, cubic) for dim, new in wanted}
    order = x.layout.order
    pays = cubic or (order[-1] == x.ndim - 1 and hint(sizes[0]) * 2 > hint(x.sizes[2]))
    if x.device.type != "cpu" or not pays:
        return _weighted_sum(list(axes.values()), partial(_read, x, 2))
    # One dimension at a time, the last first. Only that one then needs its elements picked lane by lane.
    for dim, taps in reversed(axes.items()):
        x = _weighted_sum([taps], partial(_read, x, dim))
        x = x.copy(Layout.dense(x.sizes, order))
    return x


for rank in (1, 2, 3):
    for name, middle in ((f"upsample_nearest{rank}d", 0.0), (f"_upsample_nearest_exact{rank}d", 0.5)):
        lowers(getattr(aten, name))(partial(_upsample_nearest, middle))
        lowers(getattr(aten, f"{name}_backward"))(_upsample_nearest_backward)
lowers(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)(partial(_interpolate, False))
lowers(aten.upsample_bicubic2d)(partial(_interpolate, True))


def _padded(position: Value, size: Size, padding: int, corners: bool) -> Value:
    """Where a position outside the image reads, unless it reads zero."""
    if padding == REFLECTION:
        low, span = (0.0, size - 1) if corners else (-0.5, size)
        rest = elementwise("fmod", absolute(position - low), 2 * span)
        position = elementwise("minimum", rest, 2 * span - rest) + low
    # A NaN goes to the first element.
    return position if padding == ZEROS else where(position > 0, elementwise("minimum", position, size - 1), 0)


def _grid_taps(coordinate: Value, size: Size, mode: int, padding: int, corners: bool) -> list[Neighbour]:
    """An index is -1 where there is no element."""
    half = full((), size - corners, coordinate.dtype, coordinate.device) * 0.5
    position = (coordinate + 1) * half if corners else elementwise("fma", coordinate + 1, half, -0.5)
    position = position if mode == BICUBIC else _padded(position, size, padding, corners)
    before, taps = elementwise("floor", position), []
    for step, weight in (_cubic_weights if mode == BICUBIC else _linear_weights)(position - before).items():
        at = _padded(before + step, size, padding, corners) if mode == BICUBIC else before + step
        taps.append(Neighbour(where((at >= 0) & (at < size), at, -1).to(torch.int32), weight))
    return taps


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    if mode == NEAREST:
        raise Unsupported("eager's kernels disagree about which element is nearest")
    if mode == BICUBIC and x.ndim > 4 or x.dtype != grid.dtype or not x.dtype.is_floating_point:
        raise Unsupported("eager does not define it for these operands")
    rank, points = x.ndim - 2, grid.to_compute_type().unsqueeze(1)
    coordinates = [points.narrow(-1, rank - 1 - axis, 1).squeeze([-1]) for axis in range(rank)]
    axes = [_grid_taps(*pair, mode, padding, corners) for pair in zip(coordinates, x.sizes[2:], strict=True)]

    def read(*indices: Value) -> Value:
        images = select_by_indices(x, [None, None, *(clamp(index, 0).squeeze([1]) for index in indices)], wraps=False)
        # Each image has its own points, so the indices' first dimension is the batch itself.
        own = images._replace(origin=images.origin.squeeze([2]), indices=[i.unsqueeze(1) for i in images.indices])
        return where(reduce(operator.and_, (index >= 0 for index in indices)), own.read(), 0)

    total = _weighted_sum(axes, read)
    if mode == BILINEAR and padding == ZEROS and x.device.type != "cpu":  # CUDA skips what the CPU multiplies by NaN
        return where(reduce(operator.and_, (taps[0].weight.eq(taps[0].weight) for taps in axes)), total, 0)
    return total
