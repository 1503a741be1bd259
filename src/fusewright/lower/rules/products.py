"""Matrix products, where the device would rather generate them than call its vendor's library."""

import torch

from fusewright.errors import Unsupported
from fusewright.heuristics import GENERATED, LIBRARY
from fusewright.ir.build import Value, matmul
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.promotion import Operand, constant, like


@lowers(aten.mm.default, aten.bmm.default)
def mm(a: Value, b: Value, *, context: Context) -> Value:
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        raise Unsupported("its operands are not floats of one dtype")
    choice = GENERATED if a.sizes[-1] == 1 else context.choose(a, b)
    if choice == LIBRARY:
        raise Unsupported("the vendor's library is faster")
    return matmul(a, b, None if choice == GENERATED else choice)


@lowers(aten.mv)
def mv(matrix: Value, vector: Value, *, context: Context) -> Value:
    return mm(matrix, vector.unsqueeze(1), context=context).squeeze([1])


def _scaled_sum(bias: Value, product: Value, beta: Operand, alpha: Operand) -> Value:
    """A factor of zero hides even NaN."""
    if constant(alpha) == 0:
        raise Unsupported("alpha is zero")
    product = product if alpha == 1 else product * like(product, alpha)
    if constant(beta) == 0:
        return product
    return product + (like(product, bias) if beta == 1 else like(product, bias) * like(product, beta))


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Value, a: Value, b: Value, *, context: Context, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _scaled_sum(bias, mm(a, b, context=context), beta, alpha)


@lowers(aten.addmv)
def addmv(bias: Value, a: Value, b: Value, *, context: Context, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _scaled_sum(bias, mv(a, b, context=context), beta, alpha)


@lowers(aten.dot, aten.vdot)
def dot(a: Value, b: Value, *, context: Context) -> Value:
    return mm(a.unsqueeze(0), b.unsqueeze(1), context=context).squeeze([0, 1])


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
    product = mm(a, b, context=context) * scale_a * scale_b
    return product if bias is None else product + like(product, bias)
