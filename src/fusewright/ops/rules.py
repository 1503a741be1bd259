"""The one definition of each op that fuses. The arguments have passed `checks`."""

import math
from typing import Any

import torch

from fusewright.ir.build import Value, elementwise, gather, iota, where
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Size
from fusewright.lower.registry import Write, mutates
from fusewright.ops import library  # noqa: F401  (declares the ops)

ops: Any = torch.ops.fusewright
FLOAT = torch.float32
WORD_BITS = 32


def _clamp(x: Value, low: Any, high: Any) -> Value:
    return elementwise("minimum", elementwise("maximum", x, low), high)


def _inverse_rms(squares: Value, count: Size, eps: float) -> Value:
    return elementwise("rsqrt", squares.sum(-1) / count + eps)


@mutates(ops.fused_add_rmsnorm.default)
def fused_add_rmsnorm(x: Value, residual: Value, weight: Value, eps: float) -> list[Write]:
    total = x.to(FLOAT) + residual.to(FLOAT)
    return [(residual, total), (x, total * _inverse_rms(total * total, x.sizes[-1], eps) * weight.to(FLOAT))]


def _pairs(x: Value, count: Size, is_neox: bool) -> tuple[Value, Value]:
    """The first and the second element of each pair in the last dimension."""
    if is_neox:
        return x.narrow(-1, 0, count), x.narrow(-1, count, count)
    return x.narrow(-1, 0, count, 2), x.narrow(-1, 1, count, 2)


def _rotate(targets: tuple[Value, Value], a: Value, b: Value, cos: Value, sin: Value) -> list[Write]:
    return [(targets[0], a * cos - b * sin), (targets[1], b * cos + a * sin)]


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
    heads, count = num_heads_q + num_heads_k, head_dim // 2
    pair = iota([count], 0, qkv.device).to(FLOAT)
    frequency = 1 / elementwise("pow", base, pair * 2 / head_dim)
    if factor != 1:
        ramp = _clamp((pair - low) / (high - low), 0, 1) if high != low else (pair > low).to(FLOAT)
        frequency = ramp * frequency / factor + (1 - ramp) * frequency
    angle = position_ids.to(FLOAT).unsqueeze(1) * frequency
    cos, sin = ((elementwise(name, angle) * attention_factor).unsqueeze(1) for name in ("cos", "sin"))

    targets = _pairs(qkv.unflatten(1, (heads, head_dim)), count, is_neox)
    a, b = (x.to(FLOAT) for x in targets)
    scale = _inverse_rms(a * a + b * b, head_dim, eps)
    is_query = iota([heads, 1], 0, qkv.device) < num_heads_q
    weights = zip(_pairs(q_weight, count, is_neox), _pairs(k_weight, count, is_neox), strict=True)
    for_a, for_b = (where(is_query, q.to(FLOAT), k.to(FLOAT)) for q, k in weights)
    return _rotate(targets, a * scale * for_a, b * scale * for_b, cos, sin)


@mutates(ops.apply_rope_with_cos_sin_cache_inplace.default)
def apply_rope(
    positions: Value, query: Value, key: Value, head_size: int, cache: Value, is_neox: bool = True
) -> list[Write]:
    (tokens,), (rows, width) = positions.sizes, cache.sizes
    index = [_clamp(positions, 0, rows - 1).unsqueeze(1)]
    cos, sin = (
        gather(
            half.restride((tokens, width // 2), (0, half.strides[1])), index, [Indexed(rows, cache.strides[0], False)]
        )
        .to(FLOAT)
        .unsqueeze(1)
        for half in _pairs(cache, width // 2, is_neox=True)
    )
    both = query.narrow(1, 0, query.sizes[1] + key.sizes[1])
    adjacent = both.narrow(1, query.sizes[1], key.sizes[1]) == key
    writes = []
    for x in [both] if adjacent else [query, key]:
        targets = _pairs(x.unflatten(1, (x.sizes[1] // head_size, head_size)), width // 2, is_neox)
        writes += _rotate(targets, targets[0].to(FLOAT), targets[1].to(FLOAT), cos, sin)
    return writes


@mutates(ops.logits_bitmask.default)
def logits_bitmask(
    logits: Value, bitmask: Value, token_mask: Value | None = None, d2t: Value | None = None
) -> list[Write]:
    def masked(part: Value, words: Value, bits: Value) -> Write:
        if token_mask is not None:
            words = where(token_mask.restride((rows, 1, 1), (token_mask.strides[0], 0, 0)).to(torch.bool), words, -1)
        kept = elementwise("bitwise_right_shift", words, bits.to(torch.int32)) & 1
        return part, where(kept.ne(0), part, -math.inf)

    rows, vocabulary = logits.sizes
    if d2t is not None:
        width, (row_step, word_step) = bitmask.sizes[1], bitmask.strides
        token = iota([vocabulary], 0, logits.device) + d2t.to(torch.int64)
        known = _clamp(token, 0, width * WORD_BITS - 1)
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
