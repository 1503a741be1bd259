"""Scaled dot-product attention, which arrives as the private op of whichever back end PyTorch chose."""

import math
from typing import Any

import torch

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending
from fusewright.ir.build import Value, either, full, iota, make, where
from fusewright.ir.graph import Operand
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import AVOIDABLE
from fusewright.ir.sizes import divide, hint, minimum, provably_le, symbols_of
from fusewright.lower.attending import attend, is_cheap, without_repeats
from fusewright.lower.masks import mask_kind, selection
from fusewright.lower.origins import original
from fusewright.lower.registry import Context, aten, lowers_first_result
from fusewright.lower.schema import library_call
from fusewright.lower.visibility import BLOCK, Visibility

MAX_FLASH_HEAD_SIZE = 256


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


@lowers_first_result(aten._scaled_dot_product_efficient_attention)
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
    for_cudnn: bool = False,
    context: Context,
) -> Value:
    return attention(q, k, v, dropout_p, is_causal, attn_mask=bias, scale=scale, for_cudnn=for_cudnn, context=context)


@lowers_first_result(aten._scaled_dot_product_cudnn_attention)
def cudnn(*args: Any, context: Context, **keywords: Any) -> Value:
    return with_bias(*args, **keywords, for_cudnn=True, context=context)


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
    for_cudnn: bool = False,
    context: Context,
) -> Value:
    if isinstance(dropout_p, Value) or dropout_p != 0:
        raise Unsupported("it has dropout")
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and k.sizes[:2] == v.sizes[:2]):
        raise Unsupported("its operands are not alike")
    if scale is None and isinstance(q.sizes[3], int):
        scale = 1 / math.sqrt(q.sizes[3])
    if not isinstance(scale, int | float):
        raise Unsupported("its scale is known only at run time")
    mask = None if attn_mask is None else attn_mask.expand((*q.sizes[:3], k.sizes[2]))
    if mask is not None and (kind := mask_kind(mask, for_cudnn)):
        mask, is_causal = None, is_causal or kind == "causal"
    recorded, wanted = (q, k, v), context.results[0].layout
    q, k, v = (_before_packing(x, context) if mask is None else x for x in recorded)
    # The library lays out its result as the queries are.
    layout = wanted if q is recorded[0] else Layout.dense(wanted.sizes, q.layout.order)
    keys, values = without_repeats(k, v, context.overwritten)
    if (group := divide(q.sizes[1], keys.sizes[1])) is None or k.sizes[0] != q.sizes[0]:
        raise Unsupported("its heads do not form groups")
    split = (keys.sizes[1], group)
    length = minimum(k.sizes[2], v.sizes[2])  # Dynamo may give the two a symbol each
    operands = [q.unflatten(1, split), keys.narrow(2, 0, length), values.narrow(2, 0, length)]
    if mask is not None:
        mask = _plain_mask(mask, for_cudnn, context).narrow(3, 0, length).unflatten(1, split)
    own = _generated(operands, mask, float(scale), is_causal, layout, context)
    if mask is None and _suits_flash(q, keys, values, is_causal):
        keywords: dict[str, Any] = {"is_causal": is_causal, "scale": float(scale)}
        return _or_call(
            own, aten._scaled_dot_product_flash_attention.default, (q, keys, values), keywords, layout, wanted
        )
    if mask is not None or (attn_mask is None and (q, k, v) == recorded):
        return context.or_library(own)
    if _library_takes_groups(keys, values):
        k, v = keys, values
    # Without the mask PyTorch may choose a faster back end than the one that was recorded.
    keywords = {"is_causal": is_causal, "scale": float(scale), "enable_gqa": k.sizes[1] != q.sizes[1]}
    return _or_call(own, aten.scaled_dot_product_attention.default, (q, k, v), keywords, layout, wanted)


def _before_packing(x: Value, context: Context) -> Value:
    """Models often make their heads contiguous first. Every kernel reads them as well where a projection left them."""
    source = original(x, context.overwritten)
    is_projected = source.layout.same_elements(Layout.dense(x.sizes, (0, 2, 1, 3))) and source.node.op != "input"
    return source if is_projected and not x.layout.same_elements(source.layout) else x


def _suits_flash(q: Value, k: Value, v: Value, causal: bool) -> bool:
    """Left to itself PyTorch may pick cuDNN, which takes tens of milliseconds to plan for each new shape."""
    sizes = (*q.sizes, *k.sizes)
    if q.device.type != "cuda" or not symbols_of(sizes) or (causal and q.sizes[2] != k.sizes[2]):
        return False
    whole = all(provably_le(1, size) for size in sizes) and all(x.strides[3] == 1 for x in (q, k, v))
    return whole and q.sizes[3] % 8 == 0 and _library_takes_groups(q, q) and _library_takes_groups(k, v)


def _generated(
    operands: list[Value], mask: Value | None, scale: float, causal: bool, wanted: Layout, context: Context
) -> Value:
    q = operands[0]
    layout = Layout.dense(wanted.sizes, (*(dim for dim in wanted.order if dim != 3), 3))
    grouped = Value(q.node, layout, q.dtype).unflatten(1, q.sizes[1:3]).layout
    visibility, sizes = Visibility(context.overwritten), (*q.sizes[:4], operands[1].sizes[2])
    if causal:
        visibility.ends.append(iota([q.sizes[3], 1], 0, q.device) + 1)
    # For few queries, finding out which keys are hidden would take as long as it does to skip them one by one.
    if mask is not None and hint(q.sizes[3]) >= BLOCK:
        mask = visibility.take_over(mask)
    functions = visibility.functions(sizes, bias=mask)
    # The layers of a model share their mask, so it is computed once and read from memory.
    stored = {x.node for x in (mask, *visibility.rest) if x is not None}
    made = attend(
        operands,
        Attending(scale, sight_block=visibility.sight_block, has_library=True),
        grouped,
        inlines=lambda x: x.node not in stored and is_cheap(x),
        overwritten=context.overwritten,
        **functions,
    )
    return Value(made.node, layout, q.dtype)


def _library_takes_groups(k: Value, v: Value) -> bool:
    """Whether flash attention can read these in place. The other fused kernels need a key head for each query head."""
    steps = [step for x in (k, v) for step in (x.layout.offset, *x.strides[:3])]
    is_aligned = all(step % 8 == 0 and provably_le(0, step) for step in steps) and "input" not in (k.node.op, v.node.op)
    is_supported = k.sizes == v.sizes and provably_le(k.sizes[3], MAX_FLASH_HEAD_SIZE)
    return is_aligned and is_supported and (k.dtype.itemsize == 2 or k.device.type == "cpu")


def _or_call(
    own: Value, op: Any, operands: tuple[Value, ...], keywords: dict[str, Any], layout: Layout, wanted: Layout
) -> Value:
    own = Value(own.node, layout, own.dtype) if own.layout.same_elements(layout) else own.copy(layout)
    result = either(own, library_call(op, (Operand(0), Operand(1), Operand(2)), keywords, own), operands)
    return result if layout is wanted else make("cast", [result], AVOIDABLE, own.dtype, wanted, own.device)


def _plain_mask(mask: Value, for_cudnn: bool, context: Context) -> Value:
    """A mask from before PyTorch made it additive and padded its rows, in a form that lets a kernel skip keys."""
    mask = original(mask, context.overwritten)
    if (found := selection(mask, for_cudnn)) is None or found[0].node in context.overwritten:
        return mask
    kept, hidden = original(found[0], context.overwritten), found[1]
    if hidden == -math.inf:
        return kept
    # A finite bias, which PyTorch gives to cuDNN, hides a key only from a query that has another.
    kept = kept.restride([1 if step == 0 else size for size, step in zip(*kept.layout[:2], strict=True)], kept.strides)
    bias = where(kept.to(torch.int32).amax(3) > 0, -math.inf, full((), hidden, mask.dtype, mask.device))
    return where(kept, 0, bias).expand(mask.sizes)
