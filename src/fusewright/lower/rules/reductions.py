"""Reductions and scans. They accumulate in 32 bits or more, and round once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, iota, reduce, scan, where
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, product
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.arithmetic import true_divide
from fusewright.lower.rules.elementwise import absolute, isinf, isnan
from fusewright.lower.rules.promotion import Operand, constant, float_type, like

Dims: TypeAlias = int | Sequence[int] | None


def _dims(x: Value, dim: Dims) -> list[int]:
    """An empty list means every dimension, as None does."""
    if x.ndim == 0:
        return []
    return [each % x.ndim for each in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]


def _shaped(reduced: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return reduced if keepdim else reduced.squeeze(dims)


def _count(x: Value, dims: Sequence[int]) -> Size:
    return product(x.sizes[dim] for dim in dims)


def widened(x: Value) -> Value:
    return x.to_compute_type() if x.dtype.is_floating_point or x.dtype == torch.int64 else x.to(torch.int32)


def _fold(op: str, x: Value, dim: Dims, keepdim: bool) -> Value:
    dims = _dims(x, dim)
    if x.dtype == torch.bool:
        # Over no elements amax is negative and amin positive, which are the right answers too.
        return _shaped(reduce("amax" if op in ("sum", "amax") else "amin", widened(x), dims) > 0, dims, keepdim)
    return _shaped(reduce(op, widened(x), dims), dims, keepdim)


def average(x: Value, dims: Sequence[int]) -> Value:
    """The mean, with the reduced dimensions kept."""
    return true_divide(x.sum(*dims), _count(x, dims))


def centre_of(x: Value, dims: Sequence[int]) -> Value:
    """The mean from which deviations are taken. Eager updates it element by element, so it never overflows.

    Here the terms shrink by a power of two before they are summed, which changes no bit of an ordinary result.
    """
    count = _count(x, dims)
    shrink = 0.5 ** (count.bit_length() if isinstance(count, int) else 32)
    return average(x * shrink, dims) * (1 / shrink)


@lowers(aten.sum)
def total(x: Value, dim: Dims = None, keepdim: bool = False, *, context: Context, dtype: object = None) -> Value:
    return _fold("sum", x.to(context.results[0].dtype), dim, keepdim)


@lowers(aten.nansum)
def nansum(x: Value, dim: Dims = None, keepdim: bool = False, *, context: Context, dtype: object = None) -> Value:
    return total(where(isnan(x), 0, x), dim, keepdim, context=context)


@lowers(aten.prod)
def prod(x: Value, dim: Dims = None, keepdim: bool = False, *, context: Context, dtype: object = None) -> Value:
    return _fold("prod", x.to(context.results[0].dtype), dim, keepdim)


@lowers(aten.mean)
def mean(x: Value, dim: Dims = None, keepdim: bool = False, *, context: Context, dtype: object = None) -> Value:
    dims, wanted = _dims(x, dim), context.results[0].dtype
    # The CPU does not round the terms to a 16-bit result type first.
    terms = x.to(torch.float32) if x.device.type == "cpu" and wanted.itemsize == 2 else x.to(wanted)
    return _shaped(average(terms.to_compute_type(), dims), dims, keepdim)


@lowers(aten.count_nonzero)
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return _fold("sum", x.to(torch.bool).to(torch.int64), dim, False)


def _truth(op: str, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Unlike other reductions, these take an empty list to mean no dimension."""
    truths = x.to(torch.bool)
    return truths if dim in ([], ()) else _fold(op, truths, dim, keepdim)


lowers(aten.any)(partial(_truth, "amax"))
lowers(aten.all)(partial(_truth, "amin"))


def _extreme(op: str, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    if _count(x, _dims(x, dim)) == 0:
        raise Unsupported("there is no element to choose from")
    return _fold(op, x, dim, keepdim)


def _extreme_and_position(op: str, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    """The first NaN wins, or else the first of a tie."""
    dims, wide = _dims(x, dim), widened(x)
    best = _extreme(op, wide, dim, True)
    if dim is None or not dims:
        positions = iota([x.numel], 0, x.device).restride(x.sizes, Layout.dense(x.sizes).strides)
    else:
        positions = iota(x.sizes, dim, x.device)
    wins = wide.eq(best) | isnan(wide) if x.dtype.is_floating_point else wide.eq(best)
    first = where(wins, positions, torch.iinfo(torch.int64).max).amin(*dims)
    return _shaped(best, dims, keepdim), _shaped(first, dims, keepdim)


def _position(op: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _extreme_and_position(op, x, dim, keepdim)[1]


lowers(aten.amax, aten.max.default)(partial(_extreme, "amax"))
lowers(aten.amin, aten.min.default)(partial(_extreme, "amin"))
lowers(aten.max.dim)(partial(_extreme_and_position, "amax"))
lowers(aten.min.dim)(partial(_extreme_and_position, "amin"))
lowers(aten.argmax)(partial(_position, "amax"))
lowers(aten.argmin)(partial(_position, "amin"))


@lowers(aten.aminmax)
def aminmax(x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _extreme("amin", x, dim, keepdim), _extreme("amax", x, dim, keepdim)


@lowers(aten.var_mean.correction)
def var_mean(
    x: Value, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    """On the CPU eager works in double, where the squares of a float32 neither overflow nor vanish."""
    dims, in_double = _dims(x, dim), x.device.type == "cpu" and x.dtype != torch.float16
    wide = x.to(torch.float64) if in_double else x.to_compute_type()
    centre = centre_of(wide, dims)
    if x.dtype != torch.float16 and (not in_double or x.dtype == torch.float64):
        # The mean of equal numbers may be off by a rounding, and the square of that may overflow.
        highest = wide.amax(*dims)
        centre = where(highest.eq(wide.amin(*dims)), highest, centre)
    deviation = wide - centre
    freedom = like(wide, _count(x, dims)) - like(wide, 1 if correction is None else correction)
    variance = (deviation * deviation).sum(*dims) / elementwise("maximum", freedom, 0)
    return _shaped(variance, dims, keepdim), _shaped(centre, dims, keepdim)


@lowers(aten.std_mean.correction)
def std_mean(
    x: Value, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    variance, centre = var_mean(x, dim, correction, keepdim)
    return elementwise("sqrt", variance), centre


@lowers(aten.var.correction)
def var(x: Value, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False) -> Value:
    return var_mean(x, dim, correction, keepdim)[0]


@lowers(aten.std.correction)
def std(x: Value, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False) -> Value:
    return std_mean(x, dim, correction, keepdim)[0]


@lowers(aten.logsumexp)
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    dims, wide = _dims(x, dim), x.to(float_type(x)).to_compute_type()
    peak = wide.amax(*dims)
    shift = where(isinf(peak), 0, peak)
    return _shaped(elementwise("log", elementwise("exp", wide - shift).sum(*dims)) + shift, dims, keepdim)


@lowers(aten.linalg_vector_norm)
def vector_norm(
    x: Value, order: Operand = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Value:
    dims, wide, p = _dims(x, dim), x.to(dtype or x.dtype).to_compute_type(), constant(order)
    if p == 0:
        norm = wide.ne(0).to(wide.dtype).sum(*dims)
    elif p == 1 or _count(x, dims) == 1:
        norm = absolute(wide).sum(*dims)
    elif p == 2:
        norm = elementwise("sqrt", (wide * wide).sum(*dims))
    elif math.isinf(p):
        norm = _extreme("amax" if p > 0 else "amin", absolute(wide), dim, True)
    else:
        norm = elementwise("pow", elementwise("pow", absolute(wide), p).sum(*dims), 1 / p)
    return _shaped(norm, dims, keepdim)


@lowers(aten._cdist_forward)
def distances(a: Value, b: Value, order: float, mode: int | None) -> Value:
    if a.sizes[-1] == 0 or (order == 2 and mode != 2):
        raise Unsupported("eager may compute it as a product")
    return vector_norm(a.to_compute_type().unsqueeze(-2) - b.to_compute_type().unsqueeze(-3), order, -1)


def _accumulate(op: str, x: Value, dim: int, dtype: object = None, *, context: Context) -> Value:
    terms = x.to(context.results[0].dtype)
    if terms.dtype == torch.bool:
        raise Unsupported("it accumulates truth values")
    # As eager does, which on the CPU gives its very bits.
    in_double = terms.dtype == torch.float32 and x.device.type == "cpu"
    return scan(op, terms.to(torch.float64) if in_double else widened(terms), dim)


def _running_extreme(op: str, x: Value, dim: int) -> tuple[Value, Value]:
    """The last NaN wins, or else the last of a tie."""
    wide = widened(x)
    best = scan(op, wide, dim)
    positions = iota(x.sizes, dim, x.device) if x.ndim else iota([1], 0, x.device).squeeze([0])
    return best, scan("cummax", where(wide.eq(best) | isnan(wide), positions, 0), dim)


lowers(aten.cumsum)(partial(_accumulate, "cumsum"))
lowers(aten.cumprod)(partial(_accumulate, "cumprod"))
lowers(aten.cummax)(partial(_running_extreme, "cummax"))
lowers(aten.cummin)(partial(_running_extreme, "cummin"))
