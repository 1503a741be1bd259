"""Matrix products. Each keeps its call, and planning decides between the template and the vendor's library."""

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, matmul
from fusewright.ir.sizes import hint
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.promotion import Operand, constant, like

MAX_STATE_WIDTH = 256
# So few sums of this length, as in the gate of a shared expert, are a plain reduction.
MAX_DOTS, MAX_DOT_LENGTH = 7, 1 << 14


def _product(a: Value, b: Value) -> Value:
    """`b` may be a vector."""
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        raise Unsupported("its operands are not floats of one dtype")
    rows, depth = a.sizes[-2:]
    is_few = isinstance(rows, int) and rows <= MAX_DOTS and isinstance(depth, int) and depth <= MAX_DOT_LENGTH
    if is_few and b.ndim == 2 and b.sizes[1] == 1:
        return (a.to_compute_type() * b.permute([1, 0]).to_compute_type()).sum(1)
    return matmul(a, b) if b.ndim > 1 else matmul(a, b.unsqueeze(1)).squeeze([1])


def _reads_an_updated_state(a: Value, b: Value) -> bool:
    """Whether many small matrices, which are sums that were just computed, each meet one vector.

    A recurrent state is such a sum, and is stored too. A plain reduction can store its operand, and a product cannot.
    """
    if a.ndim != 3 or a.sizes[0] == 1 or b.sizes[2] != 1 or hint(a.sizes[2]) > MAX_STATE_WIDTH:
        return False
    node = a.node
    while node.op == "cast":
        node = node.args[0].node
    return node.op in ("add", "fma") and a.dtype == b.dtype and a.dtype.is_floating_point


@lowers(aten.mm.default, aten.bmm.default, aten.mv)
def mm(a: Value, b: Value, *, context: Context) -> Value:
    if _reads_an_updated_state(a, b):
        return (a.to_compute_type() * b.permute([0, 2, 1]).to_compute_type()).sum(2)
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


@lowers(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(x: Value, codes: Value, scales: Value, *, context: Context) -> Value:
    product = _product(x, codes.to(x.dtype).permute([1, 0]))
    return context.or_library(product * like(product, scales))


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
