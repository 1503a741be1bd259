"""The one definition of each op but attention. The arguments have passed `checks`."""

import math
from typing import Any

import torch

from fusewright.ir.build import Value, elementwise, gather, iota, where
from fusewright.ir.primitives import ELEMENTWISE, Indexed
from fusewright.ir.sizes import Size
from fusewright.lower.registry import Write, mutates
from fusewright.ops import library  # noqa: F401  (declares the ops)

ops: Any = torch.ops.fusewright
FLOAT = torch.float32
WORD_BITS = 32


def clamp(x: Value, low: Any, high: Any) -> Value:
    return elementwise("minimum", elementwise("maximum", x, low), high)


def _by_token(x: Value, ndim: int = 4) -> Value:
    return x.restride((*x.sizes, *[1] * (ndim - 1)), (*x.strides, *[0] * (ndim - 1)))


def _inverse_rms(sum_of_squares: Value, count: Size, eps: float) -> Value:
    return elementwise("rsqrt", sum_of_squares / count + eps)


@mutates(ops.fused_add_rmsnorm.default)
def fused_add_rmsnorm(x: Value, residual: Value, weight: Value, eps: float) -> list[Write]:
    total = x.to(FLOAT) + residual.to(FLOAT)
    return [(residual, total), (x, total * _inverse_rms((total * total).sum(-1), x.sizes[-1], eps) * weight.to(FLOAT))]


def _paired(x: Value, count: Size, is_neox: bool) -> Value:
    """The first `count` pairs of the last dimension, as `[..., 2, count]`."""
    step = x.strides[-1]
    steps = (count * step, step) if is_neox else (step, 2 * step)
    return x.restride((*x.sizes[:-1], 2, count), (*x.strides[:-1], *steps))


def _sides(pairs: Value) -> tuple[Value, Value]:
    return pairs.narrow(-2, 0, 1), pairs.narrow(-2, 1, 1)


def _rotated(a: Value, b: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    return a * cos - b * sin, b * cos + a * sin


def _joined(first: Value, second: Value) -> Value:
    return where(iota([2, 1], 0, first.device).eq(0), first, second)


def _may_stay_unstored(x: Value) -> bool:
    """Whether `x` is all of an elementwise result. Replacing that whole can fuse with both neighbours.

    Anything else is in memory, where writing the two sides of each pair from one thread needs no copy.
    """
    node = x.node
    while node.op == "cast":
        node = node.args[0].node
    return node.op in ELEMENTWISE and x.numel == x.node.layout.numel


@mutates(ops.fused_qk_norm_rope.default)
def fused_qk_norm_rope(
    qkv: Value,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Value,
    k_weight: Value,
    base: float,
    is_neox: bool,
    position_ids: Value,
    factor: float = 1.0,
    low: float = 0.0,
    high: float = 0.0,
    attention_factor: float = 1.0,
) -> list[Write]:
    pair = iota([head_dim // 2], 0, qkv.device).to(FLOAT)
    frequency = 1 / elementwise("pow", base, pair * 2 / head_dim)
    if factor != 1:
        ramp = clamp((pair - low) / (high - low), 0, 1) if high != low else (pair > low).to(FLOAT)
        frequency = ramp * frequency / factor + (1 - ramp) * frequency
    angle = _by_token(position_ids).to(FLOAT) * frequency
    cos, sin = (elementwise(name, angle) * attention_factor for name in ("cos", "sin"))

    whole, rotating = _may_stay_unstored(qkv), num_heads_q + num_heads_k
    head = iota([rotating + num_heads_v * whole, 1, 1], 0, qkv.device)
    heads = qkv.unflatten(1, (head.sizes[0], head_dim))
    pairs, *weights = (_paired(x, head_dim // 2, is_neox) for x in (heads, q_weight, k_weight))
    old, (a, b) = pairs.to(FLOAT), (side.to(FLOAT) for side in _sides(pairs))
    scale = _inverse_rms((old * old).sum(2, 3) if whole else (a * a + b * b).sum(3), head_dim, eps)
    for_a, for_b = (
        where(head < num_heads_q, q.to(FLOAT), k.to(FLOAT)) for q, k in zip(*map(_sides, weights), strict=True)
    )
    new = _rotated(a * scale * for_a, b * scale * for_b, cos, sin)
    if whole:
        return [(pairs, where(head < rotating, _joined(*new), old))]
    return list(zip(_sides(pairs), new, strict=True))


@mutates(ops.apply_rope_with_cos_sin_cache_inplace.default)
def apply_rope(
    positions: Value, query: Value, key: Value, head_size: int, cache: Value, is_neox: bool = True
) -> list[Write]:
    (tokens,), (rows, width) = positions.sizes, cache.sizes
    index, indexed = _by_token(clamp(positions, 0, rows - 1)), Indexed(rows, cache.strides[0], wraps=False)
    cos, sin = (
        gather(half.restride((tokens, 1, 1, width // 2), (0, 0, 0, cache.strides[1])), [index], [indexed]).to(FLOAT)
        for half in _sides(_paired(cache, width // 2, is_neox=True))
    )
    both = query.narrow(1, 0, query.sizes[1] + key.sizes[1])
    adjacent = both.narrow(1, query.sizes[1], key.sizes[1]) == key
    writes: list[Write] = []
    for x in [both] if adjacent else [query, key]:
        pairs = _paired(x.unflatten(1, (x.sizes[1] // head_size, head_size)), width // 2, is_neox)
        a, b = _sides(pairs)
        new = _rotated(a.to(FLOAT), b.to(FLOAT), cos, sin)
        writes += [(pairs, _joined(*new))] if _may_stay_unstored(pairs) else zip((a, b), new, strict=True)
    return writes


@mutates(ops.logits_bitmask.default)
def logits_bitmask(
    logits: Value, bitmask: Value, token_mask: Value | None = None, d2t: Value | None = None
) -> list[Write]:
    def masked(part: Value, words: Value, bits: Value) -> Write:
        if token_mask is not None:
            words = where(_by_token(token_mask, 3).to(torch.bool), words, -1)
        kept = elementwise("bitwise_right_shift", words, bits.to(torch.int32)) & 1
        return part, where(kept.ne(0), part, -math.inf)

    vocabulary = logits.sizes[1]
    if d2t is not None:
        width, (row_step, word_step) = bitmask.sizes[1], bitmask.strides
        token = iota([vocabulary], 0, logits.device) + d2t.to(torch.int64)
        known = clamp(token, 0, width * WORD_BITS - 1)
        index = elementwise("bitwise_right_shift", known, 5)
        words = gather(bitmask.restride(logits.sizes, (row_step, 0)), [index], [Indexed(width, word_step, False)])
        return [masked(logits.unsqueeze(1), where(token.eq(known), words, 0).unsqueeze(1), known & (WORD_BITS - 1))]
    # The whole words, and then what there is of the last.
    whole = vocabulary // WORD_BITS
    return [
        masked(
            logits.narrow(1, first * WORD_BITS, count * bits).unflatten(1, (count, bits)),
            bitmask.narrow(1, first, count).unsqueeze(2),
            iota([bits], 0, logits.device),
        )
        for first, count, bits in ((0, whole, WORD_BITS), (whole, 1, vocabulary % WORD_BITS))
    ]
