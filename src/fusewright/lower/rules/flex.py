"""`flex_attention` and its gradients, as `flex_ops` defines them."""

from collections.abc import Sequence
from typing import Any

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending
from fusewright.ir.build import Value, concat, full
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size
from fusewright.lower import flex_ops
from fusewright.lower.attending import KEYS, QUERIES, attend, has_templates, is_cheap, is_new, logsumexp_of, varies
from fusewright.lower.registry import Context, lowers
from fusewright.lower.visibility import Blocks, Visibility


def _inlines(x: Value) -> bool:
    """Work that is the same for all queries is done once beforehand, and so is costly work that is for all keys."""
    if is_new(x) or x.sizes[KEYS] == 1 or (varies(x, KEYS) and (varies(x, QUERIES) or x.sizes[QUERIES] == 1)):
        return True
    return is_cheap(x) and not (varies(x, KEYS) and x.dtype.is_floating_point)


def _visibility(context: Context, mask: Value, blocks: Value | None, block: Sequence[int]) -> Visibility:
    found = Visibility(context.overwritten)
    found.require(mask)
    found.blocks = None if blocks is None else Blocks(blocks, *block)
    return found


def _check(*operands: Value) -> None:
    if not has_templates(*operands):
        raise Unsupported("it is in float64 or in several dtypes, or the size of its heads varies")


@lowers(flex_ops.attend)
def flex_attention(
    q: Value, k: Value, v: Value, scale: float, plain: Value, scores: Value, *masking: Any, context: Context
) -> tuple[Value, Value]:
    _check(q, k, v)
    visibility = _visibility(context, *masking)
    scores, functions = visibility.unmasked(scores), visibility.functions(plain.sizes)
    result = attend(
        [q, k.squeeze([2]), v.squeeze([2])],
        Attending(scale, sight_block=visibility.sight_block),
        context.results[0].layout,
        inlines=_inlines,
        products={plain.node: "score"},
        overwritten=context.overwritten,
        score=scores,
        **functions,
    )
    return result, logsumexp_of(result.node).squeeze([4])


def _widened(x: Value, size: Size) -> Value:
    return concat([x, full((*x.sizes[:-1], size - x.sizes[-1]), 0, x.dtype, x.device)], -1)


@lowers(flex_ops.weigh)
def flex_gradient(
    q: Value,
    k: Value,
    v: Value,
    u: Value | None,
    scale: float,
    plain: Value,
    cross: Value | None,
    weights: Value,
    *masking: Any,
    context: Context,
) -> Value:
    operands, wanted = [q, k, v, *([] if u is None else [u])], context.results[0].layout
    _check(*operands)
    if u is not None:
        operands = [_widened(x, max(int(q.sizes[-1]), int(v.sizes[-1]))) for x in operands]  # type: ignore[arg-type]
    visibility = _visibility(context, *masking)
    functions = visibility.functions(plain.sizes)
    result = attend(
        operands,
        Attending(scale, softmax=False, crossed=u is not None, sight_block=visibility.sight_block),
        Layout.dense((*wanted.sizes[:4], operands[2].sizes[-1])),
        dtype=plain.dtype,
        inlines=_inlines,
        products={plain.node: "score"} | ({} if cross is None else {cross.node: "cross"}),
        overwritten=context.overwritten,
        score=weights,
        **functions,
    )
    return context.or_library(result.narrow(4, 0, wanted.sizes[4]))
