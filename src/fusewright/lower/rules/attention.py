"""Scaled dot-product attention, which arrives as the private op of whichever back end PyTorch chose."""

import math

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, make
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, divide
from fusewright.lower.origins import aligned, copied_from, fill_value, original
from fusewright.lower.registry import Context, aten, lowers_first_result


@lowers_first_result(aten._scaled_dot_product_flash_attention.default)
def flash(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
    context: Context,
) -> Value:
    # This op alone aligns the diagonal with the last key.
    if is_causal and q.sizes[-2] != k.sizes[-2]:
        raise Unsupported("its causal mask is aligned with the last key")
    return attention(q, k, v, dropout_p, is_causal, scale=scale, context=context)


@lowers_first_result(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def with_bias(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
    context: Context,
) -> Value:
    return attention(q, k, v, dropout_p, is_causal, attn_mask=bias, scale=scale, context=context)


@lowers_first_result(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
    context: Context,
) -> Value:
    if isinstance(dropout_p, Value) or dropout_p != 0:
        raise Unsupported("it has dropout")
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and k.sizes[:3] == v.sizes[:3]):
        raise Unsupported("its operands are not alike")
    batch, heads, queries, depth = q.sizes
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(depth)
    if not isinstance(scale, int | float):
        raise Unsupported("its scale is known only at run time")
    mask = None if attn_mask is None else _plain_mask(attn_mask.expand((*q.sizes[:3], k.sizes[2])), context)
    k, v = _without_repeats(k, v, context)
    if (group := divide(heads, k.sizes[1])) is None or k.sizes[0] != batch:
        raise Unsupported("its heads do not form groups")

    def grouped(x: Value) -> Value:
        return x.unflatten(1, (k.sizes[1], group))

    if not context.target.attends(grouped(q), k, v):
        raise Unsupported("the vendor's library is faster")
    operands = [grouped(q), k, v, *([] if mask is None else [grouped(mask)])]
    order = context.results[0].layout.order
    layout = Layout.dense((batch, heads, queries, v.sizes[3]), (*(dim for dim in order if dim != 3), 3))
    flat = make("empty", (), None, q.dtype, layout, q.device)
    node = make("attention", operands, (float(scale), is_causal), q.dtype, grouped(flat).layout, q.device).node
    return Value(node, layout, q.dtype)


def _plain_mask(mask: Value, context: Context) -> Value:
    """A mask as it was before PyTorch made it additive and padded its rows."""
    mask = original(mask, context.overwritten)
    if mask.node.op == "where" and [fill_value(x) for x in mask.node.args[1:]] == [0, -math.inf]:
        kept = aligned(mask, mask.node.args[0])
        if kept is not None and kept.node not in context.overwritten:
            return original(kept, context.overwritten)
    return mask


def _repeats(x: Value) -> Size:
    """How many neighbouring heads are the same, if `x` is an expanded tensor or a copy of one."""
    node = x.node
    if x.strides[1] == 0:
        return x.sizes[1]
    if node.op != "cast":
        return 1
    dims = zip(node.layout.sizes, node.layout.strides, node.args[0].layout.strides, strict=True)
    return next((size for size, stride, read in dims if size != 1 and stride == x.strides[1] and read == 0), 1)


def _without_repeats(k: Value, v: Value, context: Context) -> tuple[Value, Value]:
    repeats = _repeats(k)
    if repeats == 1 or (heads := divide(k.sizes[1], repeats)) is None:
        return k, v
    found = []
    for x in (k.unflatten(1, (heads, repeats)), v.unflatten(1, (heads, repeats))):
        source = x if x.strides[2] == 0 else copied_from(x)
        if source is None or source.strides[2] != 0 or source.strides[4] != 1 or source.node in context.overwritten:
            return k, v
        found.append(source.squeeze([2]))
    return found[0], found[1]
