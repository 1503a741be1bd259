"""Elementwise ops other than arithmetic and activations: functions, comparisons, logic, selection and copies."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusewright.ir.build import Value, elementwise, full, where
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.promotion import (
    Operand,
    float_type,
    like,
    promote,
    promote_to_compute_type,
    result_type,
)

_FLOAT_FUNCTIONS = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc lgamma "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2 hypot copysign"
)
_SAME_TYPE_FUNCTIONS = "neg bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"


def _float_function(op: str, *operands: Operand) -> Value:
    return elementwise(op, *promote(*operands, dtype=float_type(*operands)))


def _same_type_function(op: str, *operands: Operand) -> Value:
    return elementwise(op, *promote(*operands))


def _to_whole_number(op: str, x: Value) -> Value:
    return elementwise(op, x) if x.dtype.is_floating_point else x


def _compare(comparison: Callable[[Value, Value], Value], a: Operand, b: Operand) -> Value:
    return comparison(*promote(a, b))


def _logical(op: str, *operands: Value) -> Value:
    return elementwise(op, *promote(*operands, dtype=torch.bool))


for name in _FLOAT_FUNCTIONS.split():
    lowers(getattr(aten, name))(partial(_float_function, name))
for name in _SAME_TYPE_FUNCTIONS.split():
    lowers(getattr(aten, name))(partial(_same_type_function, name))
for name in ("floor", "ceil", "trunc"):
    lowers(getattr(aten, name))(partial(_to_whole_number, name))
for name in ("eq", "ne"):
    lowers(getattr(aten, name))(partial(_compare, getattr(Value, name)))
for name in ("lt", "le", "gt", "ge"):
    lowers(getattr(aten, name))(partial(_compare, getattr(operator, name)))
for name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"logical_{name}"))(partial(_logical, f"bitwise_{name}"))
lowers(aten.__lshift__)(partial(_same_type_function, "bitwise_left_shift"))
lowers(aten.__rshift__)(partial(_same_type_function, "bitwise_right_shift"))


@lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.alias_copy, aten.detach_copy)
def clone(x: Value | float, **options: Any) -> Value:
    """`vmap` converts a Python number with `_to_copy`."""
    return x if isinstance(x, Value) else full((), x, options["dtype"], options.get("device") or torch.device("cpu"))


@lowers(aten.copy)
def copy(destination: Value, source: Operand, non_blocking: bool = False) -> Value:
    return like(destination, source).expand(destination.sizes)


@lowers(aten.abs)
def absolute(x: Value) -> Value:
    return x if x.dtype == torch.bool else elementwise("abs", x)


@lowers(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@lowers(aten.signbit)
def signbit(x: Value) -> Value:
    return (elementwise("copysign", 1, x) if x.dtype.is_floating_point else x) < 0


@lowers(aten.round.default)
def round_to_even(x: Value) -> Value:
    return _to_whole_number("round", x)


@lowers(aten.frac)
def frac(x: Value) -> Value:
    return x - elementwise("trunc", x)


@lowers(aten.isnan)
def isnan(x: Value) -> Value:
    return x.ne(x)


def _equals_infinity(x: Value, infinity: float) -> Value:
    return x.eq(infinity) if x.dtype.is_floating_point else full(x.sizes, False, torch.bool, x.device)


@lowers(aten.isinf)
def isinf(x: Value) -> Value:
    return _equals_infinity(absolute(x), math.inf)


lowers(aten.isposinf)(partial(_equals_infinity, infinity=math.inf))
lowers(aten.isneginf)(partial(_equals_infinity, infinity=-math.inf))


@lowers(aten.nan_to_num)
def nan_to_num(x: Value, nan: float | None = None, high: float | None = None, low: float | None = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    finite = where(x.eq(math.inf), like(x, limits.max if high is None else high), x)
    finite = where(x.eq(-math.inf), like(x, limits.min if low is None else low), finite)
    return where(isnan(x), like(x, 0 if nan is None else nan), finite)


@lowers(aten.where.self)
def select(condition: Value, a: Operand, b: Operand) -> Value:
    return where(condition.to(torch.bool), *promote(a, b))


@lowers(aten.masked_fill)
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, like(x, value), x)


@lowers(aten.maximum)
def maximum(a: Operand, b: Operand) -> Value:
    x, y = promote(a, b)
    return x | y if x.dtype == torch.bool else elementwise("maximum", x, y)


@lowers(aten.minimum)
def minimum(a: Operand, b: Operand) -> Value:
    x, y = promote(a, b)
    return x & y if x.dtype == torch.bool else elementwise("minimum", x, y)


def _ignoring_nan(extreme: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    x, y = promote(a, b)
    return where(isnan(x), y, where(isnan(y), x, extreme(x, y)))


lowers(aten.fmax)(partial(_ignoring_nan, maximum))
lowers(aten.fmin)(partial(_ignoring_nan, minimum))


@lowers(aten.clamp, aten.clamp_min)
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x.to(result_type(x, *(bound for bound in (low, high) if bound is not None)))
    if low is not None:
        x = maximum(x, like(x, low))
    return x if high is None else minimum(x, like(x, high))


@lowers(aten.clamp_max)
def clamp_max(x: Value, high: Operand) -> Value:
    return clamp(x, None, high)


@lowers(aten.heaviside)
def heaviside(x: Value, at_zero: Value) -> Value:
    return where(x.eq(0), at_zero, (x > 0).to(x.dtype))


def _scale(factor: float, x: Value) -> Value:
    dtype = float_type(x)
    return (x.to(dtype).to_compute_type() * factor).to(dtype)


lowers(aten.deg2rad)(partial(_scale, math.pi / 180))
lowers(aten.rad2deg)(partial(_scale, 180 / math.pi))


@lowers(aten.sinc)
def sinc(x: Value) -> Value:
    dtype = float_type(x)
    angle = x.to(dtype).to_compute_type() * math.pi
    return where(angle.eq(0), 1, elementwise("sin", angle) / angle).to(dtype)


def _times_logarithm(logarithm: str, a: Operand, b: Operand) -> Value:
    x, y = promote(a, b, dtype=float_type(a, b))
    product = x.to_compute_type() * elementwise(logarithm, y.to_compute_type())
    return where(x.eq(0) & y.eq(y), 0, product.to(x.dtype))


lowers(aten.xlogy)(partial(_times_logarithm, "log"))
lowers(aten.special_xlog1py)(partial(_times_logarithm, "log1p"))


@lowers(aten.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    x, y = promote_to_compute_type(a, b)
    total = maximum(x, y) + elementwise("log1p", elementwise("exp", -absolute(x - y)))
    return where(isinf(x) & x.eq(y), x, total).to(result_type(a, b))


@lowers(aten.logit)
def logit(x: Value, eps: float | None = None) -> Value:
    dtype = float_type(x)
    share = x.to(dtype).to_compute_type()
    if eps is not None and eps >= 0:
        low = like(share, eps)
        share = where(share < low, low, minimum(share, 1 - low))
    return elementwise("log", share / (1 - share)).to(dtype)
