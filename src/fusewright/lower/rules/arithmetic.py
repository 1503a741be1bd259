"""Sums, products, quotients and powers, with the bits that eager gives.

With 16-bit floats, eager either rounds a scalar operand to that dtype or keeps it in float32:

                      CPU                                  CUDA
    add, sub, alpha   rounded                              kept, if it comes from the host
    mul               kept, if it is the second operand    kept, if it comes from the host
    div               kept, if it is the divisor           a divisor from the host becomes a float32 reciprocal
    all others        rounded                              rounded
"""

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, full, where
from fusewright.ir.primitives import compute_type
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.promotion import (
    Operand,
    cast,
    device_of,
    float_type,
    is_host_scalar,
    like,
    on_cpu,
    promote,
    promote_to_compute_type,
    promote_unrounded,
    result_type,
)


def _is_scalar_factor(a: Operand, b: Operand) -> bool:
    """Whether eager has a separate kernel for multiplying or dividing by this `b`."""
    return is_host_scalar(b) or (on_cpu(a, b) and isinstance(b, Value) and b.numel == 1)


def _add_scaled(op: str, a: Operand, b: Operand, alpha: Operand) -> Value:
    dtype, cuda = result_type(a, b), not on_cpu(a, b)
    if dtype == torch.bool:
        x, y, scale = promote(a, b, alpha, dtype=dtype)
        return x | (y if alpha == 1 else y & scale)
    terms = [(x, cuda and is_host_scalar(x)) for x in (a, b)]
    if alpha == 1:
        return elementwise(op, *promote_unrounded(dtype, *terms)).to(dtype)
    x, y, scale = promote_unrounded(dtype, *terms, (alpha, cuda))
    if not dtype.is_floating_point:
        return elementwise(op, x, y * scale)
    return elementwise("fma", y, scale if op == "add" else -scale, x).to(dtype)


@lowers(aten.add)
def add(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _add_scaled("add", a, b, alpha)


@lowers(aten.sub)
def sub(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _add_scaled("sub", a, b, alpha)


@lowers(aten.rsub)
def rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return sub(b, a, alpha)


@lowers(aten.mul)
def mul(a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    x, y = promote_unrounded(dtype, (a, is_host_scalar(a) and not on_cpu(a, b)), (b, _is_scalar_factor(a, b)))
    return x & y if dtype == torch.bool else (x * y).to(dtype)


def _host_reciprocal(b: Operand, dtype: torch.dtype, device: torch.device) -> Operand:
    if isinstance(b, int | float) and b != 0:
        return 1 / b
    return (1 / cast(b, torch.float64, device)).to(compute_type(dtype))


def true_divide(a: Operand, b: Operand) -> Value:
    dtype, device = float_type(a, b), device_of(a, b)
    if is_host_scalar(b) and not on_cpu(a, b):
        x, reciprocal = promote_unrounded(dtype, (a, False), (_host_reciprocal(b, dtype, device), True))
        return (x * reciprocal).to(dtype)
    x, y = promote_unrounded(dtype, (a, False), (b, _is_scalar_factor(a, b)))
    return (x / y).to(dtype)


def _rounded_division_operands(a: Operand, b: Operand) -> list[Value]:
    """By a scalar, every step of a division to a whole number is made in the compute type."""
    dtype, device = result_type(a, b), device_of(a, b)
    if _is_scalar_factor(a, b):
        return [cast(a, dtype, device).to_compute_type(), cast(b, compute_type(dtype), device)]
    return promote(a, b)


def _truncated_rest(x: Value, y: Value) -> Value:
    return elementwise("fmod" if x.dtype.is_floating_point else "rest", x, y)


def _rounded_up(rest: Value, divisor: Value) -> Value:
    """Where truncating a quotient is not flooring it."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@lowers(aten.floor_divide)
def floor_divide(a: Operand, b: Operand) -> Value:
    x, y = _rounded_division_operands(a, b)
    rest = _truncated_rest(x, y)
    excess = _rounded_up(rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return elementwise("quotient", x, y) - excess
    # Python's definition: x / y can round up to a whole number that the exact quotient does not reach.
    almost_whole, ratio = (x - rest) / y - excess, x / y
    floor = elementwise("floor", almost_whole)
    whole = where(almost_whole - floor > 0.5, floor + 1, floor)
    whole = where(almost_whole.eq(0), elementwise("copysign", 0, ratio), whole)
    return where(y.eq(0), ratio, whole).to(result_type(a, b))


def trunc_divide(a: Operand, b: Operand) -> Value:
    x, y = _rounded_division_operands(a, b)
    if not x.dtype.is_floating_point:
        return elementwise("quotient", x, y)
    ratio = x * (1 / y) if is_host_scalar(b) and not on_cpu(x) else x / y
    return elementwise("trunc", ratio).to(result_type(a, b))


@lowers(aten.div)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return {None: true_divide, "floor": floor_divide, "trunc": trunc_divide}[rounding_mode](a, b)


@lowers(aten.fmod)
def fmod(a: Operand, b: Operand) -> Value:
    return _truncated_rest(*promote(a, b))


@lowers(aten.remainder)
def remainder(a: Operand, b: Operand) -> Value:
    x, y = promote(a, b)
    rest = _truncated_rest(x, y)
    return where(_rounded_up(rest, y), rest + y, rest)


@lowers(aten.reciprocal)
def reciprocal(x: Value) -> Value:
    return 1 / x.to(float_type(x))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@lowers(aten.pow)
def power(base: Operand, exponent: Operand) -> Value:
    dtype, device = result_type(base, exponent), device_of(base, exponent)
    x = cast(base, dtype, device)
    if isinstance(exponent, int | float):
        if exponent == 0:
            return full(x.sizes, 1, dtype, device)
        if exponent in (1, 2) or (exponent > 0 and not dtype.is_floating_point):
            return _whole_power(x, int(exponent))
        # Eager has no shortcuts for float16 on the CPU. They round differently, and differ at infinity.
        if dtype.is_floating_point and not (dtype == torch.float16 and on_cpu(x)):
            if exponent in (0.5, -0.5):
                return elementwise("sqrt" if exponent > 0 else "rsqrt", x)
            if exponent in (3, -1, -2):
                product = _whole_power(x, abs(int(exponent)))
                return product if exponent > 0 else 1 / product
    if not dtype.is_floating_point:
        raise Unsupported("an integer's exponent is not a positive constant")
    return elementwise("pow", x, like(x, exponent))


@lowers(aten.addcmul)
def addcmul(base: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    dtype = result_type(base, a, b)
    start, x, y = promote_to_compute_type(base, a, b)
    if not dtype.is_floating_point:
        return start + like(x, value) * x * y
    if value == 1:
        return elementwise("fma", x, y, start).to(dtype)
    factors = (like(x, value) * x, y) if on_cpu(x) else (like(x, value), x * y)
    return elementwise("fma", *factors, start).to(dtype)


@lowers(aten.addcdiv)
def addcdiv(base: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    start, x, y = promote_to_compute_type(base, a, b)
    scale = like(x, value)
    total = start + scale * x / y if on_cpu(x) else elementwise("fma", scale, x / y, start)
    return total.to(result_type(base, a, b))


@lowers(aten.lerp)
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    dtype = result_type(start, end, weight)
    a, b = promote_to_compute_type(start, end, dtype=dtype)
    share = like(a, weight if is_host_scalar(weight) else cast(weight, dtype, a.device))
    # Starting from the nearer end makes both ends exact.
    near_start = elementwise("abs", share) < 0.5
    return elementwise("fma", where(near_start, share, share - 1), b - a, where(near_start, a, b)).to(dtype)
