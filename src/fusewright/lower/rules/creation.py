"""Ops that make a tensor from numbers. Eager's result already says which sizes, dtype and device were asked for."""

from typing import Any

import torch

from fusewright.ir.build import Value, elementwise, iota, make
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Expr
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.promotion import Operand, cast, like


def _filled(value: Operand, context: Context) -> Value:
    result = context.results[0]
    return cast(value, result.dtype, result.device).expand(result.layout.sizes)


@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
def empty(*args: Any, context: Context, **options: Any) -> Value:
    result = context.results[0]
    return make("empty", (), None, result.dtype, result.layout, result.device)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def zeros(*args: Any, context: Context, **options: Any) -> Value:
    return _filled(0, context)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(*args: Any, context: Context, **options: Any) -> Value:
    return _filled(1, context)


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def fill(*args: Any, context: Context, **options: Any) -> Value:
    return _filled(args[-1], context)


@lowers(aten.arange)
def arange(*bounds: Operand, context: Context, **options: Any) -> Value:
    result = context.results[0]
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    values = iota(result.layout.sizes, 0, result.device)
    if result.dtype.is_floating_point and not (isinstance(start, int | Expr) and isinstance(step, int | Expr)):
        on_cpu_in_double = result.device.type == "cpu" and result.dtype == torch.float32
        values = values.to(torch.float64 if on_cpu_in_double else compute_type(result.dtype))
        if result.device.type != "cpu":
            return elementwise("fma", values, like(values, step), like(values, start))
    if step != 1:
        values = values * like(values, step)
    return values if start == 0 else values + like(values, start)


@lowers(aten.eye)
def eye(*sizes: Any, context: Context, **options: Any) -> Value:
    result = context.results[0]
    return iota(result.layout.sizes, 0, result.device).eq(iota(result.layout.sizes, 1, result.device))
