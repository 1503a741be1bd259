"""Lowers the two kinds of paged attention: scatters append to the cache, and the attention primitive reads it.

The lengths, the starts and the pages come from memory, so none of them is trusted.
"""

from typing import Any, NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending, Paging
from fusewright.ir.build import Value, concat, elementwise, gather, iota, scatter, where
from fusewright.ir.graph import Node
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Size, ceil_div, symbols_of
from fusewright.lower.attending import attend, plain_scores, with_sink
from fusewright.lower.origins import fill_value
from fusewright.lower.registry import Write, mutates
from fusewright.ops.rules import clamp

ops: Any = torch.ops.fusewright
LONG = torch.int64
# A varying number of sequences is searched in multiples of this many, so that one kernel serves most batches.
SEQUENCE_GRAIN = 256


class Batch(NamedTuple):
    table: Value
    lengths: Value
    starts: Value


def _along(x: Value, dim: int) -> Value:
    """A vector as one dimension of five."""
    return x.restride(
        [x.sizes[0] if at == dim else 1 for at in range(5)], [x.strides[0] * (at == dim) for at in range(5)]
    )


def _picked(x: Value, *indices: Value) -> Value:
    """`x[indices]`, for indices that are in range."""
    dims = [Indexed(size, stride, wraps=False) for size, stride in zip(x.sizes, x.strides, strict=True)]
    return gather(x.restride(indices[0].sizes, [0]), indices, dims).to(LONG)


def _keys_up_to(token: Value, length: Value, end: Value, tokens: Size) -> Value:
    """How many keys a sequence has up to a token's own, given its length and where its tokens end."""
    return clamp(length.to(LONG), 0, 1 << 30) - clamp(end.to(LONG), 0, tokens) + token + 1


def _is_owned(token: Value, starts: Value) -> Value:
    first, end = (starts.narrow(0, at, 1).to(LONG) for at in (0, starts.sizes[0] - 1))
    return (first <= token) & (token < end)


def _owners(token: Value, starts: Value, sequences: Size) -> Value:
    """The last sequence that starts at or before each token."""
    count = sequences - 1 if isinstance(sequences, int) else ceil_div(sequences, SEQUENCE_GRAIN) * SEQUENCE_GRAIN
    if count == 0:
        return token * 0
    other = iota([count], 0, token.device) + 1
    reached = (other < sequences) & (_picked(starts, elementwise("minimum", other, sequences)) <= token.unsqueeze(1))
    return reached.to(LONG).sum(1).squeeze([1])


def _slots(batch: Batch, tokens: Size, page_size: int) -> Value:
    """Where each token is appended, counting through all pages. It is negative if the token is not to be written.

    The layers of a model compute equal slots, which the graph then shares.
    """
    table, lengths, starts = batch
    token = iota([tokens], 0, table.device)
    owner = _owners(token, starts, table.sizes[0])
    key = _keys_up_to(token, _picked(lengths, owner), _picked(starts, owner + 1), tokens) - 1
    kept = clamp(key, 0, table.sizes[1] * page_size - 1)
    page = clamp(_picked(table, owner, elementwise("quotient", kept, page_size)), -1, 1 << 31)
    return where(_is_owned(token, starts) & key.eq(kept), page * page_size + elementwise("rest", kept, page_size), -1)


def _appended(cache: Value, new: Value, slots: Value) -> Node:
    """The next version of a cache, [pages, page_size, heads, size]."""
    (pages, page_size), (page_step, step), slots = cache.sizes[:2], cache.strides[:2], slots.unsqueeze(1).unsqueeze(2)
    indices, dims = [slots], [(pages * page_size, step)]
    if page_step != page_size * step:
        indices = [
            where(slots < 0, -1, elementwise("quotient", slots, page_size)),
            elementwise("rest", slots, page_size),
        ]
        dims = [(pages, page_step), (page_size, step)]
    skipping = [Indexed(size, stride, wraps=False, error=None) for size, stride in dims]
    return scatter(cache.restride(new.sizes, (0, *cache.strides[2:])), new, indices, skipping)


def _after(x: Value, version: Node) -> Value:
    """`x` once `version` is written, which may be of its own buffer."""
    return Value(version, x.layout, x.dtype) if x.node is version.base else x


def _paged(
    q: Value,
    appends: list[tuple[Value, Value]],
    caches: tuple[Value, Value],
    batch: Batch,
    output: Value,
    scale: float,
    any_batch: bool,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Value | None = None,
) -> list[Write | Node]:
    """`appends` has each part of a cache with what is appended to it. Then keys and values are read from `caches`."""
    (tokens, query_heads, _), (pages, page_size, heads, _) = q.sizes, caches[0].sizes
    sequences, width = batch.table.sizes[0], output.sizes[2]
    if not isinstance(page_size, int) or symbols_of((query_heads, heads, *q.sizes[2:], width)):
        raise Unsupported("the size of its heads or of its pages varies")
    if q.numel == 0 or sequences == 0:
        return []
    token = iota([tokens], 0, q.device)
    if pages == 0 or batch.table.sizes[1] == 0:
        return [(output, where(_is_owned(token, batch.starts).unsqueeze(1).unsqueeze(2), 0, output))]
    slots, versions = _slots(batch, tokens, page_size), list[Node]()

    def latest(x: Value) -> Value:
        for version in versions:
            x = _after(x, version)
        return x

    for cache, new in appends:
        versions.append(_appended(latest(cache), latest(new), slots))

    groups = (heads, query_heads // heads)
    table, lengths, starts = map(latest, batch)
    operands = [
        latest(q).unflatten(1, groups).permute([1, 2, 0, 3]).unsqueeze(0),
        *(latest(cache).permute([0, 2, 1, 3]) for cache in caches),
        table,
        starts,
    ]
    end = _keys_up_to(_along(token, 3), _along(lengths, 0), _along(starts.narrow(0, 1, sequences), 0), tokens)
    score = None
    if soft_cap is not None:
        score = elementwise("tanh", plain_scores((), q) / soft_cap) * soft_cap
    result = attend(
        operands,
        Attending(float(scale), reach=window, paging=Paging(sequences, pages, page_size, any_batch)),
        Layout.dense((1, *groups, tokens, width), (0, 3, 1, 2, 4)),
        dtype=q.dtype if sinks is None else torch.float32,
        score=score,
        begin=None if window is None else end - window,
        end=end,
    )
    if sinks is not None:
        sink = latest(sinks).unflatten(0, groups).unsqueeze(2).unsqueeze(3)
        result = with_sink(result, sink).copy(result.layout, q.dtype)
    result = result.restride(output.sizes, Layout.dense(output.sizes).strides)
    # The primitive gives zeros for padding. That will do unless the output holds something else.
    if output.node.op == "empty" or fill_value(output) == 0:
        return [*versions, (output, result)]
    row = where(_is_owned(token, starts), token, -1).unsqueeze(1).unsqueeze(2)
    rows = latest(output).restride(output.sizes, (0, *output.strides[1:]))
    return [*versions, scatter(rows, result, [row], [Indexed(tokens, output.strides[0], wraps=False, error=None)])]


@mutates(ops.attention_inplace.default, scatters=True)
def attention_inplace(
    q: Value,
    k: Value,
    v: Value,
    k_cache: Value,
    v_cache: Value,
    block_table: Value,
    seq_lens: Value,
    query_start: Value,
    output: Value,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Value | None = None,
    any_batch: bool = False,
) -> list[Write | Node]:
    appends, batch = [(v_cache, v), (k_cache, k)], Batch(block_table, seq_lens, query_start)
    return _paged(q, appends, (k_cache, v_cache), batch, output, scale, any_batch, window, soft_cap, sinks)


@mutates(ops.mla_inplace.default, scatters=True)
def mla_inplace(
    q_nope: Value,
    q_rope: Value,
    latent: Value,
    k_rope: Value,
    cache: Value,
    block_table: Value,
    seq_lens: Value,
    query_start: Value,
    output: Value,
    scale: float,
    any_batch: bool = False,
) -> list[Write | Node]:
    """There is one head of keys. A key is the latent followed by the rotated part, and a value is the latent."""
    keys, new = cache.unsqueeze(2), concat([latent, k_rope], 1).unsqueeze(1)
    q, values = concat([q_nope, q_rope], 2), keys.narrow(3, 0, latent.sizes[1])
    return _paged(q, [(keys, new)], (keys, values), Batch(block_table, seq_lens, query_start), output, scale, any_batch)
