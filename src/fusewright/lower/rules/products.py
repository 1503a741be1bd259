"""Matrix products. Each keeps its call, and planning decides between the template and the vendor's library."""

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, matmul
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.promotion import Operand, constant, like


def _product(a: Value, b: Value) -> Value:
    """`b` may be a vector."""
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        raise Unsupported("its operands are not floats of one dtype")
    return matmul(a, b) if b.ndim > 1 else matmul(a, b.unsqueeze(1)).squeeze([1])


@lowers(aten.mm.default, aten.bmm.default, aten.mv)
def mm(a: Value, b: Value, *, context: Context) -> Value:
    return context.or_library(_product(a, b))


def _scaled_sum(bias: Value, product: Value, beta: Operand, alpha: Operand) -> Value:
    """A factor of zero hides even NaN."""
    if constant(alpha) == 0:
        raise Unsupported("alpha is zero")
    product = product if alpha == 1 else product * like(product, alpha)
    if constant(beta) == 0:
        return product
    return product + (like(product, bias) if beta == 1 else like(product, bias) * like(product, beta))


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(bias: Value, a: Value, b: Value, *, context: Context, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return context.or_library(_scaled_sum(bias, _product(a, b), beta, alpha))


@lowers(aten.dot, aten.vdot)
def dot(a: Value, b: Value, *, context: Context) -> Value:
    return context.or_library(_product(a.unsqueeze(0), b).squeeze([0]))


@lowers(aten._scaled_mm.default)
def scaled_mm(
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    context: Context,
) -> Value:
    if scale_result is not None or out_dtype is None or out_dtype.itemsize == 1:
        raise Unsupported("its result is quantised")
    for scale, lines in ((scale_a, (a.sizes[0], 1)), (scale_b, (1, b.sizes[1]))):
        if scale.dtype != torch.float32 or (scale.numel != 1 and scale.sizes != lines):
            raise Unsupported("its scales are for blocks")
    product = _product(a, b) * scale_a * scale_b
    return context.or_library(product if bias is None else product + like(product, bias))
